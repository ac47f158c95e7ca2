"""Upsampling, normalisation and fusion of the engine's coarse Grad-CAM maps."""

from dataclasses import dataclass
from functools import cache, cached_property

import cv2
import numpy as np
from numpy.typing import ArrayLike

from hrvrl_fast.data.framing import Frame
from hrvrl_fast.regions import REGIONS, WHOLE
from hrvrl_fast.spec import STRIDE

MAP_NAMES = ("fused", *REGIONS, "whole")
REGION_SUBSETS = list(REGIONS.values())
# The end of a regression model's colour scale: the sum of a uniform map of that colour over all positions, in standard
# deviations of the training targets. The scale is linear up to one deviation, and logarithmic beyond.
FULL_SCALE_DEVIATIONS = 20


@cache
def _get_extreme_weights(position_count: int) -> np.ndarray:
    """Return the bilinear weights [2 n, n] of the two pixels next to the centre of each of n positions.

    Between the centres, an upsampled map is linear along each axis, so its extremes are among those pixels.
    """
    weights = cv2.resize(np.eye(position_count, dtype=np.float32), (position_count, STRIDE * position_count))
    return weights.reshape(position_count, STRIDE, -1)[:, STRIDE // 2 - 1 : STRIDE // 2 + 1].reshape(-1, position_count)


def normalize_maps(coarse: np.ndarray) -> np.ndarray:
    """Min-max normalise the float32 maps `coarse` [..., h, h] by the range that each has after `upsample_map`.

    A constant map becomes 0.
    """
    weights, coarse = _get_extreme_weights(coarse.shape[-1]), coarse - coarse.min((-2, -1), keepdims=True)
    samples = weights @ coarse @ weights.T
    low, high = samples.min((-2, -1), keepdims=True), samples.max((-2, -1), keepdims=True)
    return np.divide(coarse - low, high - low, out=np.zeros_like(coarse), where=high > low)


def upsample_map(coarse: np.ndarray) -> np.ndarray:
    """Resize the float32 map `coarse` [h, h] bilinearly to the size of the model's input."""
    return cv2.resize(coarse, None, fx=STRIDE, fy=STRIDE, interpolation=cv2.INTER_LINEAR)


def weigh_signed_maps(coarse: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the regions' maps [3, h, w] among the subsets' maps `coarse` [8, h, w], each times its share."""
    return coarse[REGION_SUBSETS] * shares.astype(np.float32)[:, None, None]


def scale_signed_maps(coarse: np.ndarray, target_deviation: float) -> np.ndarray:
    """Return the positions on the colour scale, from -1 to 1, of a regression model's maps `coarse` [..., h, w]."""
    deviations = coarse * (coarse.shape[-2] * coarse.shape[-1] / target_deviation)
    return np.clip(np.arcsinh(deviations) / np.arcsinh(FULL_SCALE_DEVIATIONS), -1, 1)


@dataclass(frozen=True, eq=False)
class View:
    """The classifier's square input and its maps of one target. Arrays are made on first access."""

    pixels: ArrayLike  # of `photo`, which may still be on the device
    frame: Frame  # `frame.restore(map)` resamples a map to the original photograph
    regions: np.ndarray  # region bits, uint8 [S, S]
    coarse: np.ndarray  # the signed Grad-CAM of each subset, [8, h, w]
    shares: np.ndarray  # [3]
    peak: float = 1.0  # of `heatmap`

    @cached_property
    def photo(self) -> np.ndarray:
        """RGB uint8 [S, S, 3]."""
        return np.asarray(self.pixels)

    @cached_property
    def _normalized(self) -> dict[str, np.ndarray]:
        """The maps of `MAP_NAMES` before upsampling, which is linear and therefore commutes with their fusion."""
        maps = normalize_maps(np.maximum(self.coarse[[*REGION_SUBSETS, WHOLE]], 0))
        fused = self.peak * normalize_maps(np.tensordot(self.shares.astype(np.float32), maps[:-1], 1))
        return dict(zip(MAP_NAMES, [fused, *maps], strict=True))

    def _upsample_normalized(self, name: str) -> np.ndarray:
        values = upsample_map(self._normalized[name])
        return values.clip(0, 1, out=values)  # rounding can leave the range

    @cached_property
    def region_maps(self) -> dict[str, np.ndarray]:
        return {name: self._upsample_normalized(name) for name in REGIONS}

    @cached_property
    def whole_map(self) -> np.ndarray:
        return self._upsample_normalized("whole")

    @cached_property
    def heatmap(self) -> np.ndarray:
        return self._upsample_normalized("fused")

    @cached_property
    def levels(self) -> dict[str, np.ndarray]:
        """The maps of `MAP_NAMES` as uint8 [S, S], with 255 for 1."""
        return {name: cv2.convertScaleAbs(upsample_map(values), alpha=255) for name, values in self._normalized.items()}

    @cached_property
    def signed_map(self) -> np.ndarray:
        return upsample_map(weigh_signed_maps(self.coarse, self.shares).sum(0))
