"""The training samples of `quality-atto`: source photographs, and a seeded function from them to one labelled view."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy.special import expit
from skimage import data as skimage_data

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.inference.quality import CLASSES
from tools.quality import drawing
from tools.quality.drawing import RADIUS, SIZE, X, Y
from tools.synthetic import draw_fundus

DEFECTS = {"blur": drawing.add_blur, "shadow": drawing.add_shadow, "glare": drawing.add_glare}
SOURCE_SIZE = 2 * SIZE
# scikit-image's samples that are CC0 or in the public domain. Its others are left for tests.
PICTURE_NAMES = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "rocket", "text")
# How often each kind of sample is drawn. "rejected" oversamples DeepDRiD's worst photographs.
KINDS = {"graded": 0.35, "rejected": 0.11, "clear": 0.3, "defect": 0.09, "not-fundus": 0.07, "ultra-widefield": 0.08}


@dataclass(frozen=True)
class Source:
    pixels: np.ndarray  # uint8 [SOURCE_SIZE, SOURCE_SIZE, 4]: the fundus, extended over its surround, and its mask
    gradability: float = 1.0  # the target probability of "good"
    reasons: tuple[str, ...] = tuple(DEFECTS)  # the classes that share the remainder, in any proportion


def load_source_pixels(photo) -> np.ndarray:
    """Frame `photo`, and fill its surround from the fundus so that a blur does not darken the rim."""
    pixels, frame = load_framed(photo, "disc", SOURCE_SIZE, gate=False)
    mask = cv2.erode(frame.compute_fundus_mask().view(np.uint8), np.ones((5, 5), np.uint8), borderValue=0)
    small = cv2.resize(
        np.dstack([pixels * mask[..., None], mask]).astype(np.float32), (32, 32), None, 0, 0, cv2.INTER_AREA
    )
    small = drawing.blur_image(small, 1) + 1e-3 * drawing.blur_image(small, 6)
    fill = cv2.resize((small[..., :3] / small[..., 3:].clip(1e-9)).astype(np.uint8), pixels.shape[:2])
    return np.dstack([np.where(mask[..., None], pixels, fill), frame.compute_fundus_mask() * np.uint8(255)])


def compute_gradability(row) -> float:
    """Pool DeepDRiD's three noisy labels. Half of its photographs have a poor `quality`, many for the field alone."""
    return float(expit(row.clarity - 0.22 * row.artifact + 2.5 * row.quality - 5.5))


class SampleGenerator:
    """Draws views of the training splits under `data_directory`, which holds `deepdrid`, `idrid` and `av`."""

    def __init__(self, data_directory: Path) -> None:
        labels = pd.read_csv(data_directory / "deepdrid/labels.csv").query("split == 'train'")
        self.graded = [
            Source(
                load_source_pixels(data_directory / "deepdrid/images" / row.image),
                compute_gradability(row),
                tuple(DEFECTS) if row.artifact > 1 else ("blur", "shadow"),
            )
            for row in labels.itertuples()
        ]
        self.rejected = [source for source in self.graded if source.gradability < 0.2]
        idrid, av = (
            [Source(load_source_pixels(path)) for path in sorted(data_directory.glob(pattern))]
            for pattern in ("idrid/grading/train/*", "av/*/training/images/*")
        )
        drawn = [draw_fundus(seed, 160 + 4 * seed, 140 + 4 * seed, seed % 5)[0] for seed in range(80)]
        drawn += [draw_phantom(seed, 128 + 16 * seed)[0] for seed in range(40)]
        clearest = [source for source in self.graded if source.gradability > 0.99]
        self.clear_groups = idrid, av, clearest, [Source(load_source_pixels(photo)) for photo in drawn]
        self.pictures = [read_pixels(getattr(skimage_data, name)()) for name in PICTURE_NAMES]

    def draw_sample(self, rng: np.random.Generator) -> tuple[np.ndarray, float, np.ndarray]:
        """Return a view, uint8 [SIZE, SIZE, 3], its target probability of "good", and the mask of its reasons [K]."""
        kind = rng.choice(list(KINDS), p=list(KINDS.values()))
        sources = {"graded": self.graded, "rejected": self.rejected}.get(kind)
        is_graded = sources is not None
        sources = sources or self.clear_groups[rng.choice(4, p=[0.5, 0.15, 0.22, 0.13])]
        source, is_rimless = sources[rng.integers(len(sources))], rng.random() < (0.04 if is_graded else 0.12)
        image, mask = _warp_source(rng, source.pixels, is_rimless)
        gradability, reasons = source.gradability, source.reasons
        if kind in ("not-fundus", "ultra-widefield"):
            image = self._draw_non_fundus(rng) if kind == "not-fundus" else drawing.draw_widefield(rng, image)
            gradability, reasons = 0.0, (kind,)
            mask = (abs(Y) < rng.uniform(0.5, 1.1)).astype(np.float32) if rng.random() < 0.65 else mask
        elif rng.random() < (0.35 if kind == "clear" else 0.12) and gradability > 0.5:
            image = drawing.add_lesions(rng, image)
        defect = rng.choice(list(DEFECTS))
        if kind == "defect":
            image, gradability, reasons = DEFECTS[defect](rng, image, True), 0.0, (defect,)
        elif kind == "clear" and rng.random() < 0.35:
            image = DEFECTS[defect](rng, image, False)
        elif kind in ("clear", "graded") and gradability > 0.95 and rng.random() < 0.3:
            image = drawing.add_rim_veil(rng, image)
        view = _encode_view(rng, drawing.jitter_camera(rng, image.astype(np.float32)), mask * _draw_field(rng))
        return view, gradability, np.isin(CLASSES, reasons)

    def _draw_non_fundus(self, rng: np.random.Generator) -> np.ndarray:
        kind = rng.random()
        if kind < 0.15:
            return drawing.draw_external_eye(rng)
        if kind < 0.45:
            image = drawing.draw_texture(rng)
        else:
            picture = self.pictures[rng.integers(len(self.pictures))]
            side = int(min(picture.shape[:2]) * rng.uniform(0.25, 1))
            top, left = (rng.integers(length - side + 1) for length in picture.shape[:2])
            crop = cv2.resize(picture[top : top + side, left : left + side], (SIZE, SIZE), None, 0, 0, cv2.INTER_AREA)
            image = np.rot90(crop, rng.integers(4)).astype(np.float32)
        if rng.random() < 0.5:  # a retina's colour must not suffice
            return image.mean(2, keepdims=True) * np.float32([1.2, rng.uniform(0.45, 0.8), rng.uniform(0.1, 0.5)])
        return image[..., np.argsort(-image.mean((0, 1)) * rng.uniform(0.8, 1.2, 3))]


