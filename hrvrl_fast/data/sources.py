"""The forms in which a caller can pass a photograph or a mask."""

import io
import os
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile


@dataclass(frozen=True)
class FailedSource:
    """A source that `detach_source` could not read. Opening it raises `UnreadableError` with `reason`."""

    reason: str


Source = str | os.PathLike | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray | FailedSource


def is_single_source(value: object) -> bool:
    """Return whether `value` is one source, although it may be iterable. A batch [B, H, W, 3] is not one source."""
    if isinstance(value, np.ndarray):
        return value.ndim < 4 and value.dtype.kind not in "OUT"  # not an array of paths or other objects
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def detach_source(source: Any) -> Source:
    """Return a snapshot of `source` that stays valid after the caller closes or overwrites it. It never raises.

    A seekable file is read from its start, as Pillow reads it. A PIL image that is not yet loaded gives its file's
    bytes, so it has exactly the file's result. Paths, bytes and values of unknown types are returned unchanged.
    """
    try:
        if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is None:
            return FailedSource("the PIL image was closed before it was loaded")
        if isinstance(source, ImageFile.ImageFile) and _is_unchanged_file(source):
            return _read_file(source.fp)
        if getattr(source, "is_animated", False) and source.tell() == 0 and source.format != "MPO":
            return FailedSource("the PIL image has several pages or frames; pass a copy() of each")
        if isinstance(source, np.ndarray | Image.Image):
            return source.copy()
        if isinstance(source, bytearray | memoryview):
            return bytes(source)
        if isinstance(source, io.TextIOBase):
            return FailedSource('the file is open in text mode; open it with "rb"')
        return _read_file(source) if hasattr(source, "read") else source
    except Exception as error:  # a file object or an image plugin may raise any type
        return FailedSource(f"the {type(source).__name__} cannot be read ({' '.join(str(error).split())})")


def _is_unchanged_file(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` is at its first frame, and has been neither loaded nor reduced by `draft`."""
    return bool(image.tile) and image.tell() == 0 and not image.decoderconfig


def _read_file(file: Any) -> bytes:
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return bytes(file.read())
