from dataclasses import replace

import pytest
import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.ops.autotune import cache, tuner
from hrvrl_fast.ops.autotune.case import AutotuneCase
from tests.ops.gpu.conftest import isolate_autotuner  # noqa: F401
from tests.ops.gpu.helpers import DEVICE


class FakeTimer:
    """Replaces the GPU's timer: each toy operation sets its own duration."""

    def __init__(self):
        self.last, self.timings = 0.0, 0

    def __call__(self, call, device):
        self.timings += 1
        call()
        return self.last

    def create_operation(self, milliseconds, function=torch.square):
        def run_operation(x):
            self.last = milliseconds
            return function(x)

        return run_operation

    def create_case(self, **kernels):
        return AutotuneCase(
            "toy",
            torch.float16,
            lambda inputs: (inputs.draw_normal(9),),
            torch.square,
            self.create_operation(5),
            kernels,
        )


@pytest.fixture
def timer(monkeypatch):
    monkeypatch.setattr(tuner, "measure_milliseconds", timer := FakeTimer())
    return timer


def create_failing_operation(error):
    def run_operation(x):
        raise error

    return run_operation


def test_the_fastest_correct_kernel_is_selected(timer):
    case = timer.create_case(
        wrong=timer.create_operation(1, lambda x: x * x * 1.01),
        nan=timer.create_operation(1, lambda x: (x * x).index_fill(0, x.argmin(), torch.nan)),
        broken=create_failing_operation(RuntimeError("at 3:4\nout of shared memory")),
        right=timer.create_operation(3),
        slow=timer.create_operation(4),
    )
    assert tuner.select_implementation(case, DEVICE) is case.kernels["right"]
    assert str(cache.load_cached(DEVICE, "toy")) == (
        "right (eager 5 ms; right 3 ms; slow 4 ms; wrong differs from the reference by 0.01; "
        "nan differs from the reference by nan; broken failed (RuntimeError: out of shared memory))"
    )


@pytest.mark.parametrize(("milliseconds", "min_speedup"), [(6, 1), (4, 1.3)])
def test_a_kernel_below_the_minimum_speedup_is_rejected(timer, milliseconds, min_speedup):
    case = replace(timer.create_case(slow=timer.create_operation(milliseconds)), min_speedup=min_speedup)
    assert tuner.select_implementation(case, DEVICE) is case.eager


def test_a_wrong_gradient_is_rejected(timer, caplog):
    case = replace(timer.create_case(half=timer.create_operation(1, lambda x: x * x.detach())), differentiable_count=1)
    with torch.inference_mode():
        assert tuner.select_implementation(case, DEVICE) is case.eager
    assert "differs from the reference by 0.5" in caplog.text


def test_a_result_is_timed_once_but_verified_each_time(timer):
    case = timer.create_case(fast=timer.create_operation(1))
    assert (
        tuner.select_implementation(case, DEVICE) is tuner.select_implementation(case, DEVICE) is case.kernels["fast"]
    )
    assert timer.timings == 2
    broken = timer.create_case(fast=timer.create_operation(1, torch.abs))
    assert tuner.select_implementation(broken, DEVICE) is broken.eager


@pytest.mark.parametrize("error", [RuntimeError("no C compiler"), torch.OutOfMemoryError()])
def test_a_recoverable_failure_is_not_cached(timer, caplog, error):
    case = timer.create_case(fast=create_failing_operation(error))
    assert tuner.select_implementation(case, DEVICE) is case.eager
    assert "PyTorch's operations" in caplog.text
    assert cache.load_all_cached(DEVICE) == []


def test_a_kernel_with_a_fatal_error_is_not_retried(timer):
    case = timer.create_case(
        fast=create_failing_operation(torch.AcceleratorError("an illegal memory access was encountered"))
    )
    with pytest.raises(HrvrlError, match="repeat the command"):
        tuner.select_implementation(case, DEVICE)
    assert tuner.select_implementation(case, DEVICE) is case.eager


def test_another_pytorch_version_invalidates_the_cache(timer, monkeypatch):
    tuner.select_implementation(timer.create_case(fast=timer.create_operation(1)), DEVICE)
    assert cache.load_cached(DEVICE, "toy")
    monkeypatch.setattr(torch, "__version__", "2.99")
    assert cache.load_cached(DEVICE, "toy") is None


def test_a_corrupt_or_unwritable_cache_only_repeats_autotuning(timer, set_environment):
    case = timer.create_case(fast=timer.create_operation(1))
    tuner.select_implementation(case, DEVICE)
    file = next(cache.get_autotune_directory(DEVICE).iterdir())
    for text in ('{"trial": "to', '{"other": 1}'):
        file.write_text(text)
        assert tuner.select_implementation(case, DEVICE) is case.kernels["fast"]
    set_environment(HRVRL_FAST_CACHE=file)
    assert tuner.select_implementation(case, DEVICE) is case.kernels["fast"]


def test_autotuning_does_not_change_the_global_seed(timer):
    torch.manual_seed(1)
    expected = torch.rand(3, device=DEVICE)
    torch.manual_seed(1)
    tuner.select_implementation(timer.create_case(fast=timer.create_operation(1)), DEVICE)
    assert torch.equal(torch.rand(3, device=DEVICE), expected)


def test_the_cached_backend_uses_earlier_results_and_never_times(timer):
    case = timer.create_case(fast=timer.create_operation(1))
    assert tuner.select_implementation(case, DEVICE, "cached") is case.eager
    assert tuner.select_implementation(case, DEVICE, "triton") is case.default_kernel
    assert timer.timings == 0
    tuner.select_implementation(case, DEVICE, "auto")
    assert tuner.select_implementation(case, DEVICE, "cached") is case.default_kernel
