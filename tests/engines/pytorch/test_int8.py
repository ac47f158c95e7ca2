"""The stored int8 calibration: when a job uses it, and when it must not."""

import gzip
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.pytorch import cpu, int8_calibration, selection
from hrvrl_fast.engines.pytorch.int8_calibration import Example, calibrate_int8, get_unsupported_reason
from hrvrl_fast.engines.pytorch.int8_file import read_calibration
from hrvrl_fast.engines.tolerance import find_metric_violation
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.cpu import features
from hrvrl_fast.regions import mask_subsets, normalize_pixels
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.spec import BUNDLED_DIRECTORY, INT8_FILE, WEIGHTS_FILE, ClassifierSpec, ModelSpec
from hrvrl_fast.stats.calibration import softmax
from tests.inference_fixtures import with_settings
from tools.synthetic import draw_fundus

pytestmark = pytest.mark.skipif(not features.SUPPORTED, reason="this CPU has no fused kernels")

PHOTOS = np.stack([draw_fundus(seed, 128, 128, seed % 5)[0] for seed in range(64)])
REGIONS = np.random.default_rng(0).choice(np.uint8([1, 2, 4]), (64, 16, 16)).repeat(8, 1).repeat(8, 2)


def create_examples(count=56):
    return map(Example, PHOTOS[:count], REGIONS, [-1] * count)


@pytest.fixture(autouse=True)
def prefer_int8(monkeypatch):
    monkeypatch.setattr(features, "PREFERS_INT8", True)


@pytest.fixture(scope="module")
def calibrated_model(classifier_model, tmp_path_factory):
    directory = with_settings(classifier_model, tmp_path_factory.mktemp("int8"), temperature=3.0)
    assert calibrate_int8(directory, create_examples())
    return directory


@pytest.fixture
def model_copy(calibrated_model, tmp_path):
    return shutil.copytree(calibrated_model, tmp_path / "model")


def run_job(model, precision="auto", rows=slice(56, None), subsets=(7,), photo_count=1000):
    """Return the precision that ran, and the logits."""
    engine = open_engine(model, "cpu", precision)
    scores = engine.run(PHOTOS[rows], REGIONS[rows], subsets, engine.plan_job(JobSize(photo_count, len(subsets))))
    return engine.describe().split(", ")[1], scores.logits


@pytest.mark.parametrize("subsets", [(7,), (1, 2, 4, 7)])
@torch.no_grad()
def test_default_is_int8_within_the_16_bit_tolerance(calibrated_model, subsets):
    precision, logits = run_job(calibrated_model, subsets=subsets)
    inputs = normalize_pixels(mask_subsets(PHOTOS[56:], REGIONS[56:], subsets).reshape(-1, 128, 128, 3))
    network = load_model(calibrated_model)
    expected = network.compute_scores(network.encoder(torch.from_numpy(inputs))).logits.numpy()
    error = np.abs(softmax(logits.reshape(-1, 3), 3.0) - softmax(expected, 3.0))
    assert precision == "int8" and 0 < error.max() <= 0.03 and error.mean() <= 0.005


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_job_fits_nothing_and_result_is_independent_of_other_photographs(calibrated_model, precision, monkeypatch):
    monkeypatch.delattr(cpu, "quantize_encoder")
    monkeypatch.delattr(selection, "find_violation")
    actual_precision, single = run_job(calibrated_model, precision, slice(58, 59), photo_count=None)
    assert actual_precision == "int8"
    np.testing.assert_allclose(single[0], run_job(calibrated_model, precision)[1][2], atol=1e-5)


def test_fp32_and_small_jobs_ignore_the_calibration(calibrated_model, classifier_model):
    for arguments in {"precision": "fp32"}, {"photo_count": 8}, {"photo_count": 40}:  # 40 of 128 px run eagerly
        precision, logits = run_job(calibrated_model, **arguments)
        assert precision != "int8"
        np.testing.assert_array_equal(logits, run_job(classifier_model, **arguments)[1])
    assert (calibrated_model / WEIGHTS_FILE).read_bytes() == (classifier_model / WEIGHTS_FILE).read_bytes()


def test_cpu_with_faster_bf16_uses_int8_only_on_request(calibrated_model, monkeypatch):
    monkeypatch.setattr(features, "PREFERS_INT8", False)
    assert run_job(calibrated_model)[0] != "int8"
    assert run_job(calibrated_model, "int8")[0] == "int8"


def test_calibration_applies_only_at_verified_temperatures(calibrated_model, tmp_path):
    assert run_job(with_settings(calibrated_model, tmp_path / "softer", temperature=3.5))[0] == "int8"
    assert run_job(with_settings(calibrated_model, tmp_path / "sharper", temperature=0.32))[0] != "int8"


def test_model_above_tolerance_loses_its_calibration(calibrated_model, tmp_path, caplog):
    directory = with_settings(calibrated_model, tmp_path / "sharp", temperature=0.01)
    with caplog.at_level(logging.INFO, "hrvrl_fast"):
        assert not calibrate_int8(directory, create_examples())
    assert "whole photographs stay in floating point" in caplog.text
    assert not (directory / INT8_FILE).exists()


