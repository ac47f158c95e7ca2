"""Resolution of a user's `Runtime` into the execution plan of a training run."""

from dataclasses import dataclass

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.ops.devices import DTYPE_NAMES, choose_device, get_native_dtype
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.runtime.plan import MAX_CUDA_GRAPH_BATCH_BYTES, MIN_COMPILED_TRAINING_STEP_COUNT, ExecutionPlan
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.training.settings import Runtime


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(ExecutionPlan):
    """An `ExecutionPlan` with the `runtime` that it resolves. The batch size of a step belongs to each task."""

    runtime: Runtime

    def should_compile(self, step_count: int) -> bool:
        """Return whether to compile `step_count` steps. Raise `HrvrlError` if that was requested but does not work."""
        is_amortized = self.device != "cpu" and step_count >= MIN_COMPILED_TRAINING_STEP_COUNT
        if not (is_amortized if self.runtime.compile is None else self.runtime.compile):
            return False
        if reason := get_compile_error(self.device):
            if self.runtime.compile:
                raise HrvrlError(f"torch.compile does not work on {self.device} ({reason}); use --no-compile")
            log.warning("Training without torch.compile, which does not work on %s (%s)", self.device, reason)
        return not reason

    def should_autotune(self, step_count: int) -> bool:
        """Return whether `step_count` steps wait for the autotuner, which compiles every candidate GPU kernel."""
        return bool(self.runtime.compile) or step_count >= MIN_COMPILED_TRAINING_STEP_COUNT

    def should_use_cuda_graphs(self, batch_bytes: int) -> bool:
        """Return whether a compiled step on a batch of `batch_bytes` replays CUDA graphs.

        They save only launches, which limit a small batch. With several ranks, DDP and the collectives split the step
        into many graphs.
        """
        return self.device != "cpu" and get_world().size == 1 and batch_bytes <= MAX_CUDA_GRAPH_BATCH_BYTES


def get_compile_error(device: str) -> str | None:
    """Compile a trivial function on `device`, and return the first line of its error, or None if it ran.

    Inductor needs a C++ compiler on a CPU. On a GPU it needs Triton, a GPU that Triton supports, a C compiler and
    Python's headers. The exception type differs between these causes and between versions of torch.
    """
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def create_training_plan(runtime: Runtime | None = None) -> TrainingPlan:
    """Choose this rank's device and the autocast precision.

    Raises:
        HrvrlError: If `runtime.device` is unavailable, or names one GPU for several ranks.
    """
    runtime = runtime or Runtime()
    device = choose_device(runtime.device)
    if get_world().size > 1 and ":" in runtime.device:
        raise HrvrlError(f"--device {runtime.device} would put every process on one GPU; use --device cuda")
    return TrainingPlan(str(device), DTYPE_NAMES[get_native_dtype(device)] if runtime.amp else "fp32", runtime=runtime)  # type: ignore[arg-type]
