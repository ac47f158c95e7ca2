"""An autotune case: one operation at one size, with random inputs, its eager implementation and its kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hrvrl_fast.ops.devices import DTYPE_NAMES
from hrvrl_fast.ops.gpu.launch import Operation
from hrvrl_fast.ops.reference.block import KERNEL_SIZE, Affine, BlockWeights

# The maximum error over the maximum value. The fp32 tolerance allows for a reference that runs in TF32.
TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.004, torch.float32: 0.004}


class RandomInputs:
    """Random tensors from a private generator, so that autotuning during training leaves the global seeds unchanged."""

    def __init__(self, device: torch.device) -> None:
        self._options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._options)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, **self._options)

    def draw_bytes(self, *shape: int, below: int = 256) -> Tensor:
        return torch.randint(below, shape, dtype=torch.uint8, **self._options)

    def draw_layer(self, inputs: int, outputs: int, dtype: torch.dtype = torch.float32) -> Affine:
        return Affine((self.draw_normal(outputs, inputs) / inputs**0.5).to(dtype), self.draw_normal(outputs) / 2)

    def draw_block(self, width: int) -> BlockWeights:
        taps, bias = self.draw_normal(width, 1, KERNEL_SIZE, KERNEL_SIZE) / KERNEL_SIZE, self.draw_normal(width) / 4
        return BlockWeights(taps, bias, self.draw_layer(width, 4 * width), self.draw_layer(4 * width, width))


@dataclass(frozen=True)
class AutotuneCase:
    name: str
    dtype: torch.dtype  # selects the tolerance
    create_inputs: Callable[[RandomInputs], tuple[Any, ...]]  # the arguments of each operation below
    reference: Operation  # in fp32
    eager: Operation
    kernels: Mapping[str, Operation]  # the default first
    differentiable_count: int = 0  # leading arguments whose gradients are verified and timed too
    min_speedup: float = 1.0  # over `eager`, below which a kernel is not selected

    @property
    def default_kernel(self) -> Operation:
        return next(iter(self.kernels.values()))

    def create_arguments(self, device: torch.device) -> tuple[Any, ...]:
        inputs, count = self.create_inputs(RandomInputs(device)), self.differentiable_count
        return *tree_map_only(Tensor, Tensor.requires_grad_, inputs[:count]), *inputs[count:]

    def bind_arguments(self, operation: Operation, arguments: tuple[Any, ...]) -> Callable[[], list[Tensor]]:
        """Return a function that computes the output of `operation`, followed by its gradients if it has any."""
        leaves = tree_leaves(arguments[: self.differentiable_count])
        output_gradient: list[Tensor] = []

        def run_operation() -> list[Tensor]:
            out = operation(*arguments)
            if leaves and not output_gradient:
                output_gradient.append(RandomInputs(out.device).draw_normal(*out.shape))
            return [out.detach(), *(torch.autograd.grad(out, leaves, output_gradient) if leaves else ())]

        return run_operation


def format_case_name(operation: str, dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{operation} {DTYPE_NAMES[dtype]} {'x'.join(map(str, shape))}"


def compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error of pairs of tensors. It is NaN if any value is, so test `error <= limit`."""
    pairs = zip(actual, expected, strict=True)
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max().clamp(min=1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()
