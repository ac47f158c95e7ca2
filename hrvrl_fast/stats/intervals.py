"""Exact 95% intervals, and the grouping of rows by patient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

TAIL = 0.025  # on each side of a 95% interval

Patients = Sequence[str | None] | np.ndarray | None
Estimate = dict[str, float | None]


def create_estimate(value: float = np.nan, low: float = np.nan, high: float = np.nan) -> Estimate:
    """Return a value and its interval as a JSON object, with None for NaN."""
    numbers = {"value": value, "low": low, "high": high}
    return {name: None if np.isnan(number) else float(number) for name, number in numbers.items()}


def factorize_patients(patients: Patients, count: int) -> np.ndarray:
    """Return a group index for each of `count` rows, in patient order. A row with no patient is its own group."""
    if patients is None:
        return np.arange(count)
    names = ["" if name is None else str(name) for name in patients]
    distinct = {name: index for index, name in enumerate(sorted(set(names) - {""}))}
    groups = np.array([distinct.get(name, -1) for name in names], np.int64)
    return np.where(groups < 0, len(distinct) + np.cumsum(groups < 0) - 1, groups)


def compute_effective_count(groups: np.ndarray) -> float:
    """Return Kish's effective sample size of rows that are perfectly correlated within their `groups`."""
    return len(groups) ** 2 / max(float(np.sum(np.bincount(groups) ** 2)), 1.0)


def compute_exact_interval(fraction: Any, count: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the Clopper-Pearson 95% interval of a `fraction` of `count` cases. `count` need not be an integer."""
    from scipy.special import betaincinv

    successes, failures = fraction * count, (1 - fraction) * count
    low = np.where(successes <= 0, 0.0, betaincinv(successes, failures + 1, TAIL))
    return low, np.where(failures <= 0, 1.0, betaincinv(successes + 1, failures, 1 - TAIL))


def estimate_proportion(successes: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the mean of the boolean `successes` [n], with its exact interval for the patient `groups` [n]."""
    if not len(successes):
        return create_estimate()
    interval = compute_exact_interval(successes.mean(), compute_effective_count(groups))
    return create_estimate(successes.mean(), *map(float, interval))
