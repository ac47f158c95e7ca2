"""The sampler's rules in plain NumPy: the oracle of the index, and its baseline in the benchmark."""

import numpy as np

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from hrvrl_fast.sampling.atlas import LABEL_SHIFT

SIDES = (96, 128, 256, 384, 512)


def unpack_atlas(atlas):
    """Photographs [N, S, S, 3] and labels [N, S, S]."""
    pixels = atlas.pixels.view(np.uint8).reshape(*atlas.pixels.shape, 4)
    return pixels[..., :3].copy(), (atlas.pixels >> LABEL_SHIFT).astype(np.uint8)


def prepare_photos(atlas):
    """For each photograph: its artery, vein and vessel masks, its skeleton points, its box and its vessel density."""
    photos = []
    for labels, points, row in zip(
        unpack_atlas(atlas)[1], np.split(atlas.skeleton, atlas.first_point[1:]), atlas.summary, strict=True
    ):
        masks = labels & (ARTERY | UNKNOWN) != 0, labels & (VEIN | UNKNOWN) != 0, labels != 0
        low, high = np.array([row["left"], row["top"]]), np.array([row["right"], row["bottom"]])
        photos.append((masks, points.astype(np.int64), low, high, masks[2].sum() / (high - low).prod()))
    return photos


def suppress_overlaps(corners, side):
    """Greedy suppression: accept the first patch, reject all that overlap it by half its area, and repeat."""
    x, y = corners.T.astype(np.int32)
    overlaps = np.maximum(side - np.abs(x[:, None] - x), 0) * (side - np.abs(y[:, None] - y))
    is_separate, is_candidate, accepted = overlaps < side * side / 2, np.ones(len(x), bool), []
    for i in range(len(x)):
        if is_candidate[i]:
            accepted.append(i)
            is_candidate &= is_separate[i]
    return corners[accepted].tolist()


def draw_reference_index(photos, seed):
    """Lists of vascular and of non-vascular (photograph, left, top, side, subset)."""
    rng, vascular, non_vascular = np.random.PCG64(seed), [], []
    for photo, (masks, points, low, high, density) in enumerate(photos):
        for side, words in zip(SIDES, rng.random_raw((len(SIDES), 300, 1)), strict=True):
            if (high - low < side).any():
                continue
            point_draws, offset_draws = words.view(np.uint32)[:, 1] / 2**32, words.view(np.uint16)[:, :2] / 2**16
            centers = points[(point_draws * len(points)).astype(int)]
            first, last = np.maximum(centers - side, low), np.minimum(centers + side, high) - side
            min_pixels = 150 if side < 256 else density * 256**2
            for left, top in suppress_overlaps((first + offset_draws * (last - first + 1)).astype(int), side):
                counts = [np.count_nonzero(mask[top : top + side, left : left + side]) for mask in masks]
                vascular += [(photo, left, top, side, s) for s in (1, 2, 3, 5, 6, 7) if counts[s % 4 - 1] >= min_pixels]
                non_vascular += [(photo, left, top, side, s) for s in ((4,) if counts[2] else (4, 7))]
    return vascular, non_vascular
