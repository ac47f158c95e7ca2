"""What every decoder shares: the opened image, the size limits, orientation, and conversion to RGB uint8.

A reduced pixel is the mean of a block of full-size ones, counted from the stored image's first corner. libjpeg gives
such means without decoding the full size, so a JPEG and its decoded array reduce alike.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import cv2
import numpy as np
from PIL import ExifTags, Image

from hrvrl_fast.data.resampling import BlockAverager, Raster, average_blocks
from hrvrl_fast.errors import HrvrlError, UnreadableError

MAX_PIXELS = 200_000_000
MAX_ASPECT_RATIO = 10  # framing pads an image to a square, so a thin one would evade MAX_PIXELS
# EXIF orientation -> whether to transpose, then whether to reverse the rows, and the columns.
ORIENTATIONS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}

_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
_TRUNCATED = re.compile("premature end|truncated", re.IGNORECASE)


@dataclass
class OpenImage:
    """An opened photograph or mask. `shape` is its height and width when upright, at full size."""

    shape: tuple[int, int]
    decode: Callable[[int], Raster]  # reduces by at most the given factor
    orientation: int = 1
    eye: Literal["left", "right"] | None = None  # if the file states it
    _rasters: dict[int, Raster] = field(default_factory=dict)

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, orientation: int = 1) -> "OpenImage":
        """Wrap upright RGB uint8 `pixels`, which were stored with the EXIF `orientation`."""
        return cls((pixels.shape[0], pixels.shape[1]), lambda factor: Raster(pixels), orientation)

    def reduce_by(self, factor: int = 1, average: BlockAverager = average_blocks) -> Raster:
        """Reduce by `factor`, a power of two, from the first decoded raster if its resolution suffices."""
        if factor not in self._rasters:
            first = next(iter(self._rasters.values()), None)
            if first is None or first.factor > factor:
                with translate_errors():
                    first = self.decode(factor)
                self._rasters[first.factor] = first
            self._rasters[factor] = first.reduce_by(factor, average)
        return self._rasters[factor]


class _ErrorTranslator:
    """A class, because a generator-based context manager takes several times as long under the GIL."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, HrvrlError) or not isinstance(error, Exception):
            return
        if isinstance(error, Image.DecompressionBombError):
            pillow_limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6  # process-wide, so it is not changed here
            raise UnreadableError(f"{_TOO_LARGE}, or Pillow's of {pillow_limit}") from error
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(error.strerror.lower()) from error
        cause = "truncated" if _TRUNCATED.search(str(error)) else "damaged"
        raise UnreadableError(f"the file is {cause} ({' '.join(str(error).split()) or repr(error)})") from error


def translate_errors() -> _ErrorTranslator:
    """Return a context that raises `UnreadableError` for any exception, since decoders raise nearly every type."""
    return _ErrorTranslator()


def check_size(height: int, width: int) -> None:
    """Raise `UnreadableError` if an image exceeds MAX_PIXELS or MAX_ASPECT_RATIO."""
    if height * width > MAX_PIXELS:
        raise UnreadableError(f"{width} x {height} pixels is {_TOO_LARGE}")
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise UnreadableError(f"{width} x {height} pixels is over the aspect ratio limit of {MAX_ASPECT_RATIO} to 1")


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Convert stored `pixels` to upright ones, by an EXIF `orientation` from 1 to 8."""
    transpose, flip_rows, flip_columns = ORIENTATIONS.get(orientation, (0, 0, 0))
    if transpose:
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, -1 if flip_rows and flip_columns else flip_columns) if flip_rows or flip_columns else pixels


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1 if it has no valid one."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in ORIENTATIONS else 1


def convert_to_rgb(pixels: np.ndarray, bit_depth: int | None = None, inverted: bool = False) -> np.ndarray:
    """Convert grey, RGB or RGBA integer `pixels` to RGB uint8 [H, W, 3], composited on black.

    `bit_depth` is the number of bits in use, if the file declares it; a declared 16 may still hold fewer.
    `inverted` means that zero is white.
    """
    planes = pixels.reshape(*pixels.shape[:2], -1)
    color, bit_depth = planes[..., :3], bit_depth if bit_depth and 8 <= bit_depth < 16 else None
    if inverted:
        white = (1 << (bit_depth or _round_bit_depth(color))) - 1
        color = ~color if color.dtype == np.uint8 else white - color.astype(np.int32)
    color = _convert_to_uint8(color, bit_depth)
    if color.shape[2] == 1:
        return cv2.cvtColor(color, cv2.COLOR_GRAY2RGB)
    if planes.shape[2] == 4 and (alpha := _convert_to_uint8(planes[..., 3])).min() < 255:
        return cv2.multiply(color, cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255)
    return color


def _convert_to_uint8(samples: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    if samples.dtype != np.uint8:
        samples = np.clip(samples >> ((bit_depth or _infer_bit_depth(samples)) - 8), 0, 255)
    return np.ascontiguousarray(samples, np.uint8)


def _round_bit_depth(samples: np.ndarray) -> int:
    """Return the smallest of 8, 10, 12, 14 and 16 bits that holds the maximum of `samples`."""
    bit_count = int(samples.max()).bit_length()
    return min(max(bit_count + bit_count % 2, 8), 16)


def _infer_bit_depth(samples: np.ndarray) -> int:
    """Return the number of bits in use. The maximum underestimates it for a dark image.

    8-bit data that was shifted or rescaled to a higher depth takes only 256 known levels, which identify that depth at
    any brightness. A mask has too few distinct levels for that test.
    """
    min_depth, levels, uint8_levels = _round_bit_depth(samples), np.unique(samples[::4, ::4]), np.arange(256)
    for depth in range(16, min_depth, -2) if len(levels) >= 8 else ():
        shifted, rescaled = uint8_levels << (depth - 8), uint8_levels * (2**depth - 1) / 255
        if any(np.isin(levels, grid).all() for grid in (shifted, np.rint(rescaled), np.floor(rescaled))):
            return depth
    return min_depth
