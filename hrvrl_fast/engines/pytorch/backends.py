"""Encoder backends. Each takes uint8 tensors on the engine's device and returns the last feature map."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.engines.base import Images
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.folding import fold_encoder
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.spec import STRIDE


def require_pixels(photos: Images, regions: Images | None = None) -> None:
    """Raise `ValueError` for a wrong shape or type, since the kernels check no bounds."""
    shape = photos[0].shape if len(photos) else ()
    if shape[2:] != (3,) or any(side % STRIDE or not side for side in shape[:2]) or photos[0].dtype != np.uint8:
        raise ValueError(f"expected uint8 images [H, W, 3] with sides that are multiples of {STRIDE}, not {shape}")
    if regions is not None and (len(regions), regions[0].shape, regions[0].dtype) != (len(photos), shape[:2], np.uint8):
        raise ValueError(f"expected {len(photos)} planes of region bits as uint8 {shape[:2]}")


class EncoderBackend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def precision(self) -> str: ...

    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        """Encode `photos` [B, H, W, 3] with `regions` [B, H, W] to fp32 maps [B * S, H / 16, W / 16, D]."""


class EagerBackend:
    """The reference operations in eager PyTorch, which run on any device and compile nothing."""

    name = "eager PyTorch"

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.precision = next(name for name, value in DTYPES.items() if value == dtype)
        with torch.no_grad():
            self.folded = fold_encoder(encoder)

    @torch.inference_mode()
    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        return self.compute_pyramid(region_mask(photos, regions, subsets, backend="reference"))[-1]

    def compute_pyramid(self, x: Tensor) -> list[Tensor]:
        return self.folded.compute_pyramid(x, self.dtype)


class BiasCorrectedBackend:
    """`backend` with its mean error `bias` [D] subtracted from each position of the last feature map."""

    def __init__(self, backend: EncoderBackend, bias: Tensor) -> None:
        self.name, self.precision = f"{backend.name}, bias corrected", backend.precision
        self._backend, self._bias = backend, bias

    def __call__(self, photos: Tensor, regions: Tensor | None, subsets: Sequence[int]) -> Tensor:
        return self._backend(photos, regions, subsets) - self._bias
