"""Scores of an artery/vein segmentation, on labels as `regions.py` defines them."""

import math

import numpy as np

from hrvrl_fast.regions import ARTERY, VEIN

SCORES = ("dice_artery", "dice_vein", "dice_vessel", "av_accuracy")


def compute_dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Return the Dice score of two boolean masks, or NaN if both are empty."""
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return 2 * np.count_nonzero(predicted & truth) / total if total else math.nan


def compute_segmentation_scores(
    predicted: np.ndarray, favors_artery: np.ndarray, truth: np.ndarray
) -> dict[str, float]:
    """Return the `SCORES` of one photograph. `favors_artery` is true where artery is at least as probable as vein.

    A crossing is both artery and vein, and a vessel of unknown type is neither. The accuracy is over all pixels that
    are labelled as just one of the two, whether or not a vessel was detected there.
    """
    dices = [compute_dice(predicted & bits != 0, truth & bits != 0) for bits in (ARTERY, VEIN, 255)]
    artery, vein = truth == ARTERY, truth == VEIN
    typed_count = np.count_nonzero(artery | vein)
    correct_count = np.count_nonzero(artery & favors_artery) + np.count_nonzero(vein & ~favors_artery)
    return dict(zip(SCORES, [*dices, correct_count / typed_count if typed_count else math.nan], strict=True))
