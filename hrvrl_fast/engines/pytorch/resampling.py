"""A batch of crops to a model's square inputs, on any device. `framing.resample_frame` is the host's equivalent.

Each pass of Pillow's bicubic filter is a banded matrix product in fp32, computed by `embedding_bag` as weighted sums of
rows: first of the transposed crops, then, after rounding, of their rows. A square whose raster is coarser than the crop
has the block means in its weights, so it lacks only the rounding of those means.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.data.crops import AxisFilter, CropLayout
from hrvrl_fast.data.framing import Frame
from hrvrl_fast.data.opacity import MAX_RIM_TERM, Axis, compute_exact_limits
from hrvrl_fast.engines.pytorch.gpu_transfer import upload_table

MAX_CHUNK_PIXELS = 2**25  # of the crops that are held in fp32 at once: 400 MB


def resample_crops(
    crops: Sequence[Tensor], layouts: Sequence[CropLayout], max_chunk_pixels: int = MAX_CHUNK_PIXELS
) -> list[list[Tensor]]:
    """Return, for each frame of `layouts`, the square uint8 [S, S, 3] of each of the uint8 `crops` [H, W, 3].

    All layouts have the same framings and sizes. Nothing here waits for the device.
    """
    device, height, width = crops[0].device, max(map(len, crops)), max(crop.shape[1] for crop in crops)
    chunk_size = max(max_chunk_pixels // (height * width), 1)
    resamplers = [
        _FrameResampler(layouts, index, (chunk_size, height, width), device) for index in range(len(layouts[0].frames))
    ]
    squares: list[list[Tensor]] = [[] for _ in resamplers]
    for start in range(0, len(crops), chunk_size):
        chunk = crops[start : start + chunk_size]
        columns = torch.empty((len(chunk), width, height, 3), device=device)  # no filter reads the padding
        for target, crop in zip(columns.transpose(1, 2).unbind(), chunk, strict=True):
            (target if target.shape == crop.shape else target[: len(crop), : crop.shape[1]]).copy_(crop)
        for resampler, outputs in zip(resamplers, squares, strict=True):
            outputs += resampler(columns, slice(start, start + chunk_size)).unbind()
    return squares


class _FrameResampler:
    """The filters and opacities of frame `index` of `layouts`, for chunks of `chunk_shape` (crops, height, width)."""

    def __init__(
        self, layouts: Sequence[CropLayout], index: int, chunk_shape: tuple[int, int, int], device: torch.device
    ) -> None:
        (first_frame, framing), (chunk_size, height, width) = layouts[0].frames[index], chunk_shape
        filters = np.array([layout.get_filters(index) for layout in layouts], np.float64)
        first_rows = np.arange(len(layouts))[:, None] % chunk_size * (width, height)
        self._indices, self._weights = _compute_filters(filters, first_rows, first_frame.size, device)
        frames = [layout.frames[index][0] for layout in layouts]
        self._limits = _compute_opacity_limits(frames, device) if framing == "disc" else None

    def __call__(self, columns: Tensor, rows: slice) -> Tensor:
        """Resample the transposed crops `columns` [B, W, H, 3], the batch's `rows`, to uint8 [B, S, S, 3]."""
        indices, weights = self._indices[rows].unbind(1), self._weights[rows].unbind(1)
        narrow = _sum_rows(columns, indices[0], weights[0]).transpose(1, 2).contiguous()
        square = _sum_rows(narrow, indices[1], weights[1])
        if self._limits is not None:
            (box_x, box_y), (rim_x, rim_y) = (limit[rows].unbind(1) for limit in self._limits)
            opacity = (
                (rim_x[:, None] + rim_y[..., None]).clamp_(min=0).minimum(box_x[:, None]).minimum(box_y[..., None])
            )
            square.mul_(opacity[..., None]).div_(255).round_()
        return square.to(torch.uint8)


def _sum_rows(images: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the rounded levels [B, S, n, 3] of the sums of `weights` [B, S, T] times rows of `images` [B, m, n, 3]."""
    table = images.flatten(2).flatten(0, 1)
    sums = functional.embedding_bag(indices.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))
    return sums.add_(0.5).floor_().clamp_(0, 255).view(*indices.shape[:2], -1, 3)


def _compute_filters(
    filters: np.ndarray, first_rows: np.ndarray, size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the row indices and fp32 weights [B, 2, size, T] of `filters` [B, 2, fields of `AxisFilter`].

    `first_rows` [B, 2] is added to the indices. The weights are Keys' kernel (a = -0.5), scaled to the output step.
    """
    axis = AxisFilter(*np.moveaxis(filters, 2, 0))
    start, stop = axis.start.astype(np.float32), axis.stop.astype(np.float32)  # as Pillow stores a box
    step = (stop - start).astype(np.float64) / size
    scale = np.maximum(step, 1)
    tap_count = int(((np.floor(4 * scale) + 1) * axis.block).max())
    constants = [
        *(start + step / 2 - 0.5, step, scale, 1 - 2 * scale, axis.block, axis.length),
        *(-axis.offset, axis.block_count - axis.offset),  # the raster's first block and end, in the span
        *(first_rows + axis.offset * axis.block - axis.crop_start, first_rows, first_rows + axis.crop_length - 1),
    ]
    table = upload_table(np.array(constants, np.float64)[..., None, None], device)
    first_center, step, scale, support, block, length, low, high, span_row, first_row, last_row = table.unbind()
    taps = torch.arange(tap_count, dtype=torch.float64, device=device)
    center = first_center.addcmul(torch.arange(size, dtype=torch.float64, device=device)[:, None], step)
    first = (center + support).floor_().clamp_(min=0)
    position = first + taps.div(block, rounding_mode="floor")  # of each tap's block, in the span
    x = (position - center).div_(scale).abs_()
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (2 - x).clamp_(min=0).square_() * (1 - x) / 2)
    weights.mul_(position < length)
    weights.div_(weights.sum(3, keepdim=True))
    weights.mul_((position >= low) & (position < high))  # the raster is surrounded by black
    indices = span_row.addcmul(first, block).add(taps).clamp_(first_row, last_row)
    return indices.long(), weights.float()


def _compute_opacity_limits(frames: Sequence[Frame], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `opacity.compute_limits` of each column and row of `frames`, as two fp32 tensors [B, 2, size]."""
    axes = np.array([frame.get_axes() for frame in frames], np.float64)
    scales = np.array([[(frame.step, frame.fundus.width)] * 2 for frame in frames], np.float64)
    *fields, step, width = upload_table(np.dstack([axes, axes[:, ::-1], scales])[..., None], device).unbind(2)
    axis, other = Axis(*fields[: len(Axis._fields)]), Axis(*fields[len(Axis._fields) :])  # type: ignore[arg-type]
    indices = torch.arange(frames[0].size, dtype=torch.float64, device=device)
    box, rim = compute_exact_limits(axis, other, indices, step, width)
    return box.clamp_(0, 255).round_().float(), rim.clamp_(-MAX_RIM_TERM, MAX_RIM_TERM).round_().float()
