"""The augmentation of the segmenter's training patches: scale, subset, colour, blur, noise and synthetic lesions."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numba
import numpy as np
from numba.extending import register_jitable

from hrvrl_fast.runtime.jit import jit_parallel_kernel
from hrvrl_fast.runtime.ranges import Probability, Range

Factor = Annotated[float, Range(1, 4)]


@dataclass(frozen=True)
class Augmentation:
    """Augmentation settings. The defaults make a segmenter generalise to other cameras and to diseased eyes.

    A factor f is a log-uniform multiplier from 1 / f to f, so 1 disables it. A probability applies to each patch.

    Attributes:
        sides: Patch sides, as multiples of the view size. Inference segments at 1.
        subsets: Region subsets, from 1 to 7. Both tuples are sampled uniformly; repeat an entry to raise its weight.
        scale: Factor on the side.
        stretch: Factor on the aspect ratio.
        anywhere: Probability of a position that ignores the vessels, which shows the rim and the surround.
        transpose: Whether half the patches are transposed. With both flips, this gives all eight symmetries.
        recolour: Probability that the next five factors apply.
        exposure: Factor on the gain of all channels.
        tint: Factor on each channel's gain.
        contrast: Factor on a gamma whose fixed point is the photograph's mean vessel colour.
        channel_contrast: Factor on each channel's gamma.
        saturation: Factor on the saturation.
        blurred: Probability of blur.
        noisy: Probability of multiplicative noise.
        spotted: Probability of synthetic haemorrhages and exudates, which are labelled as background.

    Raises:
        ValueError: `sides` or `subsets` is empty or has a value out of range.
    """

    sides: tuple[Annotated[float, Range(0, 4, min_open=True)], ...] = (1.0,)
    subsets: tuple[int, ...] = (7,)
    scale: Factor = 1.25
    stretch: Factor = 1.1
    anywhere: Probability = 0.1
    transpose: bool = True
    recolour: Probability = 0.85
    exposure: Factor = 1.5
    tint: Factor = 1.25
    contrast: Factor = 1.5
    channel_contrast: Factor = 1.15
    saturation: Factor = 1.4
    blurred: Probability = 0.2
    noisy: Probability = 0.25
    spotted: Probability = 0.3

    def __post_init__(self) -> None:
        if not self.sides or min(self.sides) <= 0 or not self.subsets or not set(self.subsets) <= set(range(1, 8)):
            raise ValueError("an augmentation needs positive sides, and subsets from 1 to 7")


PAPER = Augmentation(
    sides=(0.5, 1.0, 1.5),
    subsets=(7, 5, 6),
    scale=1,
    stretch=1,
    anywhere=0,
    transpose=False,
    recolour=0,
    blurred=0,
    noisy=0,
    spotted=0,
)
RECIPES = {"default": Augmentation(), "paper": PAPER}

MAX_BLUR = 3.0  # the largest radius of the resize filter, in pixels
MAX_NOISE = 0.04  # standard deviation, as a fraction of a pixel's value
MAX_SPOT_COUNT = 24  # on one patch
SPOT = np.dtype([("x", "f4"), ("y", "f4"), ("radius", "f4"), ("shape", "f4", 3), ("edge", "f4"), ("gain", "f4", 3)])
_HEMORRHAGE_LOG_GAIN, _EXUDATE_LOG_GAIN = np.log([0.78, 0.5, 0.65]), np.log([1.2, 1.75, 1.4])  # RGB
_NORMALS = np.random.default_rng(0).standard_normal(2**16, np.float32)


def draw_factor(rng: np.random.Generator, max_factor: float, *shape: int) -> np.ndarray:
    """Draw an array of `shape`, log-uniform from 1 / `max_factor` to `max_factor`."""
    return max_factor ** rng.uniform(-1, 1, shape)


def draw_color_transforms(
    rng: np.random.Generator, settings: Augmentation, colors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw tone curves, uint8 [b, 3, 256], and saturations [b], for photographs with mean vessel `colors` [b, 3].

    v -> gain * color * (v / color) ** gamma scales the contrast near that colour by gamma, and maps 0 to 0.
    """
    count = len(colors)
    enabled = rng.random(count) < settings.recolour
    gain = draw_factor(rng, settings.exposure, count, 1, 1) * draw_factor(rng, settings.tint, count, 3, 1)
    gamma = draw_factor(rng, settings.contrast, count, 1, 1) * draw_factor(rng, settings.channel_contrast, count, 3, 1)
    pivot, levels = colors.clip(1)[..., None], np.arange(256)
    gain /= (gain * pivot / 225).max(1, keepdims=True).clip(1)  # keeps the vessels from saturating
    curves = np.where(enabled[:, None, None], gain * pivot * (levels / pivot) ** gamma, levels)
    return curves.round().clip(0, 255).astype(np.uint8), draw_factor(rng, settings.saturation, count) ** enabled


