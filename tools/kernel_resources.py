"""Compile every Triton kernel for the A100, the RTX 4090 and the H100, with no GPU, and check that it fits them.

    python -m tools.kernel_resources            every tile, width and type
    python -m tools.kernel_resources --quick    each kernel, at the widths that need the most resources

The real launchers run on CPU tensors against a stub driver for each architecture, so each kernel is specialised exactly
as on a GPU. The exit status is 1 if one spills registers, needs too much shared memory, or was never launched.
"""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, KernelInterface

from hrvrl_fast.ops import gpu
from hrvrl_fast.ops.autotune import inference_cases, training_cases
from hrvrl_fast.ops.autotune.case import AutotuneCase
from hrvrl_fast.ops.gpu import launch
from hrvrl_fast.spec import WIDTHS, Size

MAX_SHARED_KB = {80: 163, 89: 99, 90: 227}  # the most that one block may ask for, by compute capability


@dataclass(frozen=True)
class ResourceUsage:
    kernel: str
    capability: int
    registers: int
    spilled_bytes: int
    shared_bytes: int

    @property
    def fits(self) -> bool:
        return self.spilled_bytes == 0 and self.shared_bytes <= MAX_SHARED_KB[self.capability] * 1024


@dataclass
class OfflineDriver:
    """Triton keeps a cache for each device, so the compute capability serves as the device index."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def read_usage(compiled, capability: int) -> ResourceUsage:
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
    return ResourceUsage(compiled.name, capability, registers, stack, compiled.metadata.shared)


def compile_kernels(
    create_cases: Callable[[], Iterable[AutotuneCase]], capability: int
) -> Iterator[tuple[str, ResourceUsage]]:
    """Yield a label and the resource usage of each distinct kernel that the cases launch on one architecture."""
    run, seen, pending = JITFunction.run, set(), []
    triton.runtime.driver.set_active(OfflineDriver(capability))

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            pending.append(read_usage(compiled, capability))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(launch, "has_tma", lambda: capability == 90),
    ):
        for case in create_cases():
            arguments = case.create_arguments(torch.device("cpu"))
            for name, kernel in case.kernels.items():
                case.bind_arguments(kernel, arguments)()
                yield from ((f"{case.name}, {name}", usage) for usage in pending)
                pending.clear()


def iterate_autotune_cases(size: Size, batch: int = 2, sides: tuple[int, int] = (16, 16)) -> Iterator[AutotuneCase]:
    """Yield the cases of one model size: inference in fp16 and bf16, then training in bf16. `sides` must be even."""
    widths = WIDTHS[size]
    for dtype in (torch.float16, torch.bfloat16):
        for subsets in (None, range(1, 8)):
            yield inference_cases.create_stem_case((batch, 4 * sides[0], 4 * sides[1], widths[0]), dtype, subsets)
        for width in widths:
            yield inference_cases.create_block_case((batch, *sides, width), dtype)
        yield from (inference_cases.create_downsample_case((batch, *sides, width), dtype) for width in widths[:-1])
    yield from (training_cases.create_block_case(torch.bfloat16, width, batch, sides) for width in widths)
    yield training_cases.create_nt_xent_case(torch.float32, 128, 4 * batch * sides[0])
    for dtype in (torch.bfloat16, torch.float32):
        yield training_cases.create_segmentation_loss_case(dtype, batch=batch, side=3 * sides[0])
        yield training_cases.create_region_mask_case(dtype, batch=batch, side=3 * sides[0])


def iterate_quick_cases() -> Iterator[AutotuneCase]:
    """Each kernel once, and the fused MLP in both of its regimes."""
    dtype = torch.bfloat16
    for case, kind in (
        (training_cases.create_nt_xent_case(torch.float32, 128), "fused"),
        (training_cases.create_segmentation_loss_case(dtype, batch=2, side=48), "fused"),
        (training_cases.create_region_mask_case(dtype, batch=2, side=48), "fused"),
        (training_cases.create_block_case(dtype, 192, 2, (16, 16)), "fused"),
        (inference_cases.create_stem_case((2, 64, 64, 96), dtype, range(1, 8)), "fused"),
        (inference_cases.create_downsample_case((2, 16, 16, 192), dtype), "split"),
        (inference_cases.create_block_case((2, 16, 16, 96), torch.float16), "packed"),
    ):
        name = next(name for name in case.kernels if name.startswith(kind))
        yield replace(case, kernels={name: case.kernels[name]})


def get_kernel_names() -> set[str]:
    """The kernels of the package: compiled functions named for their pass. The others are their helpers."""
    modules = (importlib.import_module(f"{gpu.__name__}.{info.name}") for info in pkgutil.iter_modules(gpu.__path__))
    compiled = {
        name for module in modules for name, value in vars(module).items() if isinstance(value, KernelInterface)
    }
    return {name for name in compiled if re.search("_(forward|backward)", name)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    create_cases = iterate_quick_cases if quick else lambda: chain(*map(iterate_autotune_cases, WIDTHS))
    missing, failures = get_kernel_names(), 0
    print(
        "| Kernel | Case | Architecture | Registers | Spilled bytes | Shared KB | Fits |\n|---|---|---|--:|--:|--:|---|"
    )
    for label, usage in chain(*(compile_kernels(create_cases, capability) for capability in MAX_SHARED_KB)):
        missing.discard(usage.kernel)
        failures += not usage.fits
        print(
            f"| {usage.kernel} | {label} | sm_{usage.capability} | {usage.registers} | {usage.spilled_bytes} "
            f"| {usage.shared_bytes / 1024:.0f} | {'yes' if usage.fits else 'NO'} |",
            flush=True,
        )
    if missing:
        print(f"Never launched: {', '.join(sorted(missing))}")
    return int(bool(failures or missing))


if __name__ == "__main__":
    sys.exit(main())
