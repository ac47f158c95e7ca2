"""Exact Shapley values of the three regions, from the scores f(0) ... f(7) of their subsets.

phi_i = sum over subsets R without i of |R|! (2 - |R|)! / 3! * (f(R + i) - f(R)), so the three sum to f(7) - f(0).
"""

from typing import Any

import numpy as np

from hrvrl_fast.regions import REGIONS, WHOLE

QUARTILES = ("lower_quartile", "median", "upper_quartile")
SUBSETS = np.arange(WHOLE + 1)
_BITS = np.array(list(REGIONS.values()))[:, None]
_SUBSETS_WITHOUT_REGION = np.array([SUBSETS[SUBSETS & bit == 0] for bit in _BITS])  # [3, 4], of sizes 0, 1, 1, 2
_WEIGHTS = np.array([2, 1, 1, 2]) / 6


def compute_shapley_values(scores: np.ndarray) -> np.ndarray:
    """Convert subset `scores` [..., 8] to the Shapley values [..., 3] of artery, vein and background."""
    return (scores[..., _SUBSETS_WITHOUT_REGION | _BITS] - scores[..., _SUBSETS_WITHOUT_REGION]) @ _WEIGHTS


def compute_positive_shares(values: np.ndarray) -> np.ndarray:
    """Return the positive parts of `values` [..., 3], scaled to sum to 1. All are 0 if none is positive."""
    positive = np.maximum(values, 0.0)
    total = positive.sum(-1, keepdims=True)
    return np.divide(positive, total, out=positive, where=total > 0)


def get_equivalent_subsets(present: int | np.ndarray) -> np.ndarray:
    """Map each subset to the canonical subset with the same pixels, given the bitmask `present` of non-empty regions.

    `present` may be a column [B, 1]. Indexing the scores with the result gives an empty region a value of exactly 0,
    whatever the engine's rounding.
    """
    visible = SUBSETS & present
    return np.where(visible == present, WHOLE, visible)


def _describe_distribution(values: np.ndarray) -> dict[str, float]:
    quartiles = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return {"mean": float(values.mean()), **dict(zip(QUARTILES, quartiles, strict=True))}


def summarize_shares(shares: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return each region's mean and quartiles, for each group's `shares` [n, 3]."""
    return {
        name: {"photographs": len(values), **dict(zip(REGIONS, map(_describe_distribution, values.T), strict=True))}
        for name, values in shares.items()
    }
