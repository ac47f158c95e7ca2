"""The probe: a linear model on standardised embeddings, with its penalty selected by cross-validation.

The loss is the objective's weighted mean plus `strength / 2 * (|W|^2 + order * |second differences of W|^2)`. The
differences are taken across the classes, so `order` pulls a grade's weights toward the mean of its neighbours'. That
suits ordinal grades and not separate diagnoses, and cross-validation decides between the two.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.datasets.splits import assign_folds, compute_strata
from hrvrl_fast.models.heads import ProbeHead
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.training.objectives import OBJECTIVE_TYPES, Objective

# A weaker penalty gives larger weights, which amplify the rounding errors of 16-bit inference.
STRENGTHS = (1.0, 0.3, 0.1, 0.03, 0.01)
REGRESSION_STRENGTHS = (10.0, 3.0, *STRENGTHS)  # the squared error has about ten times the curvature
ORDERS = (0.0, 3.0)
FOLDS = 5
MAX_SEARCH_EXAMPLES = 5000  # in the cross-validation
MAX_ITERATIONS = 100
LOWEST_CLASS_WEIGHT = 0.75  # below 1, so that the lowest grade keeps a non-zero map


@dataclass(frozen=True)
class Penalty:
    """The two coefficients in this module's formula."""

    strength: float
    order: float

    def to_matrix(self, class_count: int) -> Tensor:
        """Return P [K, K], such that the penalty on weights W [K, D] is trace(W' P W) / 2."""
        second_differences = torch.eye(class_count).diff(n=2, dim=0)  # empty for fewer than three classes
        return self.strength * (torch.eye(class_count) + self.order * second_differences.T @ second_differences)


@dataclass(frozen=True)
class ProbeExamples:
    """The training data of a probe: `embeddings` [N, D], and arrays with a row for each."""

    embeddings: np.ndarray
    targets: np.ndarray
    groups: np.ndarray  # a group is never split across folds
    is_unmasked: np.ndarray  # false for a region subset
    sample_weights: np.ndarray
    evidence_weights: np.ndarray | None = None  # [N, K], for `Objective.weight_evidence`


def fit_probe(head: ProbeHead, examples: ProbeExamples, seed: int, task: TaskKind = "classification") -> Penalty:
    """Fit the standardisation and the weights of `head` to `examples`, and return the selected penalty."""
    class_count, embeddings = head.out.out_features, torch.from_numpy(examples.embeddings)
    objective = OBJECTIVE_TYPES[task](examples.targets[examples.is_unmasked], class_count)
    head.fit_standardization(embeddings[examples.is_unmasked])
    x, y = head.compute_features(embeddings), torch.from_numpy(objective.encode_targets(examples.targets))
    if examples.evidence_weights is not None:
        y = objective.weight_evidence(y, torch.from_numpy(examples.evidence_weights).float())
    sample_weights = torch.from_numpy(examples.sample_weights).float()
    class_weights = objective.compute_class_weights(examples.targets)

    strengths = REGRESSION_STRENGTHS if task == "regression" else STRENGTHS
    orders = ORDERS if task == "classification" and class_count > 2 else ORDERS[:1]
    penalties = [Penalty(strength, order) for order in orders for strength in strengths]
    folds = assign_folds(compute_strata(examples.targets, task), examples.groups, FOLDS, seed)
    losses = torch.zeros(len(penalties))
    is_sampled = (np.random.default_rng(seed).random(len(folds)) < MAX_SEARCH_EXAMPLES / len(folds)) | (folds < 0)
    for fold in np.unique(folds[folds >= 0]):
        train, test = is_sampled & (folds != fold), is_sampled & (folds == fold)
        weights, biases = solve_regression(
            objective, x[train], y[train], sample_weights[train], class_weights, penalties
        )
        losses += objective.compute_loss(weights @ x[test].T + biases, y[test], class_weights) @ sample_weights[test]

    penalty = penalties[int(losses.argmin())]
    weights, biases = solve_regression(objective, x, y, sample_weights, class_weights, [penalty])
    head.out.load_state_dict({"weight": weights[0], "bias": biases[0, :, 0]})
    return penalty


def subtract_lowest_logit(head: ProbeHead) -> None:
    """Subtract most of the lowest grade's logit from every logit of `head`. No probability changes.

    Fitted logits sum to zero, so a middle grade's logit is constant along severity and its Grad-CAM omits the lesions.
    Relative to the lowest grade, it shows them.
    """
    head.out.load_state_dict({name: subtract_lowest_class(value) for name, value in head.out.state_dict().items()})


def subtract_lowest_class(values: Tensor, axis: int = 0) -> Tensor:
    """Apply `subtract_lowest_logit` to `values` that are linear in the logits, with the classes along `axis`."""
    return values - LOWEST_CLASS_WEIGHT * values.narrow(axis, 0, 1)


def solve_regression(
    objective: Objective, x: Tensor, y: Tensor, sample_weights: Tensor, class_weights: Tensor, penalties: list[Penalty]
) -> tuple[Tensor, Tensor]:
    """Return the optimal weights [P, K, D] and biases [P, K, 1] for features `x` [N, D] and encoded targets `y`.

    L-BFGS runs in the eigenbases of x'x and of each penalty, scaled to about unit curvature, so it needs few steps.
    """
    class_count, sample_weights = y.shape[1], sample_weights / sample_weights.sum()
    mean = sample_weights @ x
    x = x - mean
    variances, axes = (t.float() for t in torch.linalg.eigh(x.double().T @ (x * sample_weights[:, None]).double()))
    eigenvalues, contrasts = torch.linalg.eigh(torch.stack([penalty.to_matrix(class_count) for penalty in penalties]))
    curvature, eigenvalues = objective.curvature, eigenvalues[..., None]
    x, scales = x @ axes, (curvature * variances.clamp_min(0) + eigenvalues).rsqrt()
    weights, biases = (torch.zeros(shape, requires_grad=True) for shape in (scales.shape, eigenvalues.shape))
    optimizer = torch.optim.LBFGS(
        [weights, biases], max_iter=MAX_ITERATIONS, tolerance_change=1e-6, history_size=8, line_search_fn="strong_wolfe"
    )

    def compute_total_loss() -> Tensor:
        optimizer.zero_grad()
        rotated = weights * scales
        logits = torch.nn.functional.linear(contrasts @ rotated, x) + biases * curvature**-0.5
        data_loss = (objective.compute_loss(logits, y, class_weights) @ sample_weights).sum()
        loss = data_loss + (eigenvalues * rotated**2).sum() / 2
        loss.backward()
        return loss.detach()

    optimizer.step(compute_total_loss)
    solution = contrasts @ (weights.detach() * scales) @ axes.T
    return solution, biases.detach() * curvature**-0.5 - solution @ mean[:, None]
