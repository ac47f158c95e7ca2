import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft
from skimage import data

from hrvrl_fast.training.degradation import compress_images, degrade_views

PHOTO = Image.fromarray(data.retina()[500:756, 100:356])


def to_tensor(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()


def test_compression_rounds_the_dct_of_scipy():
    block = np.random.default_rng(0).uniform(0, 255, (8, 8))
    steps = 5 * (1 + 0.7 * np.add.outer(np.arange(8), np.arange(8)))
    expected = fft.idctn(np.round(fft.dctn(block, norm="ortho") / steps) * steps, norm="ortho")
    actual = compress_images(torch.tensor(block).float().expand(1, 3, 8, 8), torch.full((1, 1, 1, 1), 5.0))
    np.testing.assert_allclose(actual[0], [expected] * 3, atol=0.01)


def test_compression_of_10_has_the_error_of_jpeg_quality_50():
    PHOTO.save(buffer := io.BytesIO(), "JPEG", quality=50)
    expected = (to_tensor(Image.open(buffer)) - to_tensor(PHOTO)).std()
    actual = (compress_images(to_tensor(PHOTO), torch.full((1, 1, 1, 1), 10.0)) - to_tensor(PHOTO)).std()
    assert actual == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("size", [96, 160, 256])
def test_reduction_matches_pillow_and_opencv(size):
    reduced = [band.convert("F").resize((size, size), Image.Resampling.BILINEAR) for band in PHOTO.split()]
    expected = cv2.resize(np.dstack(reduced), (256, 256), interpolation=cv2.INTER_CUBIC)
    actual = degrade_views(to_tensor(PHOTO), torch.full((1, 1, 1, 1), size / 256), torch.full((1, 1, 1, 1), 1e-3))
    assert (actual - to_tensor(expected))[..., 8:-8, 8:-8].abs().mean() < 0.1
