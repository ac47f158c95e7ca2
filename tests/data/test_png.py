import io
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from hrvrl_fast.data.png import encode_map, encode_mask

SHAPES = [(1, 1), (3, 140_000), (700, 331)]


@pytest.mark.parametrize("shape", SHAPES)
def test_libpng_decodes_every_gray_level(shape):
    plane = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert np.array_equal(cv2.imdecode(np.frombuffer(encode_map(plane), np.uint8), cv2.IMREAD_UNCHANGED), plane)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("compiled", [False, True])
def test_pillow_reads_a_mask_as_plain_rgb(shape, compiled):
    colors = {0: (0, 0, 0), 1: (255, 0, 0), 2: (0, 0, 255), 3: (0, 255, 0), 8: (255, 255, 255)}
    indices = np.random.default_rng(0).integers(len(colors), size=shape)
    file = encode_mask(shape, np.array_split(np.array(list(colors), np.uint8)[indices], min(shape[0], 3)), compiled)
    Image.open(io.BytesIO(file)).verify()  # the chunks' checksums
    assert len(zlib.decompress(file[41:-16])) == shape[0] * (1 + 3 * shape[1])  # and the stream's
    assert np.array_equal(Image.open(io.BytesIO(file)), np.array(list(colors.values()))[indices])


def test_checksum_is_valid_for_an_all_white_strip():
    file = encode_mask((700, 40), [np.full((700, 40), 8, np.uint8)], compiled=True)
    assert zlib.decompress(file[41:-16]) == (b"\0" + b"\xff" * 120) * 700
