"""Artery/vein masks: reading them as labels (see `regions`), resampling them, and painting them."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from hrvrl_fast.data.decoding import Source, open_image
from hrvrl_fast.data.file_types import EXTENSIONS
from hrvrl_fast.data.framing import Frame
from hrvrl_fast.data.images import OpenImage
from hrvrl_fast.data.pairing import align_mask, find_files_by_photo, select_unique_file
from hrvrl_fast.data.photos import PhotoFile, find_photos
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN

CROSSING = ARTERY | VEIN
STRIP_PIXEL_COUNT = 2**18  # a large mask is restored and encoded in strips that fit the CPU cache
MAX_VESSEL_FRACTION = 0.5  # of a mask's area; real masks mark about 0.1

# The label of each corner of the RGB cube: black, red, green, yellow, blue, magenta, cyan, white.
# A colour that a convention lacks arises where two of its colours blend, and takes the more likely label.
_RITE_LABELS = (0, ARTERY, CROSSING, ARTERY, VEIN, CROSSING, VEIN, UNKNOWN)
_RRWNET_LABELS = (0, ARTERY, VEIN, CROSSING, UNKNOWN, ARTERY, VEIN, CROSSING)


def _compute_histogram(plane: np.ndarray) -> np.ndarray:
    """Count each uint8 value. Zeros are counted separately: masks are mostly zero, and equal values slow `bincount`."""
    counts = np.bincount(plane[plane > 0], minlength=256)
    counts[0] = plane.size - counts.sum()
    return counts


def _decode_colors(pixels: np.ndarray, labels: Sequence[int], artery: int, vein: int) -> np.ndarray | None:
    """`artery` and `vein` are the corners of the RGB cube that over 40% of the vessel pixels must have."""
    corners = cv2.transform(cv2.threshold(pixels, 127, 1, cv2.THRESH_BINARY)[1], np.array([[1.0, 2, 4]]))
    counts = _compute_histogram(corners)
    vessel_count = counts[1:].sum()
    matches = counts[artery] + counts[vein] > 0.4 * vessel_count if vessel_count else not pixels.any()
    return cv2.LUT(corners, np.resize(labels, 256).astype(np.uint8)) if matches else None


def _decode_gray_levels(pixels: np.ndarray, artery: int, vein: int, crossing: int) -> np.ndarray | None:
    (red, green, blue), levels = cv2.split(pixels), np.array([0, artery, vein, crossing])
    distances, counts = np.abs(np.arange(256)[:, None] - levels), _compute_histogram(red)
    exact, vessel_count = (counts @ (distances <= levels.max() // 32))[1:3], counts[distances.argmin(1) > 0].sum()
    # Both levels must occur, because a mask with one level is indistinguishable from a vessels-only mask.
    matches = min(exact) > 0.02 * vessel_count and exact.sum() > 0.4 * vessel_count if vessel_count else not red.any()
    is_gray = all(cv2.norm(red, other, cv2.NORM_INF) <= 32 for other in (green, blue))
    if not (matches and is_gray) or counts[levels.max() + 1 :].any():
        return None
    return cv2.LUT(red, np.array([0, ARTERY, VEIN, CROSSING], np.uint8)[distances.argmin(1)])


# Each decoder converts RGB pixels to labels, or returns None if they clearly do not follow its convention.
CONVENTIONS: dict[str, Callable[[np.ndarray], np.ndarray | None]] = {
    "rite": lambda pixels: _decode_colors(pixels, _RITE_LABELS, artery=1, vein=4),
    "rrwnet": lambda pixels: _decode_colors(pixels, _RRWNET_LABELS, artery=5, vein=6),
    "index": lambda pixels: _decode_gray_levels(pixels, 1, 2, 3),
    "lwnet": lambda pixels: _decode_gray_levels(pixels, 170, 255, 85),
}


def open_mask(source: Source, name: str, indices: bool = False) -> tuple[np.ndarray, OpenImage]:
    """Return a mask's upright RGB pixels and its `open_image`. Raise `HrvrlError`, with `name`, if it is unreadable."""
    try:
        image = open_image(source, indices)
        return image.reduce_by().pixels, image
    except HrvrlError as error:
        raise HrvrlError(f"{name}: {error}") from error


