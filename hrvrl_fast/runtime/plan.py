"""The execution plan of a job: a pure function of the model, the hardware and the job size.

Every break-even threshold is here. Job sizes are in network inputs (photographs x subsets) of 512 x 512 pixels.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from hrvrl_fast.runtime.environment import get_environment
from hrvrl_fast.runtime.threads import get_worker_count

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
# reference: eager PyTorch. auto: the fused kernels, autotuned on a GPU. cached: only the GPU kernels that an earlier
# autotuning selected. triton: every Triton kernel, without autotuning.
Backend = Literal["auto", "cached", "triton", "reference"]

MIN_CPU_KERNEL_INPUT_COUNT = {"tiny": 4, "atto": 16}  # by model size
MIN_CACHED_GPU_KERNEL_INPUT_COUNT = 1_000
MIN_AUTOTUNE_INPUT_COUNT = 10_000
MIN_REDUCED_PRECISION_INPUT_COUNT = 40  # of any size; verifying a precision costs 16 forward passes
MIN_COMPILED_LOADING_PHOTO_COUNT = 16
MIN_COMPILED_TRAINING_STEP_COUNT = 5_000  # an estimate: 100 s of torch.compile against 20 ms of launches for a step
MAX_CUDA_GRAPH_BATCH_BYTES = 2**25  # an estimate: 32 photographs of 512 px keep a GPU busy while the host launches
INT8_CALIBRATION_PHOTO_COUNT, MIN_INT8_PHOTO_COUNT = 24, 56  # int8 is verified on the photographs after the first 24
MAX_INT8_PHOTOS_PER_THREAD = {"tiny": 32, "atto": 128}  # that a run on a GPU waits for the CPU to verify


@dataclass(frozen=True)
class ExecutionPlan:
    """How one job runs.

    Attributes:
        device: "cpu" or "cuda:N".
        precision: The type of the matrix products. "auto" is the fastest type that passes the tolerance check.
        backend: Which implementation runs the network.
        batch_size: Photographs in each call of the engine.
        compiled_loading: Whether loading and mask encoding use their Numba kernels. The results are equal.
        cuda_graphs: Whether calls with one photograph replay a CUDA graph.
        is_stream: Whether the job is unbounded: a live stream or a service.
        worker_count: Threads that load photographs.
    """

    device: str
    precision: Precision = "fp32"
    backend: Backend = "reference"
    batch_size: int = 1
    compiled_loading: bool = False
    cuda_graphs: bool = False
    is_stream: bool = False
    worker_count: int = field(default_factory=get_worker_count)


@dataclass(frozen=True)
class JobSize:
    """`photo_count` photographs, each in `subset_count` subsets. None is an unbounded stream or a service.

    `is_auxiliary` marks a small model beside the main one, such as the quality gate. It takes the CPU kernels as soon
    as a model of 512 px would, because the job then loads them anyway.
    """

    photo_count: int | None
    subset_count: int = 1
    is_auxiliary: bool = False

    @property
    def input_count(self) -> float:
        return math.inf if self.photo_count is None else self.photo_count * self.subset_count


def should_compile_loading(photo_count: int | None) -> bool:
    """Return whether `photo_count` photographs (None if unbounded) amortize importing the loading kernels."""
    return photo_count is None or photo_count >= MIN_COMPILED_LOADING_PHOTO_COUNT


def should_calibrate_int8(photo_count: int, model_size: str, input_size: int, device: str, thread_count: int) -> bool:
    """Return whether verifying int8 on `photo_count` photographs is short beside a training run on `device`."""
    scaled_count = photo_count * (input_size / 512) ** 2
    return device == "cpu" or scaled_count <= MAX_INT8_PHOTOS_PER_THREAD[model_size] * thread_count


def create_plan(
    job: JobSize, model_size: str, input_size: int, device: str, precision: Precision, batch_size: int
) -> ExecutionPlan:
    """Plan `job` for a model of `model_size` whose inputs are `input_size` pixels wide.

    A small job runs eagerly, and in fp32 if `precision` is "auto", so that it waits for no compiler.
    """
    scaled_count, on_cpu = job.input_count * (input_size / 512) ** 2, device == "cpu"
    if precision == "auto" and job.input_count < MIN_REDUCED_PRECISION_INPUT_COUNT:
        precision = "fp32"
    backend: Backend = "reference"
    if on_cpu:
        kernel_input_count = job.input_count if job.is_auxiliary else scaled_count
        if precision == "int8" or kernel_input_count >= MIN_CPU_KERNEL_INPUT_COUNT[model_size]:
            backend = "auto"
    elif (requested := get_environment().backend) != "auto":
        backend = requested  # type: ignore[assignment]
    elif scaled_count >= MIN_CACHED_GPU_KERNEL_INPUT_COUNT:
        backend = "auto" if scaled_count >= MIN_AUTOTUNE_INPUT_COUNT else "cached"
    is_stream, compiled_loading = job.photo_count is None, should_compile_loading(job.photo_count)
    return ExecutionPlan(device, precision, backend, batch_size, compiled_loading, is_stream and not on_cpu, is_stream)
