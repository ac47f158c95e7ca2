"""Pillow's antialiased bicubic filter, from a window of a photograph to a square."""

from typing import NamedTuple

import numpy as np
from PIL import Image


class Span(NamedTuple):
    """One axis of a window: the filter reads `length` pixels from `offset`; the square covers `start:stop` of those."""

    offset: int
    length: int
    start: float
    stop: float

    @classmethod
    def create_around(cls, start: float, side: float, size: int) -> "Span":
        """Cover `side` pixels from `start`, with margins for the support of the filter to `size` pixels."""
        margin = int(2 * side / size) + 4
        offset = int(start) - margin
        return cls(offset, int(side) + 2 * margin + 1, start - offset, start - offset + side)


def resize_bicubic(pixels: np.ndarray, x: Span, y: Span, size: int) -> np.ndarray:
    """Resize the window `x`, `y` of RGB uint8 `pixels` to [size, size, 3]. Outside `pixels`, the window is black.

    Pillow resizes the width, rounds, and then resizes the height, so the rows of padding are added between the passes.
    """
    image = Image.fromarray(pixels).crop((x.offset, 0, x.offset + x.length, len(pixels)))
    image = image.resize((size, image.height), Image.Resampling.BICUBIC, (x.start, 0, x.stop, image.height))
    image = image.crop((0, y.offset, size, y.offset + y.length))
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC, (0, y.start, size, y.stop)))
