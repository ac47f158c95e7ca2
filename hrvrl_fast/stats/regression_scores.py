"""The metrics of a regression model, from weighted moments. With the errors e = prediction - label,

    MAE = mean(|e|)     RMSE = sqrt(mean(e^2))     R^2 = 1 - mean(e^2) / var(label)     bias = mean(e)

and Bland and Altman's limits of agreement are bias -+ 1.96 sd(e). The baseline predicts the sample's mean label.
"""

import numpy as np

from hrvrl_fast.stats.bootstrap import Metrics, sum_weighted_bins
from hrvrl_fast.stats.scores import Scorer

AGREEMENT_DEVIATIONS = 1.96
MIN_RELATIVE_VARIANCE = 1e-12  # below this fraction of the mean square, a variance is rounding error


def _compute_variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Return the variance, or NaN for a constant."""
    variance = mean_square - mean**2
    return np.where(variance > MIN_RELATIVE_VARIANCE * mean_square, variance, np.nan)


class RegressionScorer(Scorer):
    """The `predictions` [n] of one model, against `targets` [n]."""

    overall_metrics = ("mae", "rmse", "r2", "correlation", "bias", "agreement_low", "agreement_high")

    def __init__(self, targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> None:
        self.targets, self.predictions, self.groups = targets, predictions, groups.astype(np.uint32)
        # Centred values keep their variances accurate.
        x, y, errors = predictions - predictions.mean(), targets - targets.mean(), predictions - targets
        self.terms = [np.ones(len(y)), errors, np.abs(errors), errors**2, x, x * x, y, np.abs(y), y * y, x * y]

    def compute_metrics(self, weights: np.ndarray) -> Metrics:
        bins = np.zeros(len(self.groups), np.int16)
        count, *sums = (sum_weighted_bins(weights, self.groups, bins, values, 1)[0] for values in self.terms)
        bias, mae, mse, x, xx, y, baseline_mae, yy, xy = np.array(sums) / count
        target_variance = _compute_variance(y, yy)
        with np.errstate(invalid="ignore"):
            squares = np.where(count > 1, np.maximum(mse - bias**2, 0) * count, np.nan)
            margin = AGREEMENT_DEVIATIONS * np.sqrt(squares / (count - 1))
        return {
            "mae": mae,
            "rmse": np.sqrt(mse),
            "r2": 1 - mse / target_variance,
            "correlation": np.clip((xy - x * y) / np.sqrt(_compute_variance(x, xx) * target_variance), -1, 1),
            "bias": bias,
            "agreement_low": bias - margin,
            "agreement_high": bias + margin,
            "baseline_mae": baseline_mae,
            "baseline_rmse": np.sqrt(yy),
        }
