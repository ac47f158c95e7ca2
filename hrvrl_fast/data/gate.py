"""The exact rules of the gate: size, blank and dark frames, channel order, and grey or red-free input.

They read a 32 x 32 sample of the fundus. `inference.quality` judges everything else with the network `QUALITY_MODEL`.
"""

import math
from collections.abc import Collection

import numpy as np

from hrvrl_fast.data.colors import Colors, summarize_colors
from hrvrl_fast.data.fundus import Fundus
from hrvrl_fast.data.kernels import LoadingKernels
from hrvrl_fast.data.resampling import Raster
from hrvrl_fast.errors import UngradableError

QUALITY_MODEL = "quality-atto"
QUALITY_DIRECTORY = "quality"  # the subdirectory of an `export` or `build-trt` directory that holds QUALITY_MODEL

MIN_FUNDUS_WIDTH = 100  # pixels
MIN_LIT_FRACTION = 0.1
MIN_SAMPLE_FRACTION = 0.1  # of the `disc` square that the fundus's box must cover

MODALITY_NAMES = {
    "color": "a colour photograph",
    "grey": "a grey or red-free photograph",
    "red-free": "a red-free photograph",
    "ultra-widefield": "an ultra-widefield photograph",
}


def check_gradable(
    raster: Raster, fundus: Fundus, kernels: LoadingKernels, modalities: Collection[str] | None = None
) -> None:
    """Raise `UngradableError` if `fundus` on `raster` fails a rule. `modalities` of None accepts every modality."""
    if (width := fundus.width) < MIN_FUNDUS_WIDTH:
        raise UngradableError(f"too small: {width:.0f} pixels wide, where a fundus needs {MIN_FUNDUS_WIDTH}")
    left, top, right, bottom = fundus.box
    origin, radii = (raster.left, raster.top), fundus.radii or (math.inf, math.inf)
    colors = kernels.measure_colors(raster.pixels, raster.factor, origin, fundus.box, fundus.center, radii)
    if (right - left) * (bottom - top) < MIN_SAMPLE_FRACTION * width**2 or not colors.pixel_count:
        raise UngradableError("not a fundus photograph: only a narrow strip shows anything")
    if colors.max_deviation <= 1:
        raise UngradableError("a blank frame")
    if colors.lit_count < MIN_LIT_FRACTION * colors.pixel_count:
        raise UngradableError("too dark to read")
    modality = _classify_colors(colors)
    if modality == "color" and colors.blue > 1.05 * colors.red + 1:
        raise UngradableError("more blue than red: not a fundus, or in OpenCV's BGR order where RGB is expected")
    if modalities is not None and not is_modality_accepted(modality, modalities):
        raise UngradableError(describe_modality_mismatch(modality, modalities))


def detect_modality(sample: np.ndarray) -> str:
    """Return "grey", "red-free" or "color" for RGB uint8 values `sample` [3, N]. Dark pixels are ignored."""
    return _classify_colors(summarize_colors(*sample))


def _classify_colors(colors: Colors) -> str:
    """A red-free photograph is stored as grey, or in green or cyan. In BGR order, blue is about twice green."""
    if colors.chromatic_count <= 0.05 * colors.lit_count:
        return "grey"
    return "red-free" if colors.red < 0.25 * colors.green and colors.blue < 1.05 * colors.green else "color"


def is_modality_accepted(modality: str, modalities: Collection[str]) -> bool:
    """Return whether `modality`, from `detect_modality`, fits `modalities`. Its "color" includes ultra-widefield."""
    return modality in modalities or (modality == "color" and "ultra-widefield" in modalities)


def describe_modality_mismatch(modality: str, modalities: Collection[str]) -> str:
    """Return the reason for refusing a photograph of `modality`, for a model that was trained on `modalities`."""
    trained_on = " and ".join(name.replace("color", "colour") for name in modalities)
    return f"{MODALITY_NAMES[modality]}, but the model was trained on {trained_on} photographs only"
