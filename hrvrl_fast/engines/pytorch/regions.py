"""A segmenter's probabilities to region bits, batched on its device. `restore_labels` is the host's equivalent."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.data.masks import get_coverage_rule
from hrvrl_fast.data.resampling import resample_image
from hrvrl_fast.regions import ARTERY, BACKGROUND, VEIN


def _compute_resampling_matrix(source_size: int, size: int) -> np.ndarray:
    """Return the weights [size, source_size] of `resample_image` along one axis, from its impulse responses."""
    step = source_size / size
    width = 8 * math.ceil(step)  # of each impulse, so that the horizontal filter leaves its centre unchanged
    impulses = np.eye(source_size, dtype=np.float32).repeat(width, 1)
    responses = resample_image(impulses, (0, 0), step, (size, size * width))
    return responses[:, ((np.arange(source_size) + 0.5) * width / step).astype(int)]


class RegionConverter:
    """Converts from the `disc` framing at `source_size` to the `disc` framing at `size`, without a synchronisation.

    TensorRT's graphs trace it too, and allow no arithmetic on uint8.
    """

    def __init__(self, source_size: int, size: int, device: torch.device, dtype: torch.dtype | None = None) -> None:
        dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        self._window_size, thresholds = get_coverage_rule(source_size / size)
        self._thresholds = torch.from_numpy(thresholds).to(device, dtype)
        self._matrix = torch.from_numpy(_compute_resampling_matrix(source_size, size)).to(device, dtype)

    def __call__(self, probabilities: Tensor, photos: Tensor) -> Tensor:
        """Convert the `probabilities` [B, 3, S, S] of uint8 `photos` [B, S, S, 3] to uint8 bits [B, size, size]."""
        types, vessel = probabilities[:, :2], probabilities[:, 2]
        is_artery = types[:, 0] >= types[:, 1]
        labels = (types >= 0.5) | (torch.stack([is_artery, ~is_artery], 1) & (vessel >= 0.5)[:, None])
        labels &= (photos.amax(3) > 0)[:, None]  # the framing leaves only the fundus
        coverage = (self._matrix @ labels.to(self._matrix.dtype) @ self._matrix.T * 255).round_()
        coverage.clamp_(max=255)  # fp16 weights can sum to over 1, which would index past the thresholds
        peaks = functional.max_pool2d(coverage, self._window_size, 1, self._window_size // 2)
        is_covered = coverage > self._thresholds[peaks.long()]
        artery, vein = functional.max_pool2d(is_covered.to(coverage.dtype), 3, 1, 1).unbind(1)
        bits = artery * ARTERY + vein * VEIN
        return bits.masked_fill(bits == 0, BACKGROUND).to(torch.uint8)
