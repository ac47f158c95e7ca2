"""The deletion test: erasing in the order of a faithful map lowers the score faster than erasing at random."""

import zlib
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from hrvrl_fast.explain.maps import upsample_map
from hrvrl_fast.spec import STRIDE
from hrvrl_fast.stats.means import estimate_mean

FRACTIONS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # of the fundus
BLUR_SIGMA = 1 / 32  # as a fraction of the photograph's width
BLUR_SIZE = 64  # the blur is computed at this resolution, which loses nothing for so large a sigma


def generate_random_map(photo: np.ndarray) -> np.ndarray:
    """Return noise [S, S] at the resolution of a Grad-CAM map, so both erase similar patches. `photo` seeds it."""
    size = len(photo) // STRIDE
    return upsample_map(np.random.default_rng(zlib.crc32(photo.tobytes())).random((size, size)).astype(np.float32))


def erase_by_maps(photo: np.ndarray, maps: Sequence[np.ndarray], fundus: np.ndarray) -> np.ndarray:
    """Blur each of `FRACTIONS[1:-1]` of the boolean `fundus` in `photo` [S, S, 3], for each of `maps` [S, S].

    The pixels with the highest values go first, and the last map breaks ties. The result is
    [len(maps) * (len(FRACTIONS) - 2) + 1, S, S, 3]; its last image is the fully blurred fundus, where all curves end.
    Pixels are blurred because black patches would look like haemorrhages.
    """
    blurred = np.where(fundus[..., None], _blur_fundus(photo, fundus), photo)
    indices = np.flatnonzero(fundus)
    indices = indices[np.argsort(-maps[-1].ravel()[indices])]
    erased = []
    for heatmap in maps:
        ranks = np.full(fundus.shape, np.inf, np.float32)
        ranks.flat[indices[np.argsort(-heatmap.ravel()[indices], kind="stable")]] = np.arange(len(indices))
        for fraction in FRACTIONS[1:-1]:
            erased.append(cv2.copyTo(blurred, (ranks < fraction * len(indices)).view(np.uint8), photo.copy()))
    return np.stack([*erased, blurred])


def _blur_fundus(photo: np.ndarray, fundus: np.ndarray) -> np.ndarray:
    """Blur only the pixels inside `fundus`, so that the surround does not darken the rim."""
    weighted = (np.dstack([photo, fundus]) * fundus[..., None]).astype(np.float32)
    downsampled = cv2.resize(weighted, (BLUR_SIZE, BLUR_SIZE), interpolation=cv2.INTER_AREA)
    sums = cv2.resize(cv2.GaussianBlur(downsampled, (0, 0), BLUR_SIGMA * BLUR_SIZE), fundus.shape)
    return cv2.convertScaleAbs(sums[..., :3] / np.maximum(sums[..., 3:], 1e-6))


def compute_curve_area(scores: np.ndarray) -> np.ndarray:
    """Return the area under the deletion curves `scores` [..., len(FRACTIONS)]. Lower is more faithful."""
    return np.trapezoid(scores, FRACTIONS, axis=-1)


def summarize_deletion(curves: np.ndarray, are_probabilities: bool = True) -> dict[str, Any]:
    """Return the mean curves and areas of `curves` [n, 2, fractions]: by the fused map, and by a random map."""
    low, high = (0.0, 1.0) if are_probabilities else (-np.inf, np.inf)
    map_areas, random_areas = compute_curve_area(curves).T
    return {
        "photographs": len(curves),
        "fractions": FRACTIONS,
        "map_curve": curves[:, 0].mean(0).tolist(),
        "random_curve": curves[:, 1].mean(0).tolist(),
        "map_area": estimate_mean(map_areas, low, high),
        "random_area": estimate_mean(random_areas, low, high),
        "random_minus_map": estimate_mean(random_areas - map_areas, -high, high),
    }