def test_unverified_masked_subsets_stay_in_floating_point(model_copy):
    assert calibrate_int8(model_copy, (Example(pixels, None, -1) for pixels in PHOTOS[:56]))
    assert run_job(model_copy)[0] == "int8"
    assert run_job(model_copy, subsets=(1, 7))[0] != "int8"


def test_first_stage_stays_in_fp32_if_full_int8_fails(model_copy, monkeypatch):
    violations, full_logits = iter(["the error is too large"]), run_job(model_copy)[1]
    monkeypatch.setattr(int8_calibration, "find_violation", lambda *_: next(violations, None))
    assert calibrate_int8(model_copy, create_examples())
    verifications = read_calibration(model_copy / INT8_FILE, load_model(model_copy)).verifications
    assert [verification.fp32_block_count for verification in verifications.values()] == [2, 2]
    precision, logits = run_job(model_copy, "int8")
    expected = run_job(model_copy, "fp32")[1]
    assert precision == "int8" and 0 < np.linalg.norm(logits - expected) < np.linalg.norm(full_logits - expected)
    if not features.HAS_BF16:
        assert run_job(model_copy)[0] == "int8"
    monkeypatch.setattr(features, "HAS_BF16", True)
    monkeypatch.setattr(selection, "_list_half_precisions", lambda _: [])
    assert run_job(model_copy)[0] != "int8"


def test_auroc_change_is_a_violation():
    expected = {"logits": np.array([[0, -1.0], [0, 0.001], [0, 0.002], [0, 1.0]])}
    actual = {"logits": expected["logits"][[0, 2, 1, 3]]}
    classifier = ClassifierSpec(("a", "b"))
    assert "AUROC is 0.25" in find_metric_violation(actual, expected, classifier, np.array([0, 0, 1, 1]))
    assert find_metric_violation(actual, expected, classifier, np.array([0, -1, 1, 1])) is None


def truncate_file(directory):
    os.truncate(directory / INT8_FILE, 5000)


def flip_bit(directory):
    content = bytearray((directory / INT8_FILE).read_bytes())
    content[len(content) // 2] ^= 4
    (directory / INT8_FILE).write_bytes(content)


def write_other_content(directory):
    (directory / INT8_FILE).write_bytes(gzip.compress(b"not a calibration"))


def edit_tensor(directory):
    tensors = load(gzip.decompress((directory / INT8_FILE).read_bytes()))
    tensors["layers.0.bias"] += 1
    (directory / INT8_FILE).write_bytes(gzip.compress(save(tensors), 1))


def change_weights(directory):
    tensors = load((directory / WEIGHTS_FILE).read_bytes())
    tensors["head.out.weight"] *= 2
    (directory / WEIGHTS_FILE).write_bytes(save(tensors))


def change_framing(directory):
    config = directory / "config.json"
    config.write_text(config.read_text().replace('"disc"', '"pad"'))


@pytest.mark.parametrize(
    "damage", [truncate_file, flip_bit, write_other_content, edit_tensor, change_weights, change_framing]
)
def test_damaged_or_foreign_file_is_ignored_with_a_warning(model_copy, damage, caplog):
    damage(model_copy)
    precision, logits = run_job(model_copy)
    assert precision != "int8" and f"{INT8_FILE}: is ignored" in caplog.text
    (model_copy / INT8_FILE).unlink()
    np.testing.assert_array_equal(logits, run_job(model_copy)[1])


def test_unsupported_calibration_is_refused(model_copy, monkeypatch):
    with pytest.raises(HrvrlError, match="56 gradable photographs, not 55"):
        calibrate_int8(model_copy, create_examples(55))
    spec = ModelSpec("tiny")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert get_unsupported_reason(spec, 10_000) is get_unsupported_reason(spec, 100, "cuda:0") is None
    assert "calibrate --photos" in get_unsupported_reason(spec, 10_000, "cuda:0")
    monkeypatch.setattr(int8_calibration.features, "SUPPORTED", False)
    assert "AVX2" in get_unsupported_reason(spec, 100)


def test_bundled_calibration_belongs_to_its_weights():
    network = load_model(directory := BUNDLED_DIRECTORY / "dr-atto")
    assert read_calibration(directory / INT8_FILE, network).verifications.keys() == {False, True}


@pytest.mark.skipif(features.LANES == 8 and not features.HAS_VNNI, reason="this CPU has only AVX2")
def test_calibration_gives_the_same_result_on_avx2(calibrated_model, tmp_path):
    program = f"import sys, numpy; from {__name__} import run_job; numpy.save(sys.argv[2], run_job(sys.argv[1])[1])"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    subprocess.run(
        [sys.executable, "-c", program, calibrated_model, tmp_path / "avx2.npy"], env=environment, check=True
    )
    actual, expected = (
        softmax(logits[:, 0], 3.0) for logits in (np.load(tmp_path / "avx2.npy"), run_job(calibrated_model)[1])
    )
    np.testing.assert_allclose(actual, expected, atol=0.018)  # the order of LayerNorm's sums changes some roundings
