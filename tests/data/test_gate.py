import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

from hrvrl_fast.data.loading import load_framed, load_framings
from hrvrl_fast.errors import UngradableError
from tools.synthetic import save_image

NON_FUNDUS_PATHS = [path for path in sorted(Path(data.data_dir).glob("*.[jp][pn]g")) if path.stem != "retina"]


def get_refusal_reason(source, compiled=False, modalities=None):
    try:
        load_framings(source, [("disc", 16)], compiled=compiled, modalities=modalities)
    except UngradableError as error:
        return str(error)
    return ""


def test_degraded_real_fundus_passes():
    retina = cv2.resize(data.retina(), (600, 600), interpolation=cv2.INTER_AREA)
    forms = {
        "original": retina,
        "grey": cv2.cvtColor(retina, cv2.COLOR_RGB2GRAY),
        "dark": retina // 6,
        "hazy": cv2.GaussianBlur(retina // 2 + np.uint8(50), (0, 0), 2),
        "small": cv2.resize(retina, (128, 128), interpolation=cv2.INTER_AREA),
        "noisy": cv2.add(retina, np.random.default_rng(0).integers(0, 16, retina.shape, np.uint8)),
    }
    assert {name: get_refusal_reason(form) for name, form in forms.items()} == dict.fromkeys(forms, "")


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (200, 100, 40)])
def test_a_blank_frame(color):
    assert "blank" in get_refusal_reason(np.full((300, 400, 3), color, np.uint8))


def test_each_defect_gives_its_reason(photo):
    assert "too small" in get_refusal_reason(photo[::4, ::4])
    assert "too dark" in get_refusal_reason(photo // 14)
    assert "BGR" in get_refusal_reason(photo[..., ::-1])


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(
    ("modality", "gains", "name"),
    [("grey", (1, 1, 1), "grey"), ("red-free", (0, 1, 0), "red-free"), ("red-free", (0, 1, 1), "red-free")],
)
def test_modality_is_refused_by_name_unless_listed(tmp_path, photo, modality, gains, name, suffix):
    path = save_image(tmp_path / f"eye{suffix}", photo[..., 1:2] * np.uint8(gains))
    reason = get_refusal_reason(path, modalities=("color",))
    assert name in reason and "trained on colour photographs" in reason
    assert not get_refusal_reason(path, modalities=("color", modality))
    assert not get_refusal_reason(path)


def test_coloured_annotation_does_not_hide_a_grey_photograph(photo):
    grey = cv2.putText(photo[..., 1:2].repeat(3, 2), "OD", (photo.shape[1] // 2, 90), 0, 0.8, (255, 255, 0), 2)
    assert "grey" in get_refusal_reason(grey, modalities=("color",))


@pytest.mark.parametrize("gains", [(1, 1, 1), (0.2, 0.2, 0.2), (0.4, 1, 1), (0.55, 1, 1.9)])
def test_dark_greenish_and_pale_photographs_are_colour(photo, gains):
    assert not get_refusal_reason((photo * np.array(gains)).clip(0, 255).astype(np.uint8), modalities=("color",))


@settings(max_examples=40)
@given(st.sampled_from([1, 2, 3, 7, 90, 700]), st.sampled_from([0.1, 0.7, 1, 2, 10]), st.sampled_from([1, 4, 256]))
def test_noise_of_any_shape_can_be_checked_and_framed(height, aspect_ratio, levels):
    width = math.ceil(height * aspect_ratio)
    noise = np.random.default_rng(0).integers(0, levels, (height, width, 3), np.uint8)
    reason = get_refusal_reason(noise)
    assert reason or (levels == 256 and max(height, width) >= 100)  # the quality model refuses the rest
    for framing in ("disc", "center", "pad"):
        assert load_framed(noise, framing, 32, gate=False).pixels.shape == (32, 32, 3)
