"""The Triton losses, forward and backward, against their references in eager mode and under `torch.compile`."""

from collections.abc import Iterator

import torch

from bench.harness import DEVICE, Benchmark
from hrvrl_fast.ops.autotune.case import AutotuneCase
from hrvrl_fast.ops.autotune.training_cases import create_nt_xent_case, create_segmentation_loss_case
from hrvrl_fast.ops.devices import get_native_dtype


def _create_loss_benchmark(case: AutotuneCase, small: bool) -> Benchmark:
    arguments, repeat_count = (
        case.create_arguments(torch.device(DEVICE)),
        1 if small else 50,
    )  # one call is too short to time

    def create_repeated_call(operation):
        call = case.bind_arguments(operation, arguments)
        return lambda: [call()[0] for _ in range(repeat_count)]

    peers = {"eager PyTorch": create_repeated_call(case.eager)}
    if not small:
        peers["torch.compile"] = create_repeated_call(torch.compile(case.eager, fullgraph=True, dynamic=False))
    targets = {"eager PyTorch": 2, "torch.compile": 1}
    return Benchmark(
        f"{case.name}, forward and backward",
        {"ours": create_repeated_call(case.default_kernel)},
        peers,
        repeat_count,
        targets,
    )


def create_loss_benchmarks(small: bool = False) -> Iterator[Benchmark]:
    """Use the paper's batch sizes, and for NT-Xent also 32 times that. `small` gives sizes for Triton's interpreter."""
    for count in [4] if small else [128, 4096]:
        yield _create_loss_benchmark(create_nt_xent_case(torch.float32, 128, count), small)
    sizes = {"batch": 1, "side": 8} if small else {}
    yield _create_loss_benchmark(
        create_segmentation_loss_case(torch.float32 if small else get_native_dtype(torch.device(DEVICE)), **sizes),
        small,
    )
