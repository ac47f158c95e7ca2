import json
import sys

import pytest
import torch

from hrvrl_fast.engines.pytorch import gpu_fused, gpu_status
from hrvrl_fast.ops.autotune import cache, tuner
from tests.ops.gpu.conftest import isolate_autotuner  # noqa: F401

CPU = torch.device("cpu")


@pytest.fixture
def as_if_gpu(monkeypatch):
    monkeypatch.setattr(gpu_status, "_get_disabled_reason", lambda device: None)


def test_says_what_is_on_and_why_the_rest_is_off(cli):
    report = json.loads(cli("doctor", "--device", "cpu", "--json").stdout)
    assert list(report) == ["Versions", "Device", "CPU kernels", "TensorRT (optional)"]
    assert torch.__version__.startswith(report["Versions"]["torch"])
    assert report["Device"]["Triton kernels"].startswith("off: ")
    assert report["Device"]["Triton kernels"] in cli("doctor", "--device", "cpu").stdout


def test_shows_the_tuners_choices_with_their_reasons(cli, as_if_gpu):
    assert "doctor --tune" in cli("doctor", "--device", "cpu").stdout
    cache.save_cached(
        CPU, cache.AutotuneResult("mlp fp16", "split", {"eager": 2, "split": 1}, {"fused": "failed (why)"})
    )
    assert "mlp fp16  split (eager 2 ms; split 1 ms; fused failed (why))" in cli("doctor", "--device", "cpu").stdout


def test_tune_replaces_old_choices_and_covers_what_a_job_asks_for(cli, as_if_gpu, monkeypatch):
    tried = set()
    monkeypatch.setattr(tuner, "select_implementation", lambda trial, device: tried.add(trial.name))
    cache.save_cached(CPU, cache.AutotuneResult("old", "eager", {}, {}))
    cli("doctor", "--device", "cpu", "--tune")
    assert cache.load_all_cached(CPU) == []
    folded = gpu_status.fold_encoder(gpu_status.Encoder("atto"))
    for batch in (1, 7, 64):
        assert {
            trial.name for trial in gpu_fused.create_autotune_cases(folded, torch.float16, (batch, 512, 512)).values()
        } <= tried


def test_requests_that_cannot_be_met_get_one_line(cli):
    assert "no GPU kernel to tune" in cli("doctor", "--device", "cpu", "--tune", status=1).stderr
    assert "cuda:99 is not available" in cli("doctor", "--device", "cuda:99", status=1).stderr


def test_runs_without_pytorch(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "PyTorch is not installed" in cli("doctor").stdout
    assert "PyTorch is not installed" in cli("doctor", "--tune", status=1).stderr
