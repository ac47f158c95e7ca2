"""Segmenting whole photographs with a model whose inputs are a patch and its context."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PATCH = 256  # the side of a patch; its context is the concentric window of twice this side, downsampled by 2
MARGIN = 32  # the border of a patch's output that is discarded in favour of its neighbours'
STRIDE = PATCH - 2 * MARGIN


def segment_by_patches(photos: np.ndarray, segment: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """Cut photographs into overlapping patches, segment those, and stitch the outputs.

    Args:
        photos: RGB uint8 [B, H, W, 3].
        segment: Maps patches and their contexts, both uint8 [n, 256, 256, 3], to float32 [n, 3, 256, 256].

    Returns:
        For each photograph, float32 [3, H, W]: the probabilities of artery, vein and vessel.
    """
    (_, height, width, _), border, probabilities = photos.shape, PATCH // 2 + MARGIN, []
    for photo in photos:
        padded = np.pad(photo, ((border, border + -height % STRIDE), (border, border + -width % STRIDE), (0, 0)))
        patches = _extract_patches(padded[PATCH // 2 : -PATCH // 2, PATCH // 2 : -PATCH // 2], STRIDE)
        contexts = _extract_patches(cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), STRIDE // 2)
        outputs = segment(patches.reshape(-1, PATCH, PATCH, 3), contexts.reshape(-1, PATCH, PATCH, 3))
        centers = outputs[..., MARGIN:-MARGIN, MARGIN:-MARGIN].reshape(*patches.shape[:2], 3, STRIDE, STRIDE)
        stitched = centers.transpose(2, 0, 3, 1, 4).reshape(3, len(patches) * STRIDE, -1)
        probabilities.append(stitched[:, :height, :width].copy())
    return probabilities


def _extract_patches(pixels: np.ndarray, stride: int) -> np.ndarray:
    """Return [rows, columns, 256, 256, 3]."""
    return sliding_window_view(pixels, (PATCH, PATCH, 3))[::stride, ::stride, 0].copy()
