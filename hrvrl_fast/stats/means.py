"""The mean of a score over photographs, with its interval."""

from collections.abc import Sequence

import numpy as np

from hrvrl_fast.stats.intervals import TAIL, Estimate, create_estimate


def estimate_mean(scores: Sequence[float] | np.ndarray, lower_bound: float = 0.0, upper_bound: float = 1.0) -> Estimate:
    """Return the mean of the non-NaN `scores` with Student's 95% interval, clipped to the two bounds."""
    from scipy.special import stdtrit

    values = np.asarray(scores, np.float64)
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return create_estimate(*values)
    margin = stdtrit(len(values) - 1, 1 - TAIL) * values.std(ddof=1) / np.sqrt(len(values))
    mean = values.mean()
    return create_estimate(mean, max(mean - margin, lower_bound), min(mean + margin, upper_bound))
