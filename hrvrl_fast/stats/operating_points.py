"""Points on a ROC curve: the choice of a threshold, and its sensitivity and specificity with exact intervals."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.stats.intervals import (
    TAIL,
    Estimate,
    compute_effective_count,
    compute_exact_interval,
    estimate_proportion,
)

Criterion = Literal["sensitivity", "specificity", "threshold"]


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics of a set of decisions, and the `threshold` on the sample's scores that gives them, if one does."""

    threshold: float | None
    sensitivity: Estimate
    specificity: Estimate
    positive_fraction: float


def compute_min_case_count(target: float) -> int:
    """Return the number of independent cases, all of them correct, whose lower 95% bound reaches `target`."""
    return math.ceil(math.log(TAIL) / math.log(target))


@dataclass(frozen=True)
class ScoredSample:
    """Scores from 0 to 1 [n], whether each row is truly `positive` [n], and the patient `groups` [n]."""

    scores: np.ndarray
    positive: np.ndarray
    groups: np.ndarray

    @property
    def has_both_outcomes(self) -> bool:
        return bool(self.positive.any() and not self.positive.all())

    def measure_threshold(self, threshold: float) -> OperatingPoint:
        """Return the operating point at `threshold`."""
        return replace(self.measure_decisions(self.scores >= threshold), threshold=threshold)

    def measure_decisions(self, decisions: np.ndarray) -> OperatingPoint:
        """Return the operating point of `decisions` [n]."""
        sensitivity, specificity = (
            estimate_proportion((decisions == self.positive)[rows], self.groups[rows])
            for rows in (self.positive, ~self.positive)
        )
        return OperatingPoint(None, sensitivity, specificity, float(decisions.sum() / max(len(decisions), 1)))

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sensitivity and the specificity at each distinct score, and above the highest."""
        cases, controls = np.sort(self.scores[self.positive]), np.sort(self.scores[~self.positive])
        thresholds = np.append(np.unique(self.scores), np.inf)
        return 1 - cases.searchsorted(thresholds) / len(cases), controls.searchsorted(thresholds) / len(controls)

    def fit_youden_threshold(self) -> float:
        """Return the threshold with the highest sum of sensitivity and specificity; of several, the lowest."""
        return self._compute_midpoint(np.unique(self.scores)[np.add(*self.compute_curve()).round(12).argmax()])

    def fit_threshold(self, criterion: Criterion, target: float) -> tuple[float, bool]:
        """Return the threshold for the value `target` of `criterion`, and whether the sample shows that it is met.

        A sensitivity or specificity is met if its exact 95% interval lies at or above the target. The threshold is then
        the one that is best for the other of the two. With too few positive cases for a sensitivity, it lies below all
        n of them, for an expected sensitivity of n / (n + 1); if even that is short of the target, it is 0.

        Raises:
            HrvrlError: If `target` is out of range, or is a specificity that the sample cannot show.
        """
        if not 0 < target < 1:
            raise HrvrlError(f"the target {criterion} must lie between 0 and 1, such as 0.9, not {target:g}")
        if criterion == "threshold":
            return target, True
        rows = self.positive if criterion == "sensitivity" else ~self.positive
        scores, effective_count = np.sort(self.scores[rows]), compute_effective_count(self.groups[rows])
        fractions = np.arange(len(scores), 0, -1) / max(len(scores), 1)  # with 0, 1, 2 ... errors
        error_counts = np.flatnonzero(compute_exact_interval(fractions, effective_count)[0] >= target)
        if criterion == "sensitivity":
            if len(error_counts) or effective_count / (effective_count + 1) >= target:
                return self._compute_midpoint(scores[error_counts.max(initial=0)]), bool(len(error_counts))
            return 0.0, False
        if not len(error_counts):
            raise HrvrlError(
                f"--specificity {target:g} needs {compute_min_case_count(target)} patients who are not referable, "
                f"but the labelled set has an effective {effective_count:.1f}; label more, or lower the target"
            )
        higher = self.scores[self.scores > scores[-1 - error_counts.max()]]
        if not len(higher):
            raise HrvrlError(f"--specificity {target:g} is reached only by referring no photograph; lower the target")
        return self._compute_midpoint(higher.min()), True

    def _compute_midpoint(self, lowest_positive: float) -> float:
        """Return the threshold halfway to the next lower score: the same decisions, with a margin for rounding."""
        return float(lowest_positive + self.scores[self.scores < lowest_positive].max(initial=0.0)) / 2
