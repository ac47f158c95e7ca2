"""JPEG decoding at full or reduced size, which refuses a truncated stream."""

import io
import re
from typing import Literal, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from hrvrl_fast.data.images import ORIENTATIONS, OpenImage, apply_orientation
from hrvrl_fast.data.resampling import Raster

MAX_JPEG_REDUCTION = 8  # libjpeg's smallest scale is 1/8

_DAMAGED_JPEG = re.compile(r"premature end|bad \w+ code|instead of RST|progression|\d{3} extraneous", re.IGNORECASE)
_SEGMENT = re.compile(rb"\xff([^\x00\xff])")
_FRAME_MARKERS = b"\xff\xc0", b"\xff\xc1", b"\xff\xc2"  # baseline, extended and progressive
_METADATA_MARKERS = b"\xff\xe1", b"\xff\xe2"
# With Huffman and quantisation tables, the restart interval, comments and application segments.
_PLAIN_MARKERS = {*_FRAME_MARKERS, *(bytes([0xFF, code]) for code in (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))}
# By TIFF signature: the tag Orientation, the type SHORT, a count of 1 and the value 1.
_UPRIGHT_ENTRIES = {b"II*\0": b"\x12\x01\3\0\1\0\0\0\1\0", b"MM\0*": b"\x01\x12\0\3\0\0\0\1\0\1"}


class PlainHeader(NamedTuple):
    """The attributes of Pillow's image that decoding reads."""

    size: tuple[int, int]  # width, height
    mode: str = "RGB"


def parse_plain_header(data: bytes) -> PlainHeader | None:
    """Return the header of `data` if it is one upright 8-bit colour JPEG with regular segments, and otherwise None.

    That is nearly every camera's file. Pillow, which parses the others, holds the GIL for 0.4 ms.
    """
    size, offset = None, 2
    while (marker := data[offset : offset + 2]) in _PLAIN_MARKERS:
        start, offset = offset + 4, offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if marker in _FRAME_MARKERS:
            if size or data[start : start + 6 : 5] != b"\x08\x03":  # the precision and the number of components
                return None
            size = int.from_bytes(data[start + 3 : start + 5]), int.from_bytes(data[start + 1 : start + 3])
        elif marker in _METADATA_MARKERS and not _is_plain_metadata(data[start:offset]):
            return None
    return PlainHeader(size) if marker == b"\xff\xda" and size and all(size) else None


def _is_plain_metadata(segment: bytes) -> bool:
    """Return whether the APP1 or APP2 `segment` certainly describes neither a rotation nor further pictures."""
    if not segment.startswith(b"Exif\0\0"):
        return not segment.startswith(b"MPF\0") and b"tiff:Orientation" not in segment  # the latter is XMP
    if not (upright_entry := _UPRIGHT_ENTRIES.get(segment[6:10])):
        return False
    order: Literal["little", "big"] = "little" if segment[6:8] == b"II" else "big"
    start = 8 + int.from_bytes(segment[10:14], order)  # of the first directory's entries, which have 12 bytes each
    stop = start + 12 * int.from_bytes(segment[start - 2 : start], order)
    tag_count = segment.count(upright_entry[:2], start, stop)
    return stop <= len(segment) and tag_count == segment.count(upright_entry, start, stop)


def open_jpeg(data: bytes, header: Image.Image | PlainHeader, orientation: int = 1) -> OpenImage:
    """Open the stream `data`, which has the given `header`, for decoding with the EXIF `orientation`."""
    data = data if isinstance(header, PlainHeader) else _strip_padding(data)
    transpose, flip_rows, flip_columns = ORIENTATIONS.get(orientation, (0, 0, 0))
    height, width = header.size if transpose else header.size[::-1]

    def decode_raster(factor: int) -> Raster:
        factor = min(factor, MAX_JPEG_REDUCTION)
        pixels = apply_orientation(_decode_jpeg(data, header, factor), orientation)
        # The last stored block overhangs the image; on a reversed axis it comes first.
        return Raster(pixels, factor, left=-flip_columns * (-width % factor), top=-flip_rows * (-height % factor))

    return OpenImage((height, width), decode_raster, orientation)


def _strip_padding(data: bytes) -> bytes:
    """Drop stray bytes between a JPEG's header segments. libjpeg's warning about them would mask later warnings."""
    segments, offset = [data[:2]], 2
    while (marker := _SEGMENT.search(data, offset)) and marker[1] != b"\xda":  # the start of the scan
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segments.append(data[marker.start() : offset])
    padded = marker and marker.start() > sum(map(len, segments))
    return b"".join([*segments, data[marker.start() :]]) if marker and padded else data


def _decode_jpeg(data: bytes, header: Image.Image | PlainHeader, factor: int) -> np.ndarray:
    """libjpeg only warns of missing data, and fills in grey. simplejpeg, unlike Pillow and OpenCV, reports that."""
    width, height = header.size
    if header.mode != "CMYK":
        try:
            return simplejpeg.decode_jpeg(data, min_height=-(-height // factor), min_width=-(-width // factor))
        except ValueError as error:
            if _DAMAGED_JPEG.search(str(error)):
                raise
    # Any other error is harmless, such as a few extra bytes or a rare subsampling, or recurs in Pillow.
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, (width // factor, height // factor))
    pixels = np.asarray(image.convert("RGB"))
    if (pixels[-1, -max(32 // factor, 1) :] == 128).all() and (pixels[0] != 128).any():
        raise ValueError("premature end of data segment")  # grey filler, masked by a harmless first warning
    return pixels
