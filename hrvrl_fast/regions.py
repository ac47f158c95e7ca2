"""Region bits and subsets in NumPy: the oracle of every masking kernel.

A *label* is a pixel's class in a mask: `ARTERY`, `VEIN`, both at a crossing, `UNKNOWN` for a vessel of unknown type,
or 0. *Region bits* are derived from them: `ARTERY` and `VEIN` after dilation, and `BACKGROUND` for the rest.
A *subset*, 0 to 7, is a bitmask that keeps the pixels with any of its bits and sets the others to black.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from hrvrl_fast.spec import PIXEL_SCALE, PIXEL_SHIFT

ARTERY, VEIN, BACKGROUND = 1, 2, 4
UNKNOWN = 8  # a label, never a region bit
WHOLE = ARTERY | VEIN | BACKGROUND
REGIONS = {"artery": ARTERY, "vein": VEIN, "background": BACKGROUND}


def compute_region_bits(labels: np.ndarray) -> np.ndarray:
    """Convert uint8 `labels` [H, W] to region bits. Crossings and vessels of unknown type get both vessel bits."""
    square = np.ones((3, 3), np.uint8)
    artery, vein = (
        np.asarray(cv2.dilate((labels & (bit | UNKNOWN) != 0).view(np.uint8), square), np.uint8)
        for bit in (ARTERY, VEIN)
    )
    vessels = artery * np.uint8(ARTERY) | vein * np.uint8(VEIN)
    return vessels | (vessels == 0) * np.uint8(BACKGROUND)


def mask_subsets(photos: np.ndarray, regions: np.ndarray | None, subsets: Sequence[int]) -> np.ndarray:
    """Mask uint8 `photos` [B, H, W, 3] by `regions` [B, H, W] (None is all background), giving [B, S, H, W, 3]."""
    bits = np.full(photos.shape[:3], BACKGROUND, np.uint8) if regions is None else regions
    bits = np.stack([bits] * 3, -1)  # NumPy is slow to broadcast over a last axis of 3
    return photos[:, None] * (bits[:, None] & np.asarray(subsets, np.uint8).reshape(-1, 1, 1, 1) != 0)


def normalize_pixels(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB uint8 `pixels` [..., 3] to the network's float32 input."""
    return pixels * np.array(PIXEL_SCALE, np.float32) + np.array(PIXEL_SHIFT, np.float32)
