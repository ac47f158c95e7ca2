"""Locating the fundus: an axis-aligned ellipse, which straight edges may clip on any side.

A thumbnail gives the outline of whatever differs from the surround (the background outside the fundus), and `rim`
refines it. The shape is an ellipse because data sets are often resized to a square.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from hrvrl_fast.data.kernels import LoadingKernels
from hrvrl_fast.data.resampling import Raster
from hrvrl_fast.data.rim import CONTRAST_WEIGHTS, Box, Color, Rim
from hrvrl_fast.errors import UngradableError

THUMBNAIL_SIZE = 160  # of the longer side
THRESHOLDS = (0.15, 0.45, 0.04)  # tried in order; fractions of the fundus's contrast with the surround
MIN_VISIBILITY, SUFFICIENT_VISIBILITY = 0.3, 0.7  # `Rim.visibility` to accept a rim, and to end the search
SECOND_RIM_VISIBILITY = 0.5  # higher than MIN_VISIBILITY, because a second rim refuses the photograph
MIN_SECOND_FUNDUS_RATIO = 0.4  # of the first fundus's width; anything smaller may be a logo or an inset

_CONTRAST_MATRIX = np.array([CONTRAST_WEIGHTS], np.float32)


@dataclass(frozen=True)
class Fundus:
    """The intersection of an ellipse and a box, in pixels of the full-size photograph."""

    center: tuple[float, float]  # x, y
    radii: tuple[float, float] | None  # None if no rim is visible; the fundus then fills the box
    box: Box

    @property
    def width(self) -> float:
        """The side of the smallest square around `center` that contains the fundus."""
        (x, y), (left, top, right, bottom) = self.center, self.box
        return 2 * max(x - left, right - x, y - top, bottom - y)


def find_fundus(raster: Raster, shape: tuple[int, int], kernels: LoadingKernels) -> Fundus:
    """Locate the fundus on `raster`, a photograph of full-size `shape`. Without a rim, trim only uniform margins.

    Raise `UngradableError` if it shows more than one fundus: framing either would silently ignore the other eye.
    """
    rim = _find_rim(raster.pixels, kernels)
    box = rim.box if rim else _trim_margins(raster.pixels)
    if _has_second_fundus(raster.pixels, rim, box, kernels):
        raise UngradableError("two or more eyes in one image; save each photograph as its own file")
    (left, top, right, bottom), scale, x0, y0 = map(float, box), float(raster.factor), raster.left, raster.top
    box = _clip_box((left * scale + x0, top * scale + y0, right * scale + x0, bottom * scale + y0), *shape)
    if not rim:
        return Fundus(((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), None, box)
    x, y, radius_x, radius_y = map(float, rim.ellipse)
    return Fundus((x * scale + x0, y * scale + y0), (radius_x * scale, radius_y * scale), box)


def _clip_box(box: Box, height: int, width: int) -> Box:
    (left, top, right, bottom), x, y = box, float(width), float(height)
    return min(max(left, 0.0), x), min(max(top, 0.0), y), min(max(right, 0.0), x), min(max(bottom, 0.0), y)


def _find_rim(pixels: np.ndarray, kernels: LoadingKernels, min_visibility: float = MIN_VISIBILITY) -> Rim | None:
    pixels, (height, width, _) = np.ascontiguousarray(pixels), pixels.shape
    side = max(height, width)
    columns, rows = max(round(width * THUMBNAIL_SIZE / side), 1), max(round(height * THUMBNAIL_SIZE / side), 1)
    thumbnail, best = cv2.medianBlur(cv2.resize(pixels, (columns, rows)), 3), None
    for surround, outline in _generate_outlines(thumbnail, kernels):
        rim = kernels.trace_rim(pixels, surround, outline, width / columns, height / rows)
        if rim.visibility > (best.visibility if best else min_visibility):
            best = rim
        if rim.visibility >= SUFFICIENT_VISIBILITY:
            break
    return best


def _has_second_fundus(pixels: np.ndarray, rim: Rim | None, box: Box, kernels: LoadingKernels) -> bool:
    """Return whether `pixels` show two separate rims, given the first `rim` and its `box`, or else the content's box.

    Most photographs leave no room for a second fundus beside the first, so nothing is searched.
    """
    left, top, right, bottom = map(int, _clip_box(box, *pixels.shape[:2]))
    width, height = right - left, bottom - top
    if rim:
        min_width = MIN_SECOND_FUNDUS_RATIO * min(width, height)
        has_room = max(left, top, pixels.shape[1] - right, len(pixels) - bottom) > min_width
        for margin in (pixels[:, :left], pixels[:, right:], pixels[:top], pixels[bottom:]) if has_room else ():
            other = min(margin.shape[:2]) > min_width and _find_rim(margin, kernels, SECOND_RIM_VISIBILITY)
            if other and min(other.box[2] - other.box[0], other.box[3] - other.box[1]) > min_width:
                return True
    if rim and rim.visibility >= SUFFICIENT_VISIBILITY:
        return False
    # Two fundi that touch form one outline, which no ellipse fits well. Splitting the image separates them.
    content = pixels if rim else pixels[top:bottom, left:right]
    content = content if content.shape[1] >= content.shape[0] else content.swapaxes(0, 1)
    fractions = (0.5, 0.625, 0.375) if content.shape[1] > 1.5 * content.shape[0] else (0.5,)
    return any(_has_rim_on_each_side(content, int(fraction * content.shape[1]), kernels) for fraction in fractions)


def _has_rim_on_each_side(pixels: np.ndarray, column: int, kernels: LoadingKernels) -> bool:
    """Return whether `pixels` show a rim on each side of `column`, other than the two parts of a single rim."""
    first = _find_rim(pixels[:, :column], kernels, SECOND_RIM_VISIBILITY) if column else None
    second = first and _find_rim(pixels[:, column:], kernels, SECOND_RIM_VISIBILITY)
    if not (first and second):
        return False
    (first_x, _, first_radius, _), (second_x, _, second_radius, _) = first.ellipse, second.ellipse
    return column + second_x - first_x > (first_radius + second_radius) / 2


def _generate_surrounds(thumbnail: np.ndarray) -> Iterator[Color]:
    """Yield candidate surround colours: those of the corners that are not retina, darkest first, then black."""
    max_inset, previous_sums = min(thumbnail.shape[:2]) - 1, list[int]()
    for inset in (min(6, max_inset), min(2, max_inset), None):  # the larger inset skips a thin border
        indices = () if inset is None else (inset, -1 - inset)
        corners = sorted([thumbnail[y, x].tolist() for y in indices for x in indices], key=sum)
        for red, green, blue in corners or [(0, 0, 0)]:
            is_retina = red > blue + 12 and red > 1.15 * green
            if not is_retina and all(abs(red + green + blue - other) > 24 for other in previous_sums):
                previous_sums.append(red + green + blue)
                yield red, green, blue


def _generate_outlines(thumbnail: np.ndarray, kernels: LoadingKernels) -> Iterator[tuple[Color, np.ndarray]]:
    """Yield candidate surrounds, each with the outline [n, 2] of one of the two largest regions that differ from it."""
    for threshold in THRESHOLDS:
        for surround in _generate_surrounds(thumbnail):
            difference = cv2.absdiff(thumbnail, (*surround, 0)) if any(surround) else thumbnail  # type: ignore[call-overload]
            kernels.mark_foreground(thumbnail, mask := cv2.transform(difference, _CONTRAST_MATRIX), threshold)
            outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
            for outline in sorted(outlines, key=cv2.contourArea, reverse=True)[:2] if len(outlines) > 1 else outlines:
                if len(outline) >= THUMBNAIL_SIZE // 3:
                    yield surround, outline[:, 0]


def _trim_margins(pixels: np.ndarray) -> Box:
    """Return the box that remains without the outer uniform columns and rows."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    box = np.array([[0, 0], gray.shape[::-1]])
    for axis in (0, 1, 0):  # the side margins become uniform only after a bar along the top is trimmed
        nonuniform = np.flatnonzero(np.ptp(gray[box[0, 1] : box[1, 1], box[0, 0] : box[1, 0]], axis=axis) > 8)
        if len(nonuniform):
            box[:, axis] = box[0, axis] + nonuniform[0], box[0, axis] + nonuniform[-1] + 1
    return tuple(box.ravel().tolist())
