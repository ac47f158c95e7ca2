"""Real engines on a real GPU, with each TensorRT package that is installed and supports it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hrvrl_fast.engines import open_engine, open_segmenter
from hrvrl_fast.engines.tensorrt.builder import choose_toolchain
from hrvrl_fast.engines.tensorrt.packages import PACKAGES
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.build_trt import BuildSettings, build_trt
from hrvrl_fast.spec import TOLERANCES
from hrvrl_fast.stats.calibration import softmax
from tests.models.oracles import segment_in_fp32


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("package", PACKAGES)
def test_real_engine_matches_pytorch_under_concurrent_calls(
    classifier_model, segmenter_model, sample_inputs, tmp_path, package, precision
):
    try:
        choose_toolchain(package)
    except HrvrlError as error:
        pytest.skip(f"needs an NVIDIA GPU, pycuda and {package}: {error}")
    settings = BuildSettings(package=package, precision=precision, batch_size=16)
    build_trt(classifier_model, tmp_path / "engine", segmenter_model, settings)
    engine, (max_error, mean_error) = open_engine(tmp_path / "engine"), TOLERANCES[precision]
    expected = open_engine(classifier_model, "cpu", "fp32").run(*sample_inputs, range(8))

    def run_beside_pytorch(count):
        ones = torch.ones(1000, device="cuda" if torch.cuda.is_available() else "cpu")
        scores = engine.run(sample_inputs[0][:count], sample_inputs[1][:count], range(8))
        assert ones.sum().item() == 1000
        return scores

    with ThreadPoolExecutor(3) as pool:
        for count, scores in enumerate(pool.map(run_beside_pytorch, range(1, 6)), 1):
            errors = np.abs(softmax(scores.logits) - softmax(expected.logits[:count]))
            assert errors.max() <= max_error and errors.mean() <= mean_error
            np.testing.assert_allclose(
                scores.maps, expected.maps[:count], atol=max(max_error, 1e-3) * expected.maps.max()
            )
    engine.close()

    photos = sample_inputs[0].repeat(2, 1).repeat(2, 2)
    actual = open_segmenter(tmp_path / "engine").run(photos)
    np.testing.assert_allclose(actual, segment_in_fp32(segmenter_model, photos), atol=max_error)
