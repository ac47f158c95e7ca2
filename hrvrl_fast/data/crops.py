"""The part of a photograph that its framings read, for an engine that resamples them on its device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hrvrl_fast.data.framing import Frame, get_source_factor, locate_span
from hrvrl_fast.data.images import OpenImage
from hrvrl_fast.data.kernels import LoadingKernels
from hrvrl_fast.spec import Framing

# A fundus is decoded at under 2304 pixels. Only `center` and `pad` read more, and the host resamples those.
MAX_CROP_PIXELS = 6_000_000


class AxisFilter(NamedTuple):
    """A `Span` of a raster that has `block_count` means of `block` pixels, of which a crop holds a range."""

    offset: Any
    length: Any
    start: Any
    stop: Any
    block: Any
    block_count: Any
    crop_start: Any
    crop_length: Any


class CropLayout(NamedTuple):
    """The squares `frames`, and the `rows` and `columns` that they read of a raster at `factor`."""

    frames: Sequence[tuple[Frame, Framing]]
    factor: int
    origin: tuple[int, int]  # the raster's `left` and `top`
    shape: tuple[int, ...]  # the raster's
    rows: range
    columns: range

    def get_filters(self, index: int) -> tuple[AxisFilter, AxisFilter]:
        """Return the horizontal and the vertical filter of `frames[index]`."""
        frame, framing = self.frames[index]
        block = (factor := get_source_factor(frame, framing)) // self.factor
        x = locate_span(frame, framing, frame.left - self.origin[0], factor)
        y = locate_span(frame, framing, frame.top - self.origin[1], factor)
        return (
            AxisFilter(*x, block, -(-self.shape[1] // block), self.columns.start, len(self.columns)),
            AxisFilter(*y, block, -(-self.shape[0] // block), self.rows.start, len(self.rows)),
        )


# Takes a crop's RGB uint8 pixels, and returns a lazy array for each of its frames, or None to decline. Thread-safe.
CropUploader = Callable[[np.ndarray, CropLayout], Sequence[Any] | None]


def upload_frames(
    image: OpenImage, frames: Sequence[tuple[Frame, Framing]], kernels: LoadingKernels, upload_crop: CropUploader
) -> Sequence[Any] | None:
    """Pass `upload_crop` the crop that `frames` read, at the finest of their scales. Returns None for a large one."""
    raster = image.reduce_by(min([get_source_factor(*pair) for pair in frames]), kernels.average_blocks)
    (height, width, _), factor = raster.pixels.shape, raster.factor
    rows, columns = range(height), range(width)
    if all(framing == "disc" for _, framing in frames):
        # `disc` is black outside the fundus's box. The filter's radius is 2 steps, and a block is under half a step.
        margin = 3 * max([frame.step for frame, _ in frames]) + 3 * factor
        left, top, right, bottom = frames[0][0].fundus.box
        rows = rows[max(int(top - raster.top - margin) // factor, 0) : int(bottom - raster.top + margin) // factor]
        columns = columns[
            max(int(left - raster.left - margin) // factor, 0) : int(right - raster.left + margin) // factor
        ]
    if len(rows) * len(columns) > MAX_CROP_PIXELS:
        return None
    layout = CropLayout(frames, factor, (raster.left, raster.top), raster.pixels.shape, rows, columns)
    return upload_crop(raster.pixels[rows.start : rows.stop, columns.start : columns.stop], layout)
