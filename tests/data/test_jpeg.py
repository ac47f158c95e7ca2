"""`parse_plain_header` must agree with Pillow, or leave the file to it."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.images import apply_orientation
from hrvrl_fast.data.jpeg import parse_plain_header


def encode_jpeg(photo, mode="RGB", image_format="JPEG", **options):
    Image.fromarray(photo).convert(mode).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def create_exif(byte_order, orientation):
    exif = Image.Exif()
    exif.endian, exif[ExifTags.Base.Make] = byte_order, "camera"
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"icc_profile": bytes(70_000), "comment": "eye"}])
def test_size_is_the_one_that_pillow_reads(photo, options):
    data = encode_jpeg(photo, **options)
    assert parse_plain_header(data) == (Image.open(io.BytesIO(data)).size, "RGB")


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("orientation", [None, 1, 3, 6])
def test_only_an_upright_exif_orientation_is_plain(photo, byte_order, orientation):
    data = encode_jpeg(photo, exif=create_exif(byte_order, orientation))
    assert bool(parse_plain_header(data)) == (orientation in (None, 1))
    assert np.array_equal(read_pixels(data), apply_orientation(read_pixels(encode_jpeg(photo)), orientation))


def test_other_streams_are_left_to_pillow(photo):
    plain = encode_jpeg(photo)
    streams = [
        encode_jpeg(photo, "L"),
        encode_jpeg(photo, "CMYK"),
        encode_jpeg(photo, xmp=b'<rdf:Description tiff:Orientation="6"/>'),
        encode_jpeg(photo, image_format="MPO", save_all=True, append_images=[Image.fromarray(photo)]),
        encode_jpeg(photo, exif=create_exif("<", 6)[:18]),
        plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        *(plain[:length] for length in range(plain.index(b"\xff\xda") + 2)),
    ]
    assert not any(map(parse_plain_header, streams))
