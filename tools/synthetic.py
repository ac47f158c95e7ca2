"""Synthetic fundus photographs with artery/vein masks and grades, so that tests and benchmarks need no real data.

Run `python -m tools.synthetic DIRECTORY` to write a sample of each layout.
"""

from pathlib import Path

import click
import cv2
import numpy as np

SUBPIXEL_BITS = 4
# The factors by which a vessel or lesion multiplies the retina's red, green and blue.
ARTERY_TINT, VEIN_TINT = (0.95, 0.68, 0.72), (0.72, 0.45, 0.60)
HEMORRHAGE_TINT, EXUDATE_TINT = (0.55, 0.28, 0.40), (1.25, 2.0, 1.7)


def draw_fundus(seed: int, width: int = 640, height: int = 560, grade: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return a photograph and its mask (red artery, blue vein, green crossing), as RGB uint8 [height, width, 3].

    The fundus is centred, with a diameter of 0.96 of the shorter side. A `grade` above 0 adds lesions to the same eye.
    """
    random = np.random.default_rng(seed)
    shape, center, radius = (height, width), np.array([width - 1, height - 1]) / 2, 0.48 * min(width, height)
    side = random.choice([-1, 1])
    disc = center + radius * np.array([0.45 * side, random.uniform(-0.1, 0.1)])
    inside = _draw_circles(shape, [(center, radius)]) > 127

    photo = _draw_retina(random, shape, center, radius, disc)
    artery = _draw_vessel_tree(random, shape, disc, radius, 0.016) * inside
    vein = _draw_vessel_tree(random, shape, disc, radius, 0.022) * inside
    _apply_tint(photo, artery, ARTERY_TINT)
    _apply_tint(photo, vein, VEIN_TINT)
    for tint in (HEMORRHAGE_TINT, EXUDATE_TINT):
        positions = center + radius * random.uniform(-0.62, 0.62, (10 * grade, 2))
        _apply_tint(
            photo,
            _draw_circles(shape, [(position, radius * random.uniform(0.02, 0.045)) for position in positions]),
            tint,
        )
    photo *= inside[..., None]

    artery, vein = artery > 127, vein > 127
    return photo, np.dstack([artery & ~vein, artery & vein, vein & ~artery]) * np.uint8(255)


def _draw_retina(random, shape, center, radius, disc) -> np.ndarray:
    """Draw an orange background with vignetting, a bright optic disc, a dark macula and pixel noise."""
    y, x = np.meshgrid(np.linspace(0, shape[0], 96), np.linspace(0, shape[1], 96), indexing="ij", sparse=True)

    def compute_gaussian(position, spread):
        return np.exp(-((x - position[0]) ** 2 + (y - position[1]) ** 2) / (spread * radius) ** 2)[..., None]

    texture = cv2.resize(random.normal(1, 0.04, (12, 12)), (96, 96), interpolation=cv2.INTER_CUBIC)[..., None]
    illumination = (
        0.65 + 0.35 * compute_gaussian(center, 0.9) - 0.25 * compute_gaussian(1.3 * center - 0.3 * disc, 0.15)
    ) * texture
    color = np.array([205, 105, 50]) * random.uniform(0.88, 1.12, 3)
    coarse = (illumination * color + compute_gaussian(disc, 0.13) * [60, 110, 90]).clip(0, 245).astype(np.uint8)
    noise = np.tile(random.integers(0, 5, (128, 128, 3), np.uint8), (shape[0] // 128 + 1, shape[1] // 128 + 1, 1))
    return cv2.resize(coarse, shape[::-1]) + noise[: shape[0], : shape[1]]


def _draw_vessel_tree(random, shape, root, radius, caliber) -> np.ndarray:
    """Return the coverage, 0 to 255, of branching vessels that start at `root`."""
    plane = np.zeros(shape, np.uint8)
    angles = random.uniform(0, np.pi) + np.arange(5) * 2 * np.pi / 5
    branches = [(root, angle, caliber * radius, 0) for angle in angles]
    while branches:
        start, angle, thickness, depth = branches.pop()
        headings = angle + random.normal(0, 0.13, 10).cumsum()
        steps = 0.042 * radius * np.stack([np.cos(headings), np.sin(headings)], 1)
        path = np.vstack([start, start + steps.cumsum(0)])
        points = (path * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(plane, [points], False, 255, max(round(thickness), 1), cv2.LINE_AA, SUBPIXEL_BITS)
        if depth < 2:
            branches += [(path[-1], headings[-1] + turn, 0.7 * thickness, depth + 1) for turn in (-0.45, 0.45)]
    return plane


def _draw_circles(shape, circles) -> np.ndarray:
    plane = np.zeros(shape, np.uint8)
    for position, radius in circles:
        x, y, r = (round(value * 2**SUBPIXEL_BITS) for value in (*position, radius))
        cv2.circle(plane, (x, y), r, 255, -1, cv2.LINE_AA, SUBPIXEL_BITS)
    return plane


def _apply_tint(photo, coverage, tint) -> None:
    indices = np.flatnonzero(coverage > 0)
    pixels = photo.reshape(-1, 3)
    factor = 1 + coverage.ravel()[indices, None] / 255 * (np.array(tint) - 1)
    pixels[indices] = (pixels[indices] * factor).clip(0, 255)


def save_image(path: Path, pixels: np.ndarray) -> Path:
    """Write RGB pixels in the format that the extension names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes())
    return path


def write_av_data(directory: Path, count: int, seed: int = 0, **fundus_args) -> Path:
    """Write `images/eye_000.png`, ... and their masks of the same names in `av/`."""
    for index in range(count):
        photo, mask = draw_fundus(seed * 1_000_000 + index, **fundus_args)
        save_image(directory / "images" / f"eye_{index:03}.png", photo)
        save_image(directory / "av" / f"eye_{index:03}.png", mask)
    return directory


def write_graded_data(directory: Path, count: int, classes: int = 3, seed: int = 0, **fundus_args) -> tuple[Path, Path]:
    """Write `photos/eye_000.jpg`, ... and `labels.csv`. Labels cycle through `classes` and span grades 0 to 4."""
    lines = ["image,label"]
    for index in range(count):
        label = index % classes
        photo, _ = draw_fundus(seed * 1_000_000 + index, grade=label * max(4 // max(classes - 1, 1), 1), **fundus_args)
        lines.append(f"{save_image(directory / 'photos' / f'eye_{index:03}.jpg', photo).name},{label}")
    (directory / "labels.csv").write_text("\n".join(lines) + "\n")
    return directory / "photos", directory / "labels.csv"


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--count", default=30, show_default=True, help="Photographs in each layout.")
@click.option("--seed", default=0, show_default=True)
def main(directory: Path, count: int, seed: int) -> None:
    """Write DIRECTORY/av for `pretrain`, and DIRECTORY/graded for `finetune`."""
    write_av_data(directory / "av", count, seed)
    write_graded_data(directory / "graded", count, seed=seed)


if __name__ == "__main__":
    main()
