"""Files, buffers, PIL images and arrays to upright RGB uint8 pixels. A file's content decides its format."""

import io
import os
import stat
from contextlib import suppress
from pathlib import PurePath
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from hrvrl_fast.data.file_types import HEAD_SIZE, get_unsupported_reason, is_dicom
from hrvrl_fast.data.images import (
    MAX_PIXELS,
    OpenImage,
    apply_orientation,
    check_size,
    convert_to_rgb,
    get_orientation,
    translate_errors,
)
from hrvrl_fast.data.jpeg import open_jpeg, parse_plain_header
from hrvrl_fast.data.sources import FailedSource, Source, detach_source, is_single_source
from hrvrl_fast.errors import UngradableError, UnreadableError

__all__ = ["Source", "detach_source", "is_single_source", "open_image", "read_pixels"]

MAX_PLAIN_JPEG_BYTES = 2**26  # a larger file is read only after its header has passed the size limits
MAX_THUMBNAIL_SIZE = 256  # of the longer side, for a TIFF page that is not tagged as reduced

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_BUFFER_SIZE = 2**16  # bytes. Each read releases the GIL, and a PNG may come in chunks of 8 KB.
_PATH_TYPES = str, PurePath, os.PathLike  # the check of the last, an abstract class, is slow
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_FLOAT_SAMPLES = "floating-point samples have no fixed range; save it with 8 or 16 bits"
_REDUCED_PAGE, _MASK_PAGE = 1, 4  # bits of a TIFF page's NewSubfileType


def read_pixels(source: Source) -> np.ndarray:
    """Decode `source` to upright RGB uint8 [H, W, 3] at full size, or raise `UnreadableError`."""
    return open_image(source).reduce_by().pixels


def open_image(source: Source | OpenImage, indices: bool = False) -> OpenImage:
    """Open `source`. With `indices`, a palette image gives its indices as grey levels.

    Raise `UnreadableError` if it cannot be decoded, and `UngradableError` if it has several pages.
    """
    if isinstance(source, OpenImage):
        return source
    if isinstance(source, np.ndarray):
        return _open_array(source)
    with translate_errors():
        if isinstance(source, _PATH_TYPES):
            if not stat.S_ISREG(os.stat(path := os.fspath(source)).st_mode):  # opening a pipe would block
                raise UnreadableError("not a file")
            with io.FileIO(path) as file:
                return _open_file(file, indices)
        source = detach_source(source)
        if isinstance(source, bytes):
            return _open_file(io.BytesIO(source), indices)
        if isinstance(source, Image.Image):
            check_size(source.height, source.width)
            return _orient_pixels(_convert_pillow_image(source, indices), get_orientation(source))
    if isinstance(source, FailedSource):
        raise UnreadableError(source.reason)
    raise UnreadableError(
        f"expected a path, bytes, a binary file, a PIL image or an RGB uint8 array, not {type(source).__name__}"
    )


def _open_array(array: np.ndarray) -> OpenImage:
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise UnreadableError(f"an array of shape {array.shape} is not an image; expected RGB [height, width, 3]")
    if array.dtype not in (np.uint8, np.uint16):
        raise UnreadableError(f"an array of {array.dtype} has no fixed range; expected RGB uint8, 0 to 255")
    check_size(*array.shape[:2])
    return OpenImage.from_pixels(convert_to_rgb(array))


def _open_file(file: IO[bytes], indices: bool) -> OpenImage:
    if not (head := file.read(HEAD_SIZE)):
        raise UnreadableError("the file is empty")
    if head.startswith(_JPEG_SIGNATURE) and not is_dicom(head) and (image := _open_plain_jpeg(file)):
        return image
    return _open_any_format(
        io.BufferedReader(file, _BUFFER_SIZE) if isinstance(file, io.FileIO) else file, head, indices
    )


def _open_plain_jpeg(file: IO[bytes]) -> OpenImage | None:
    if file.seek(0, os.SEEK_END) > MAX_PLAIN_JPEG_BYTES:
        return None
    file.seek(0)
    if not (header := parse_plain_header(data := file.read())):
        return None
    width, height = header.size
    if width * height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):  # Pillow applies its own limit
        return None
    check_size(height, width)
    return open_jpeg(data, header)


