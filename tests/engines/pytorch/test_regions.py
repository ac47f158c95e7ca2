"""Region bits on the device against the host's OpenCV implementation."""

import numpy as np
import pytest
import torch
from skimage import data

from hrvrl_fast import Segmenter
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import restore_labels
from hrvrl_fast.engines.pytorch.regions import RegionConverter
from hrvrl_fast.regions import BACKGROUND, compute_region_bits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def segmentation():
    with Segmenter(device="cpu") as segmenter:
        return next(segmenter.segment(data.retina()))


@pytest.mark.parametrize(("size", "is_fp16"), [(128, True), (224, True), (512, False), (768, False), (1024, False)])
def test_region_bits_match_the_host(segmentation, size, is_fp16):
    target = load_framed(data.retina(), "disc", size).frame
    expected = compute_region_bits(restore_labels(segmentation.probabilities, segmentation.frame, target))
    tensors = (torch.from_numpy(array[None]).to(DEVICE) for array in (segmentation.probabilities, segmentation.photo))
    converter = RegionConverter(768, size, DEVICE, torch.float16 if is_fp16 else None)
    actual = converter(*tensors)[0].cpu().numpy()
    vessel_count = np.count_nonzero(expected != BACKGROUND)
    assert vessel_count > 0.05 * size**2
    assert np.count_nonzero(actual != expected) < 0.01 * vessel_count