def draw_spots(rng: np.random.Generator, probability: float, count: int, size: int) -> np.ndarray:
    """Draw `SPOT` [count, MAX_SPOT_COUNT]: soft ellipses that overlap in three clusters. Radius 0 disables a spot."""
    shape = (count, MAX_SPOT_COUNT)
    spots = np.zeros(shape, SPOT)
    cluster = np.arange(MAX_SPOT_COUNT) % 3
    radius = (4.5 * draw_factor(rng, 3, count, 3))[:, cluster] * draw_factor(rng, 1.8, *shape)
    spread = (8 * draw_factor(rng, 4, count, 3))[:, cluster] + radius
    for axis in "xy":
        spots[axis] = rng.uniform(0, size, (count, 3))[:, cluster] + spread * rng.standard_normal(shape)
    spots["radius"] = radius * (rng.random((count, 1)) < probability) * (rng.random(shape) < rng.random((count, 1)))
    # The ellipse is a dx^2 + b dx dy + c dy^2 < radius^2, and `radius` is its semi-major axis.
    angle, elongation = rng.uniform(0, np.pi, shape), rng.uniform(1, 2, shape) ** 2 - 1
    cos, sin = np.cos(angle), np.sin(angle)
    spots["shape"] = np.stack([1 + elongation * cos**2, 2 * elongation * cos * sin, 1 + elongation * sin**2], -1)
    spots["edge"] = rng.uniform(1, 3, shape)
    color = np.where(rng.random((count, 3, 1)) < 0.6, _HEMORRHAGE_LOG_GAIN, _EXUDATE_LOG_GAIN)[:, cluster]
    spots["gain"] = np.exp(color * rng.uniform(0.25, 0.9, (*shape, 1))) - 1
    return spots


def add_spots_and_noise(patches: np.ndarray, spots: np.ndarray, noise: np.ndarray, seeds: np.ndarray) -> None:
    """Apply `spots`, and noise of standard deviation `noise` [b], to `patches` in place. Both leave 0 unchanged."""
    if noise.any() or spots["radius"].any():
        _spots_and_noise_kernel(patches.reshape(*patches.shape[:2], -1), spots, noise, seeds, _NORMALS)


@register_jitable
def _scale_value(value: int, change: float) -> Any:
    return min(np.float32(value) * (np.float32(1) + change) + np.float32(0.5), np.float32(255))


@register_jitable
def _paint_spot(patch: np.ndarray, spot: Any) -> None:
    size, radius = len(patch), spot.radius
    for y in range(max(math.ceil(spot.y - radius), 0), min(math.ceil(spot.y + radius), size)):
        for x in range(max(math.ceil(spot.x - radius), 0), min(math.ceil(spot.x + radius), size)):
            dx, dy = (x - spot.x) / radius, (y - spot.y) / radius
            depth = 1 - spot["shape"][0] * dx * dx - spot["shape"][1] * dx * dy - spot["shape"][2] * dy * dy
            if depth > 0:
                opacity = np.float32(min(spot.edge * depth, 1.0))
                for channel in range(3):
                    patch[y, 3 * x + channel] = _scale_value(patch[y, 3 * x + channel], opacity * spot.gain[channel])


@register_jitable
def _add_noise(patch: np.ndarray, deviation: float, seed: int, normals: np.ndarray) -> None:
    """Each row uses a slice of the precomputed `normals`, at an offset from a linear congruential generator."""
    for y in range(len(patch)):
        seed = (seed * 1664525 + 1013904223) & 0xFFFFFFFF
        row_noise = normals[(seed >> 8) % (len(normals) - patch.shape[1]) :]
        for x in range(patch.shape[1]):
            patch[y, x] = _scale_value(patch[y, x], np.float32(deviation) * row_noise[x])


@jit_parallel_kernel
def _spots_and_noise_kernel(
    patches: np.ndarray, spots: np.ndarray, noise: np.ndarray, seeds: np.ndarray, normals: np.ndarray
) -> None:
    for i in numba.prange(len(patches)):
        for spot in range(MAX_SPOT_COUNT):
            _paint_spot(patches[i], spots[i, spot])
        if noise[i]:
            _add_noise(patches[i], noise[i], seeds[i], normals)
