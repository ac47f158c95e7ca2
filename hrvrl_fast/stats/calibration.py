"""Temperature scaling: probabilities are softmax(logits / temperature)."""

import numpy as np

from hrvrl_fast.errors import HrvrlError

TEMPERATURE_RANGE = (0.1, 100.0)
MIN_PROBABILITY = 1e-30  # replaces 0, whose logit is not finite


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return softmax(`logits` / `temperature`) over the last axis, in float64."""
    scaled = np.asarray(logits, np.float64) / temperature
    exponentials = np.exp(scaled - scaled.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def recover_logits(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Return the logits, up to a constant in each row, that give `probabilities` at `temperature`."""
    return np.log(np.maximum(probabilities, MIN_PROBABILITY)) * temperature


def compute_log_loss(probabilities: np.ndarray, covered: np.ndarray) -> float:
    """Return the mean cross-entropy of `probabilities` [n, K]. `covered` [n, K] masks the classes of each label."""
    return -float(recover_logits(probabilities.sum(1, where=covered), 1.0).mean())


def fit_temperature(logits: np.ndarray, targets: np.ndarray, class_groups: np.ndarray | None = None) -> float:
    """Return the temperature that minimises the cross-entropy of held-out logits [n, K].

    Plain maximum likelihood tends to zero on a set with no error, and to infinity on one at chance. So, as in Platt
    scaling, each target keeps (n + 1) / (n + 2) of its mass, and log(temperature) has a standard normal prior. Both
    vanish as n grows.

    Classes with one value in `class_groups` [K] count as one class, with their summed probability. A target is then
    any class of its group.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax, logsumexp

    logits = np.asarray(logits, np.float64)
    if not np.isfinite(logits).all():
        raise HrvrlError("the model's outputs are not finite, so no temperature can be fitted")
    count, class_count = logits.shape
    if count == 0:
        return 1.0
    groups, group_indices = np.unique(
        np.arange(class_count) if class_groups is None else class_groups, return_inverse=True
    )
    smoothed_targets = np.full((count, len(groups)), 1 / (count + 2) / (len(groups) - 1))
    smoothed_targets[np.arange(count), group_indices[targets]] = (count + 1) / (count + 2)

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits / np.exp(log_temperature), axis=1)
        if class_groups is not None:
            sums = [logsumexp(log_probabilities[:, class_groups == group], axis=1) for group in groups]
            log_probabilities = np.stack(sums, 1)
        return log_temperature**2 / 2 - np.sum(smoothed_targets * log_probabilities)

    return float(np.exp(minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded").x))
