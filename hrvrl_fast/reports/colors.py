"""The colour scales of the maps. A map is blended over a grey photograph, since no scale is legible over orange."""

from typing import NamedTuple

import cv2
import numpy as np

from hrvrl_fast.explain.maps import FULL_SCALE_DEVIATIONS
from hrvrl_fast.explain.targets import MIN_THRESHOLD_FRACTION, Target
from hrvrl_fast.reports.wording import format_percent, format_score

MEAN_GRAY_LEVEL = 125  # of the photograph under a map
LEVELS = np.arange(256, dtype=np.uint8)
SIGNED_ZERO = 128  # the level of 0 on the diverging scale


class Palette(NamedTuple):
    """The colour and the opacity of each of the 256 levels of a map."""

    colors: np.ndarray  # RGB uint8 [256, 3]
    opacity: np.ndarray  # [256], from 0 to 1

    def blend_on_gray(self) -> np.ndarray:
        """Return the levels' colours, RGB uint8 [256, 3], as they appear on a photograph of average brightness."""
        return np.rint(MEAN_GRAY_LEVEL + (self.colors - float(MEAN_GRAY_LEVEL)) * self.opacity[:, None]).astype(
            np.uint8
        )


HEAT = Palette(cv2.applyColorMap(LEVELS[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1], 0.5 * np.clip(LEVELS / 96, 0, 1))
DIVERGING = Palette(
    np.where(LEVELS[:, None] < SIGNED_ZERO, [0, 110, 255], [255, 50, 0]).astype(np.uint8),
    0.8 * np.abs(LEVELS / SIGNED_ZERO - 1),
)


class Legend(NamedTuple):
    """A colour scale, with the labels of its start, its middle and its end."""

    title: str
    colors: np.ndarray  # RGB uint8 [256, 3]
    ticks: tuple[str, str, str]

    def format_gradient(self) -> str:
        """Return `colors` as the stops of a CSS gradient."""
        return ", ".join(f"#{color.tobytes().hex()}" for color in self.colors[::15])


def create_legend(target: Target) -> Legend:
    """Return the legend of the maps of `target`."""
    if target.outcome == "value":
        effect = FULL_SCALE_DEVIATIONS * target.classifier.target_deviation / 100
        low, high = (format_score(target, value, "+") for value in (-effect, effect))
        return Legend("Effect of 1% of the picture (logarithmic)", DIVERGING.blend_on_gray(), (low, "0", high))
    score = "referral score" if target.outcome == "referral" else "probability"
    ticks = ("0%", "50%", "100%")
    if (threshold := target.threshold) is not None:
        ticks = (format_percent(MIN_THRESHOLD_FRACTION * threshold), f"threshold {format_percent(threshold)}", "100%")
    return Legend(f"The peak's colour is the {score}", HEAT.blend_on_gray(), ticks)
