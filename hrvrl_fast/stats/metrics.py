"""AUROC from ranks, and DeLong's test of two AUROCs, in NumPy alone."""

import math
from statistics import NormalDist

import numpy as np

from hrvrl_fast.stats.intervals import TAIL, Estimate, create_estimate


def compute_placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each score, the fraction of `others` that lie below it. A tie counts as half."""
    ordered = np.sort(others)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (2 * len(others))


def compute_macro_auroc(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean one-vs-rest AUROC of the classes in `targets`; NaN with fewer than two, or with NaN scores."""
    present = np.unique(targets)
    if len(present) < 2 or np.isnan(probabilities).any():
        return float("nan")
    areas = [compute_placements(probabilities[targets == k, k], probabilities[targets != k, k]).mean() for k in present]
    return float(np.mean(areas))


def run_delong_test(positive: np.ndarray, first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the AUROC of the scores `first` minus that of `second` [n], its interval, and the two-sided `p`.

    The variance is that of the placements, summed by patient first as in Obuchowski (1997). With one photograph per
    patient it is that of DeLong et al. (1988).
    """
    sides = [positive, ~positive]
    patient_counts = [len(np.unique(groups[side])) for side in sides]
    if min(patient_counts) < 2:
        return {**create_estimate(), "p": None}
    deltas = [compute_placements(first[s], first[~s]) - compute_placements(second[s], second[~s]) for s in sides]
    deltas[1] = -deltas[1]  # for a negative row, a lower placement is better
    difference, total = deltas[0].mean(), len(np.unique(groups))
    a, b = (
        np.bincount(groups[side], delta - difference, groups.max() + 1) / len(delta)
        for side, delta in zip(sides, deltas, strict=True)
    )
    terms = zip((a @ a, b @ b, 2 * a @ b), (*patient_counts, total), strict=True)
    standard_error = math.sqrt(max(sum(term * count / (count - 1) for term, count in terms), 0.0))
    if standard_error < 1e-12:
        return {**create_estimate(difference), "p": 1.0 if abs(difference) < 1e-12 else None}
    margin = NormalDist().inv_cdf(1 - TAIL) * standard_error
    p = math.erfc(abs(difference) / standard_error / math.sqrt(2))
    return {**create_estimate(difference, difference - margin, difference + margin), "p": p}