def read_av(
    source: Source, convention: str = "rite", shape: tuple[int, int] | None = None, photo: Source | None = None
) -> np.ndarray:
    """Read the artery/vein mask `source`, drawn in one of the `CONVENTIONS`, as labels uint8 [H, W].

    Pass the photograph's `shape` to check the size, and `photo` to follow its EXIF orientation. Raise `HrvrlError` if
    the mask is unreadable, has another size or does not follow `convention`.
    """
    if convention not in CONVENTIONS:
        raise HrvrlError(f"unknown artery/vein convention {convention!r}; choose from {', '.join(CONVENTIONS)}")
    name = str(source) if isinstance(source, str | Path) else "the mask"
    pixels, image = open_mask(source, name, indices=convention == "index")
    if (labels := CONVENTIONS[convention](pixels)) is None:
        raise HrvrlError(f"{name}: {_describe_mismatch(pixels, convention)}")
    if cv2.countNonZero(labels) > MAX_VESSEL_FRACTION * labels.size or _is_photograph(pixels):
        raise HrvrlError(f"{name}: not an artery/vein mask, which has thin vessels on black")
    return align_mask(labels, name, shape, photo, has_orientation=image.orientation != 1)


def _is_photograph(pixels: np.ndarray) -> bool:
    """Return whether over 20% of `pixels` are neither near black, near a saturated colour nor an `lwnet` level."""
    brightness = pixels[::8, ::8].max(2)
    return np.mean((brightness > 24) & (brightness < 232) & (brightness != 85) & (brightness != 170)) > 0.2


