"""Photographs and their region bits to the network's input, for several subsets at once.

out[b S + s, y, x, c] = photos[b, y, x, c] * (regions[b, y, x] & subsets[s] != 0) * PIXEL_SCALE[c] + PIXEL_SHIFT[c]
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hrvrl_fast.regions import BACKGROUND, WHOLE
from hrvrl_fast.spec import PIXEL_SCALE, PIXEL_SHIFT


def _repeat_color(color: Sequence[float], width: int, device: torch.device) -> Tensor:
    """A colour repeated to [3 W]. It is filled on the device, as a CUDA graph cannot record a copy from the host."""
    return torch.stack([torch.full((width,), value, device=device) for value in color], 1).flatten()


def region_mask_reference(photos: Tensor, regions: Tensor | None, subsets: Sequence[int], dtype: torch.dtype) -> Tensor:
    # A row is one axis of 3 W values: PyTorch does not vectorise a broadcast over an axis of three.
    rows = photos.flatten(2)
    if regions is None:
        masked = [rows if subset & BACKGROUND else torch.zeros_like(rows) for subset in subsets]
    else:
        bits = torch.stack([regions] * 3, 3).flatten(2)
        masked = [rows * (bits & subset).clamp(max=1) for subset in subsets]
    scale, shift = (_repeat_color(color, photos.shape[2], photos.device) for color in (PIXEL_SCALE, PIXEL_SHIFT))
    return torch.stack(masked, 1).float().mul_(scale).add_(shift).to(dtype).view(-1, *photos.shape[1:])


def check_inputs(photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> None:
    """Raise ValueError unless the arguments have the types and shapes that `ops.region_mask` documents."""
    if photos.dtype != torch.uint8 or photos.ndim != 4 or photos.shape[3] != 3:
        raise ValueError(f"photos must be uint8 [B, H, W, 3], not {photos.dtype} {photos.shape}")
    if regions is not None and (regions.dtype != torch.uint8 or regions.shape != photos.shape[:3]):
        raise ValueError(f"regions must be uint8 {photos.shape[:3]}, not {regions.dtype} {regions.shape}")
    if not 0 < len(subsets) <= WHOLE + 1 or not all(0 <= subset <= WHOLE for subset in subsets):
        raise ValueError(f"subsets must be 1 to 8 bitmasks from 0 to 7, not {subsets}")
