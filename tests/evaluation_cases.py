"""Simulated predictions whose true performance is known."""

import numpy as np
from scipy.special import expit

from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.calibration import softmax
from hrvrl_fast.tables.predictions import write_predictions


def simulate_predictions(rng, count, classes=3, signal=1.5):
    """Targets and their exact posterior: each logit is normal noise, and the true class's is `signal` higher."""
    targets = rng.integers(classes, size=count)
    return targets, simulate_posterior(rng, targets, classes, signal)


def simulate_posterior(rng, targets, classes, signal=1.5):
    return softmax(signal * (rng.normal(size=(len(targets), classes)) + signal * np.eye(classes)[targets]))


def write_table(path, targets, probabilities, spec=None, names=None, **columns):
    spec = spec or ClassifierSpec(tuple(map(str, range(probabilities.shape[1]))))
    names = names or [f"eye{row:05}.jpg" for row in range(len(probabilities))]
    labels = None if targets is None else [spec.classes[target] if target >= 0 else "" for target in targets]
    write_predictions(path, spec, names, probabilities, labels=labels, **columns)
    return path


def simulate_labels(rng, count, label_count=3, missing_fraction=0.2):
    """Multilabel targets with NaN for a missing one, and their exact probabilities."""
    probabilities = expit(rng.normal(-1, 2, (count, label_count)))
    targets = rng.random(probabilities.shape) < probabilities
    return np.where(rng.random(targets.shape) < missing_fraction, np.nan, targets), probabilities


def list_eye_names(count):
    return [f"{1000 + row // 2}_{'right' if row % 2 else 'left'}.jpg" for row in range(count)]
