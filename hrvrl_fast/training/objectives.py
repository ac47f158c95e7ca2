"""What differs between the tasks of fine-tuning: the targets, the loss and the validation metrics.

The probe, tuning and distillation all minimise `Objective.compute_loss`. It takes encoded targets, in which it is
linear or, for regression, has a linear gradient. Mixup and distillation can therefore interpolate them.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from hrvrl_fast.spec import TaskKind
from hrvrl_fast.stats.calibration import fit_temperature, softmax
from hrvrl_fast.stats.metrics import compute_macro_auroc

MIN_SQUARED_ERROR = 1e-12  # keeps the logarithm of a perfect fit finite


class Objective(ABC):
    """The loss of a head with `output_count` logits. `targets` are the unencoded ones of the training set."""

    task: TaskKind
    curvature: float  # the loss's approximate second derivative in a logit
    deviation = 1.0  # of a regression target

    def __init__(self, targets: np.ndarray, output_count: int) -> None:
        self.output_count = output_count

    @abstractmethod
    def encode_targets(self, targets: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
        """Return `targets` as the float32 array [N, K, ...] that `compute_loss` takes, with label `smoothing`."""

    @abstractmethod
    def encode_logits(self, logits: Tensor) -> Tensor:
        """Return the encoded targets that `logits` [N, K] predict."""

    @abstractmethod
    def compute_class_weights(self, targets: np.ndarray) -> Tensor:
        """Return the weights that `compute_loss` takes, which are greater for the rare classes in `targets`."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
        """Return the loss [..., N] of `logits` [..., K, N] against the encoded `targets`."""

    @abstractmethod
    def compute_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Return the calibrated negative log-likelihood `loss` of `logits` [N, K], and the macro `auroc` or `mae`."""

    def weight_evidence(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the encoded `targets` with the optimal odds of each class or label multiplied by `weights` [N, K]."""
        return targets * weights

    def restore_units(self, layer: nn.Linear) -> None:  # noqa: B027
        """Change the head's trained last `layer` to give its outputs in the units of the labels."""


def _compute_balancing_weights(counts: np.ndarray) -> Tensor:
    """Return the inverse square root of the class `counts` [..., C], scaled to a mean of 1 over the photographs."""
    weights = counts**-0.5
    return torch.tensor(weights / np.average(weights, -1, counts, keepdims=True), dtype=torch.float32)


def _compute_calibrated_loss(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean cross-entropy and the probabilities of `logits` [N, C] at their best temperature."""
    temperature = fit_temperature(logits, targets) if np.isfinite(logits).all() else 1.0
    loss = nn.functional.cross_entropy(torch.from_numpy(logits / temperature), torch.tensor(targets)).item()
    return loss, softmax(logits, temperature)


class ClassificationObjective(Objective):
    """The weighted cross-entropy of a softmax. Encoded targets are probabilities [N, K].

    With class weights w alone, the model would learn the odds w p. Adding log w to the logits keeps it unbiased.
    """

    task = "classification"

    def __init__(self, targets: np.ndarray, output_count: int) -> None:
        super().__init__(targets, output_count)
        self.curvature = 0.5 / output_count

    def encode_targets(self, targets: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
        return np.eye(self.output_count, dtype=np.float32)[targets] * (1 - smoothing) + smoothing / self.output_count

    def encode_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_class_weights(self, targets: np.ndarray) -> Tensor:
        return _compute_balancing_weights(np.bincount(targets, minlength=self.output_count))

    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
        return -((targets * class_weights).T * (logits + class_weights.log()[:, None]).log_softmax(-2)).sum(-2)

    def compute_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        loss, probabilities = _compute_calibrated_loss(logits, targets)
        return {"loss": loss, "auroc": compute_macro_auroc(targets, probabilities)}


class MultilabelObjective(Objective):
    """The sum over the labels of `ClassificationObjective`'s loss for the two logits (0, logit).

    Encoded targets [N, K, 2] are the probabilities of absent and present. Both are 0 for a missing label, which then
    has neither loss nor gradient. Smoothing is toward each label's prevalence, since 1/2 would swamp a rare label.
    """

    task, curvature = "multilabel", 0.125

    def __init__(self, targets: np.ndarray, output_count: int) -> None:
        super().__init__(targets, output_count)
        counts = self._encode_flags(targets).sum(0)
        self.prior = counts / counts.sum(1, keepdims=True)

    @staticmethod
    def _encode_flags(targets: np.ndarray) -> np.ndarray:
        return np.stack([targets == 0, targets == 1], 2)

    def encode_targets(self, targets: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
        flags = self._encode_flags(targets)
        return (flags * (1 - smoothing) + smoothing * self.prior * flags.any(2, keepdims=True)).astype(np.float32)

    def encode_logits(self, logits: Tensor) -> Tensor:
        return torch.stack([-logits, logits], 2).sigmoid()

    def weight_evidence(self, targets: Tensor, weights: Tensor) -> Tensor:
        return torch.stack([targets[..., 0], targets[..., 1] * weights], 2)

    def compute_class_weights(self, targets: np.ndarray) -> Tensor:
        return _compute_balancing_weights(self._encode_flags(targets).sum(0))

    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
        absent, present = (targets * class_weights).permute(2, 1, 0)
        logits = logits + class_weights.log().diff(dim=1)
        return -(absent * logsigmoid(-logits) + present * logsigmoid(logits)).sum(-2)

    def compute_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        is_known = ~np.isnan(targets)
        flags, labels = targets[is_known].astype(np.int64), np.nonzero(is_known)[1]
        pairs = np.stack([np.zeros(len(flags)), logits[is_known]], 1)
        loss, probabilities = _compute_calibrated_loss(pairs, flags)
        areas = [compute_macro_auroc(flags[labels == k], probabilities[labels == k]) for k in range(self.output_count)]
        defined = [area for area in areas if not math.isnan(area)]
        return {"loss": loss * len(flags) / len(targets), "auroc": float(np.mean(defined)) if defined else math.nan}


class RegressionObjective(Objective):
    """Half the squared error of the standardised target, so that no setting depends on the labels' unit.

    The validation loss is that of a normal distribution with the fitted variance, so 0.1 is 10% of the RMSE.
    """

    task, curvature = "regression", 1.0

    def __init__(self, targets: np.ndarray, output_count: int) -> None:
        super().__init__(targets, output_count)
        self.mean, self.deviation = float(targets.mean()), float(targets.std())

    def encode_targets(self, targets: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
        return ((targets - self.mean) / self.deviation).astype(np.float32)

    def encode_logits(self, logits: Tensor) -> Tensor:
        return logits

    def compute_class_weights(self, targets: np.ndarray) -> Tensor:
        return torch.ones(1)

    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
        return (logits - targets.T).square().sum(-2) / 2

    def compute_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        errors = logits.astype(np.float64) - self.encode_targets(targets)
        loss = np.log(2 * math.pi * math.e * (np.mean(errors**2) + MIN_SQUARED_ERROR)) / 2
        return {"loss": float(loss), "mae": float(np.abs(errors).mean() * self.deviation)}

    @torch.no_grad()
    def restore_units(self, layer: nn.Linear) -> None:
        layer.weight.mul_(self.deviation)
        layer.bias.mul_(self.deviation).add_(self.mean)


OBJECTIVE_TYPES: dict[TaskKind, type[Objective]] = {
    "classification": ClassificationObjective,
    "multilabel": MultilabelObjective,
    "regression": RegressionObjective,
}