def _open_any_format(file: IO[bytes], head: bytes, indices: bool) -> OpenImage:
    if is_dicom(head):
        from hrvrl_fast.data.dicom import open_dicom  # pydicom is slow to import

        return open_dicom(file)
    image = _parse_header(file, head)
    orientation = get_orientation(image)
    if image.format in ("JPEG", "MPO"):
        file.seek(0)
        return open_jpeg(file.read(), image, orientation)
    if _has_high_bit_depth(image, head):
        file.seek(0)
        pixels = _decode_high_bit_depth(image, file.read())
    else:
        pixels = _convert_pillow_image(image, indices)
    # Both libraries apply a TIFF's orientation as they decode it.
    return OpenImage.from_pixels(pixels, orientation) if image.format == "TIFF" else _orient_pixels(pixels, orientation)


def _orient_pixels(pixels: np.ndarray, orientation: int) -> OpenImage:
    return OpenImage.from_pixels(apply_orientation(pixels, orientation), orientation)


def _parse_header(file: IO[bytes], head: bytes) -> ImageFile.ImageFile:
    """Open `file` in Pillow, and refuse what its header shows to be unsupported, oversized or more than one page."""
    # An AVIF file may have HEIC's generic brand. Some RAW formats are TIFF files, whose preview Pillow would decode.
    if b"avif" not in head[:64] and (reason := get_unsupported_reason(head)):
        raise UnreadableError(reason)
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise UnreadableError(
            "not an image in a known format, or its header is damaged; export it as JPEG, PNG, TIFF or DICOM"
        ) from error
    check_size(image.height, image.width)
    if getattr(image, "is_animated", False) and _has_second_page(Image.open(file, formats=_FORMATS)):
        raise UngradableError("the file has several pages or frames; save each photograph as its own file")
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_PAGE:
        raise UnreadableError("its first page is only a preview, as in camera RAW; export it as JPEG or PNG")
    return image


def _has_second_page(image: Any) -> bool:
    """Return whether the multi-frame `image` has a later frame that is not a thumbnail, pyramid level or gain map."""
    size, mode, pages = image.size, image.mode, ImageSequence.Iterator(image)
    next(pages)
    if image.format == "TIFF":
        return any(
            not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & (_REDUCED_PAGE | _MASK_PAGE)
            and max(page.size) > min(MAX_THUMBNAIL_SIZE, max(size) / 2)
            for page in pages
        )
    if image.format == "MPO":
        types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]  # the MP Entry tag
        with suppress(ValueError, SyntaxError, OSError):  # an editor may drop the later frames, but keep their entries
            return any(
                "Thumbnail" not in types[page.tell()] and page.mode == mode and max(page.size) > max(size) / 2
                for page in pages
            )
        return False
    return True


def _convert_pillow_image(image: Image.Image, indices: bool) -> np.ndarray:
    if image.mode == "F":
        raise UnreadableError(_FLOAT_SAMPLES)
    if image.mode in ("RGB", "RGBA", "L") or image.mode.startswith("I") or (indices and image.mode == "P"):
        return convert_to_rgb(np.asarray(image))
    return convert_to_rgb(np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")))


def _has_high_bit_depth(image: ImageFile.ImageFile, head: bytes) -> bool:
    """Return whether samples have over 8 bits. Pillow would keep only the high byte of each colour."""
    if image.format == "PNG":
        return head[24] > 8  # the bit depth, in the IHDR chunk
    if image.format == "TIFF":
        return np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8
    if image.format == "JPEG2000" and (offset := head.find(b"\xffO\xffQ", 0, -42)) >= 0:
        return head[offset + 42] == 15  # the SIZ segment's precision, less one; Pillow rescales the other precisions
    return _get_ppm_bit_depth(image) is not None or image.mode.startswith(("I", "F"))


def _get_ppm_bit_depth(image: ImageFile.ImageFile) -> int | None:
    arguments = image.tile[0].args if image.format == "PPM" and image.mode != "F" else None
    # They are (raw mode, maximum value), unless the maximum is 255, or 65535 for greyscale.
    return arguments[-1].bit_length() if isinstance(arguments, tuple) and (arguments[-1] or 0) > 255 else None


def _decode_high_bit_depth(image: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    tags = image.getexif() if image.format == "TIFF" else Image.Exif()
    if image.mode.startswith("RGB") and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise UnreadableError("a 16-bit TIFF with separate colour planes; save it interleaved, or as PNG")
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnreadableError("the file is truncated or damaged")
    if pixels.dtype.kind == "f":
        raise UnreadableError(_FLOAT_SAMPLES)
    if pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    is_white_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # OpenCV ignores this above 8 bits
    return convert_to_rgb(pixels, _get_ppm_bit_depth(image), is_white_zero)
