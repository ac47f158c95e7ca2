"""The tile configuration and the helpers that all kernel launchers use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

Operation = Callable[..., torch.Tensor]


class Tile(NamedTuple):
    """The block of values that one program computes. Each kernel defines what its rows and columns are."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2  # software pipelining depth; each stage costs shared memory
    tma: bool = False  # whether the tensor memory accelerator of sm_90 loads the operands

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} w{self.warps} s{self.stages}" + " tma" * self.tma

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}


def has_tma() -> bool:
    """Return whether the current GPU is an sm_90, for whose 227 KB of shared memory the TMA tiles are sized."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def filter_tiles(*tiles: Tile) -> list[Tile]:
    """Return the `tiles` that the current GPU can run."""
    return [tile for tile in tiles if not tile.tma or has_tma()]


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch `kernel` on the device of its first argument, instead of the thread's current device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, enable_fp_fusion=True, **constants)  # Triton 3.9 warns without it


def pad_length(length: int) -> int:
    """Return the smallest `tl.dot` dimension that holds `length`: a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(length))


def get_chunk_width(width: int) -> int:
    """Return the largest power of two that divides `width`: 96 is 3 chunks of 32, and 40 is 5 chunks of 8."""
    return width & -width
