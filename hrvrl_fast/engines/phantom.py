"""Synthetic fundus drawings, for warm-up and for the self-check of an engine."""

import cv2
import numpy as np

from hrvrl_fast.regions import ARTERY, VEIN


def draw_phantom(seed: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB uint8 drawing [side, side, 3] with an optic disc and vessels, and its labels [side, side]."""
    random = np.random.default_rng(seed)
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]  # type: ignore[misc]
    disc = np.array([random.uniform(-0.5, 0.5), 0])
    labels = np.zeros((side, side), np.uint8)
    for index, angle in enumerate(np.linspace(0, 2 * np.pi, 20, endpoint=False)):
        heading = angle + random.normal(0, 0.15, 30).cumsum()
        path = disc + 0.04 * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
        thickness = max(round(side * random.uniform(0.002, 0.008)), 1)
        cv2.polylines(labels, [((path + 1) * side / 2).astype(np.int32)], False, (ARTERY, VEIN)[index % 2], thickness)
    inside = x**2 + y**2 < 1
    light = (1 - 0.45 * (x**2 + y**2))[..., None] * random.uniform(0.85, 1.1, 3)
    glow = np.exp(-((x - disc[0]) ** 2 + y**2) / 0.015)[..., None]
    tints = np.array([(1, 1, 1), (0.92, 0.75, 0.8), (0.78, 0.58, 0.7)])
    colours = cv2.blur((light * (190, 95, 40) + glow * (60, 100, 70)) * tints[labels], (2, 2))
    photo = (colours + random.normal(0, 1.5, colours.shape)).clip(0, 255).astype(np.uint8)
    return photo * inside[..., None], labels * inside
