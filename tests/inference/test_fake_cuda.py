"""The CUDA path of inference on a fake device, which raises on a device mismatch or a hidden synchronisation."""

import pytest
import torch

from hrvrl_fast import Screener, Segmenter
from hrvrl_fast.engines.pytorch.engine import TorchEngine
from hrvrl_fast.inference.quality import Assessment, QualityGate
from tools.fake_cuda import install_fake_cuda

pytestmark = pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA with no GPU")


@pytest.fixture
def device(monkeypatch):
    """The fake device computes no values, so the gate runs but accepts every photograph."""
    monkeypatch.setattr(QualityGate, "assess_logits", lambda _, logits, modalities: [Assessment(1.0, "")] * len(logits))
    with install_fake_cuda() as device:
        yield device


@pytest.mark.parametrize("method", ["predict", "embed", "explain"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batch_synchronises_once(device, model, segmenter_model, photos, method, precision):
    with Screener(model, "cuda", precision, segmenter_model) as screener:
        list(getattr(screener, method)(photos))  # verifies the precision
        device.reset_counts()
        assert all(result.ok for result in getattr(screener, method)(photos))
        assert screener.describe().startswith(f"cuda:0, {precision}")
    assert device.sync_count == 1


def test_given_masks_are_uploaded(device, model, photos, masks):
    with Screener(model, "cuda", "fp32") as screener:
        assert [result.view.regions.shape for result in screener.explain(photos[:2], masks[:2])] == [(128, 128)] * 2


def test_explanation_downloads_only_region_bits_and_scores(device, model, segmenter_model, photos):
    with Screener(model, "cuda", "fp32", segmenter_model, gate=False) as screener:
        list(screener.explain(photos[0]))
        device.reset_counts()
        list(screener.explain(photos))
    assert device.download_bytes == len(photos) * (128 * 128 + 7 * 4 * (3 + 160 + 3 * 8 * 8))


def test_next_batch_is_submitted_before_the_host_waits(device, model, photos, monkeypatch):
    sync_counts, submit = [], TorchEngine.submit
    monkeypatch.setattr(TorchEngine, "submit", lambda *args: sync_counts.append(device.sync_count) or submit(*args))
    with Screener(model, "cuda", "fp32") as screener:
        screener._engine.batch_size = 2
        assert [result.path for result in screener.predict(photos)] == photos
    assert sync_counts == [0, 0, 0, 0, 1, 1]  # the gate and the classifier of each batch


def test_fake_device_reports_faults(device):
    tensor = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="device"):
        tensor + torch.ones(2)
    with pytest.raises(RuntimeError, match="_local_scalar_dense"):
        tensor.sum().item()
    tensor.cpu()
    assert device.sync_count == 1


@pytest.mark.parametrize(("violation", "dtype"), [(None, torch.float16), ("the error is too large", torch.bfloat16)])
def test_large_job_segments_in_fp16_only_within_tolerance(
    device, segmenter_model, photos, monkeypatch, violation, dtype
):
    monkeypatch.setattr("hrvrl_fast.engines.pytorch.gpu.can_run_kernels", lambda *_: False)
    monkeypatch.setattr("hrvrl_fast.engines.pytorch.segmenter.find_violation", lambda *_: violation)
    with Segmenter(segmenter_model, "cuda", gate=False) as segmenter:
        assert next(segmenter.segment(iter(photos[:1]))).probabilities.shape == (3, 256, 256)
        assert segmenter._engine._gpu_encoders["auto"].dtype == dtype
