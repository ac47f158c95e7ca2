from dataclasses import replace
from unittest import mock

import pytest
import torch._inductor.config

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.ops import backends
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.training import plan
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import TrainingPlan, create_training_plan
from hrvrl_fast.training.settings import Runtime, Settings
from hrvrl_fast.training.stepper import Stepper
from tests.training.toy import ToyTask
from tools.fake_cuda import install_fake_cuda


def test_requested_compilation_without_a_compiler_is_a_one_line_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._inductor.config.cpp, "cxx", (str(tmp_path / "missing-compiler"),))
    with pytest.raises(HrvrlError, match=r"\Atorch.compile does not work on cpu .*C\+\+ compiler.*use --no-compile\Z"):
        train_task(ToyTask(), tmp_path, Settings(1, 0.1), create_training_plan(Runtime("cpu", compile=True)))


def test_a_gpu_without_triton_trains_eagerly_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(plan, "get_compile_error", lambda device: "Cannot find a working triton installation")
    assert not TrainingPlan("cuda:0", runtime=Runtime()).should_compile(10**6)
    assert "without torch.compile" in caplog.text and "working triton" in caplog.text


@pytest.mark.parametrize(
    ("device", "requested", "step_count", "expected"),
    [
        ("cuda:0", None, 1600, False),
        ("cuda:0", None, 40_000, True),
        ("cuda:0", True, 1600, True),
        ("cuda:0", False, 40_000, False),
        ("cpu", None, 40_000, False),
    ],
)
def test_only_long_gpu_runs_compile_by_default(monkeypatch, device, requested, step_count, expected):
    monkeypatch.setattr(plan, "get_compile_error", lambda device: None)
    assert TrainingPlan(device, runtime=Runtime(compile=requested)).should_compile(step_count) == expected


@pytest.mark.parametrize(
    ("device", "rank_count", "photo_count", "expected"),
    [("cuda:0", 1, 4, True), ("cuda:0", 1, 64, False), ("cuda:0", 2, 4, False), ("cpu", 1, 4, False)],
)
def test_only_small_batches_on_one_gpu_use_cuda_graphs(monkeypatch, device, rank_count, photo_count, expected):
    monkeypatch.setattr(plan, "get_world", lambda: replace(get_world(), size=rank_count))
    assert TrainingPlan(device, runtime=Runtime()).should_use_cuda_graphs(photo_count * 512 * 512 * 3) == expected


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("step_count", "modes", "backend"), [(1600, [], "cached"), (9000, ["reduce-overhead"], "auto")]
)
def test_a_short_gpu_run_waits_for_neither_the_compiler_nor_the_autotuner(monkeypatch, step_count, modes, backend):
    monkeypatch.setattr(plan, "get_compile_error", lambda device: None)
    monkeypatch.setattr(backends, "DEFAULT_BACKEND", "auto")
    monkeypatch.setattr(torch, "compile", compile_model := mock.Mock())
    with install_fake_cuda():
        stepper = Stepper(ToyTask(), Settings(step_count, 0.1), TrainingPlan("cuda:0", runtime=Runtime()))
        stepper.model = mock.Mock(side_effect=lambda batch: {}[backends.resolve_backend()])
        with pytest.raises(KeyError, match=backend):
            stepper(0, {})
    assert [call.kwargs["mode"] for call in compile_model.call_args_list] == modes
    assert backends.resolve_backend() == "auto"
