"""PNG encoding of masks and maps.

libpng with zlib takes longer to encode a 12-megapixel mask than the segmenter takes to compute it. ISA-L deflates about
ten times as fast, and no imaging library uses ISA-L, so this module assembles the file's chunks.
"""

import struct
from collections.abc import Callable, Iterable

import numpy as np
from isal import isal_zlib

from hrvrl_fast.data.masks import paint_av
from hrvrl_fast.data.provenance import PNG_KEYWORD

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GRAY, RGB = 0, 2  # PNG colour types
FILTER_NONE, FILTER_UP = 0, 2  # Subtracting the previous row compresses a smooth map better, but a mask worse.


def encode_map(levels: np.ndarray) -> bytes:
    """Encode `levels`, uint8 [H, W], as a greyscale PNG file."""
    scanlines = np.empty((len(levels), 1 + levels.shape[1]), np.uint8)
    scanlines[:, 0], scanlines[0, 1:] = FILTER_UP, levels[0]
    np.subtract(levels[1:], levels[:-1], out=scanlines[1:, 1:])
    return _encode_scanlines(levels.shape, GRAY, [scanlines])


def encode_mask(
    shape: tuple[int, ...], strips: Iterable[np.ndarray], compiled: bool = False, fingerprint: str = ""
) -> bytes:
    """Encode artery/vein labels of `shape` as an RGB PNG file, from `strips` of their rows, each uint8 [n, W].

    `compiled` selects the Numba kernel, which gives the same bytes. The photograph's `fingerprint` is stored as text.
    """
    paint_scanlines: Callable[[np.ndarray], np.ndarray] = _paint_scanlines
    if compiled:
        from hrvrl_fast.data.compiled.masks import paint_scanlines
    text = [f"tEXt{PNG_KEYWORD}\0{fingerprint}".encode()] if fingerprint else []
    return _encode_scanlines(shape, RGB, map(paint_scanlines, strips), *text)


def _paint_scanlines(labels: np.ndarray) -> np.ndarray:
    return np.insert(paint_av(labels).reshape(len(labels), -1), 0, FILTER_NONE, axis=1)


def _encode_scanlines(shape: tuple[int, ...], color_type: int, strips: Iterable[np.ndarray], *metadata: bytes) -> bytes:
    compressor = isal_zlib.compressobj(1)
    data = b"".join([b"IDAT", *(compressor.compress(strip.data) for strip in strips), compressor.flush()])
    chunks = b"IHDR" + struct.pack(">IIBBxxx", shape[1], shape[0], 8, color_type), *metadata, data, b"IEND"
    return SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", isal_zlib.crc32(chunk)) for chunk in chunks
    )