def _describe_mismatch(pixels: np.ndarray, convention: str) -> str:
    for other, decode_labels in CONVENTIONS.items():
        if decode_labels(pixels) is not None and not _is_photograph(pixels):
            return f"does not fit the {convention} convention, but fits {other}; pass --av-convention {other}"
    foreground = pixels[pixels.max(2) > pixels.max() // 2]
    if 2 * foreground.size < pixels.size and np.mean((foreground > pixels.max() // 2).all(1)) > 0.9:
        return "a vessels-only mask, which does not distinguish arteries from veins"
    return f"not an artery/vein mask in any known convention ({', '.join(CONVENTIONS)})"


def paint_av(labels: np.ndarray) -> np.ndarray:
    """Convert `labels` [H, W] to RGB uint8 [H, W, 3]: red artery, blue vein, green crossing, white unknown."""
    colors = cv2.merge([np.negative((labels == label).view(np.uint8)) for label in (ARTERY, CROSSING, VEIN)])
    if labels.max() >= UNKNOWN:
        colors[labels == UNKNOWN] = 255
    return colors


def apply_frame_to_labels(labels: np.ndarray, frame: Frame) -> np.ndarray:
    """Resample `labels` from the photograph's size to the [size, size] of `frame`, preserving thin vessels."""
    return _resample_labels(labels, frame.apply, frame.size, frame.step)


def get_coverage_rule(step: float) -> tuple[int, np.ndarray]:
    """Return the width of a resampled pixel's neighbourhood, and the coverage [256] to exceed for each peak in it."""
    min_coverage = 0.25 * 255 / max(step, 1)  # half of the minimum coverage of a line one pixel wide
    thresholds = np.maximum(0.46 * np.arange(256), min_coverage).astype(np.uint8)  # a diagonal line's saddle is at 0.5
    return 2 * math.ceil(1 / step) + 1, thresholds


def _resample_labels(labels: np.ndarray, resample: Callable[..., np.ndarray], size: int, step: float) -> np.ndarray:
    """Resample each label's plane with `resample`, whose output pixels are `step` input pixels wide.

    A pixel takes a label if its coverage is about half of the maximum in its neighbourhood. That preserves the edge of
    a wide vessel, and keeps a vessel thinner than a pixel connected.
    """
    result = np.zeros((size, size), np.uint8)
    window_size, thresholds = get_coverage_rule(step)
    for bit in (ARTERY, VEIN, UNKNOWN):
        if cv2.hasNonZero(plane := labels & np.uint8(bit)):
            coverage = resample(cv2.threshold(plane, 0, 255, cv2.THRESH_BINARY, plane)[1])
            peak = cv2.dilate(coverage, np.ones((window_size, window_size), np.uint8))
            is_covered = coverage > cv2.LUT(peak, thresholds)
            result |= (is_covered & (result == 0) if bit == UNKNOWN else is_covered) * np.uint8(bit)
    return result


def _threshold_planes(artery: np.ndarray, vein: np.ndarray) -> np.ndarray:
    """Convert two uint8 planes of probabilities to labels, overwriting both."""
    for plane, label in ((artery, ARTERY), (vein, VEIN)):
        cv2.threshold(plane, 127, label, cv2.THRESH_BINARY, plane)
    return np.bitwise_or(artery, vein, out=artery)


def _quantize_probabilities(probabilities: np.ndarray, frame: Frame, compiled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of artery and of vein as uint8, which takes a quarter of the memory of float32.

    Both are zero outside the fundus. A vessel of uncertain type is assigned to the more probable type.
    """
    inside = frame.compute_fundus_mask(compiled).view(np.uint8)
    artery, vein, vessel = (cv2.convertScaleAbs(plane, alpha=255) * inside for plane in probabilities)
    is_artery = artery >= vein
    return np.maximum(artery, vessel * is_artery), np.maximum(vein, vessel * ~is_artery)


def restore_labels(
    probabilities: np.ndarray, frame: Frame, other: Frame | None = None, compiled: bool = False
) -> np.ndarray:
    """Convert a segmenter's `probabilities` [3, size, size] on `frame` to uint8 labels.

    The labels have the photograph's size, or lie on the `other` frame if given. `compiled` selects the Numba kernels.
    """
    if other is None:
        return np.concatenate(list(restore_strips(probabilities, frame, compiled)))
    labels = _threshold_planes(*_quantize_probabilities(probabilities, frame, compiled))
    return _resample_labels(labels, lambda plane: frame.transfer_to(plane, other), other.size, other.step / frame.step)


def restore_strips(probabilities: np.ndarray, frame: Frame, compiled: bool = False) -> Iterator[np.ndarray]:
    """Yield the full-size result of `restore_labels` in strips of consecutive rows."""
    artery, vein = _quantize_probabilities(probabilities, frame, compiled)
    (height, width), strip_height = frame.shape, max(STRIP_PIXEL_COUNT // frame.shape[1], 1)
    for top in range(0, height, strip_height):
        rows = range(top, min(top + strip_height, height))
        if compiled and frame.step >= 1:
            from hrvrl_fast.data.compiled.masks import upsample_labels

            labels = np.zeros((len(rows), width), np.uint8)
            upsample_labels(artery, vein, frame.left, frame.top - top, frame.step, labels)
            yield labels
        else:
            yield _threshold_planes(frame.restore(artery, rows), frame.restore(vein, rows))


def pair_masks(photos: Sequence[PhotoFile], directory: str | Path) -> list[Path | None]:
    """Return each photograph's mask in `directory`: the image of the same name, else the one with a suffix, or None."""
    candidates = find_files_by_photo(photos, Path(directory), EXTENSIONS)
    return [
        select_unique_file(photo, [path for path, suffix in suffixes.items() if not suffix] or list(suffixes))
        for photo, suffixes in zip(photos, candidates, strict=True)
    ]


def find_av_pairs(directories: Sequence[str | Path]) -> list[tuple[Path, Path]]:
    """Pair photographs with their artery/vein masks.

    Args:
        directories: Each contains an `images` directory of photographs and an `av` directory of masks.

    Returns:
        The paths (photograph, mask), once for each photograph.

    Raises:
        HrvrlError: A directory lacks `images` or `av`, or a photograph has no mask or more than one.
    """
    pairs = {}
    for directory in map(Path, directories):
        if not ((directory / "images").is_dir() and (directory / "av").is_dir()):
            candidates = sorted(path.parent for path in directory.glob("*/av") if (path.parent / "images").is_dir())
            hint = f"; did you mean {' or '.join(map(str, candidates[:3]))}?" if candidates else ""
            raise HrvrlError(f"{directory}: expected a directory that contains `images` and `av` directories{hint}")
        photos = find_photos([directory / "images"])
        for photo, mask in zip(photos, pair_masks(photos, directory / "av"), strict=True):
            if mask is None:
                raise HrvrlError(f"{photo.path}: has no mask of its name in {directory / 'av'}")
            pairs[photo.path.resolve()] = (photo.path, mask)
    return list(pairs.values())
