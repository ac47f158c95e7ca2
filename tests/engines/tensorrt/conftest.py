import zipfile

import numpy as np
import pytest

from hrvrl_fast.engines.tensorrt import masking
from hrvrl_fast.jobs.build_trt import BuildSettings, build_trt
from hrvrl_fast.regions import ARTERY, VEIN, compute_region_bits
from tests.distribution.wheels import KERNEL_PATH, build_cuda_wheel
from tests.engines.tensorrt.double import FakeGpu
from tests.engines.tensorrt.patching import install_double
from tests.models.graph_cache import cache_exported_graphs  # noqa: F401
from tools.synthetic import draw_fundus


@pytest.fixture(scope="session")
def kernel_library(tmp_path_factory):
    wheel_path = build_cuda_wheel(tmp_path_factory.getbasetemp())
    with zipfile.ZipFile(wheel_path) as wheel:
        return wheel_path.parent / wheel.extract(KERNEL_PATH, wheel_path.parent)


@pytest.fixture
def fake_gpu(tmp_path, monkeypatch, set_environment):
    set_environment(HRVRL_FAST_CACHE=tmp_path / "cache")
    with install_double(FakeGpu()) as gpu:
        yield gpu
        monkeypatch.undo()  # before the double is removed, or it would restore the double's modules


@pytest.fixture
def device_masking(fake_gpu, kernel_library, monkeypatch):
    """Run the real kernel's code on the host when the double's stream reaches its launch."""

    def launch_job(kernel, job, stream):
        fake_gpu.view_memory(job.out, (job.photo_count, job.subset_count, job.pixel_count, 3), np.uint8)
        fake_gpu.streams[stream].enqueue_task(lambda: kernel.run_on_host(job))

    monkeypatch.setattr(masking, "LIBRARY", kernel_library)
    monkeypatch.setattr(masking.MaskKernel, "check_device", lambda kernel: None)
    monkeypatch.setattr(masking.MaskKernel, "launch_job", launch_job)


@pytest.fixture(scope="package")
def engine_directory(classifier_model, segmenter_model, tmp_path_factory):
    """A `build-trt` directory for the double, in fp32 with a batch size of 8."""
    directory = tmp_path_factory.mktemp("build") / "engine"
    with install_double(FakeGpu()):
        build_trt(classifier_model, directory, segmenter_model, BuildSettings(precision="fp32", batch_size=8))
    return directory


@pytest.fixture(scope="session")
def sample_inputs():
    """Five photographs of 128 px, and their region bits."""
    photos, masks = zip(*(draw_fundus(seed, 128, 128, grade=seed) for seed in range(5)), strict=True)
    red, green, blue = np.moveaxis(np.stack(masks) > 0, -1, 0)
    labels = ((red | green) * ARTERY | (blue | green) * VEIN).astype(np.uint8)
    return np.stack(photos), np.stack([compute_region_bits(plane) for plane in labels])