def _warp_source(rng: np.random.Generator, pixels: np.ndarray, is_rimless: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rotate, flip and magnify `pixels`. Return the image and its mask, which is round unless `is_rimless`."""
    zoom = (
        rng.uniform(1.4, 1.7)
        if is_rimless
        else rng.choice([1, rng.uniform(1, 1.12), rng.uniform(1, 1.5)], p=[0.5, 0.4, 0.1])
    )
    angle = rng.uniform(0, 360) if rng.random() < 0.5 else 180 * rng.integers(2)
    matrix = cv2.getRotationMatrix2D(((SOURCE_SIZE - 1) / 2,) * 2, float(angle), float(zoom))
    pixels = cv2.warpAffine(pixels, matrix, pixels.shape[:2], None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)
    if rng.random() < 0.25:  # a photograph of low resolution
        pixels = cv2.resize(pixels, (int(rng.integers(SIZE, SOURCE_SIZE)),) * 2, interpolation=cv2.INTER_AREA)
    pixels = cv2.resize(pixels, (SIZE, SIZE), interpolation=cv2.INTER_AREA)[:, :: rng.choice([-1, 1])].astype(
        np.float32
    )
    rim = 1 if is_rimless else ((rng.uniform(0.975, 1) - RADIUS) * SIZE / 2 + 0.5).clip(0, 1)
    return np.ascontiguousarray(pixels[..., :3]), pixels[..., 3] / 255 * rim


def _draw_field(rng: np.random.Generator) -> np.ndarray:
    """Return the mask of a sensor that may cut the fundus on two or four sides."""
    top, bottom = rng.uniform(0.62, 1) + rng.normal(0, 0.03, 2) if rng.random() < 0.35 else (1, 1)
    side = rng.uniform(0.75, 1) if rng.random() < 0.08 else 1
    return (-top < Y) & (bottom > Y) & (abs(X) < side)


def _encode_view(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Add noise and compression, make some views grey or red-free, and blacken the surround."""
    if rng.random() < 0.1:
        plane = image[..., 1] if rng.random() < 0.5 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        image = plane[..., None] * np.float32([(1, 1, 1), (0, 1, 0), (0, 1, 1)][rng.choice(3, p=[0.7, 0.2, 0.1])])
    if rng.random() < 0.3:
        image = image + rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 2.5)
    view = np.rint(image).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.25:  # at twice the size, as in a 256-pixel JPEG
        enlarged = cv2.resize(view, None, None, 2, 2, cv2.INTER_CUBIC)
        encoded = cv2.imencode(".jpg", enlarged[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 95))])[1]
        view = cv2.resize(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), (SIZE, SIZE), interpolation=cv2.INTER_AREA)
    return np.rint(view * mask[..., None]).astype(np.uint8)
