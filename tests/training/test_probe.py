import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from hrvrl_fast.models.heads import ProbeHead
from hrvrl_fast.training.objectives import ClassificationObjective, MultilabelObjective, RegressionObjective
from hrvrl_fast.training.probe import (
    Penalty,
    ProbeExamples,
    fit_probe,
    solve_regression,
    subtract_lowest_logit,
)


def draw_embeddings(targets, centers, seed=0):
    """Imitate an encoder: a large common component, and differences of 1%."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(len(targets), centers.shape[1]))
    return (np.linspace(-5, 5, centers.shape[1]) + 0.03 * (centers[targets] + noise)).astype(np.float32)


def fit_head(targets, centers):
    head, count = ProbeHead(centers.shape[1], len(centers)), len(targets)
    examples = ProbeExamples(
        draw_embeddings(targets, centers), targets, np.arange(count), np.ones(count, bool), np.ones(count)
    )
    return head, fit_probe(head, examples, 0)


def test_the_solver_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 12)) @ rng.normal(size=(12, 12)) + 3
    targets, sample_weights = (x[:, :4] + rng.gumbel(size=(200, 4))).argmax(1), rng.uniform(0.5, 2, 200)
    tensors = torch.tensor(x).float(), torch.eye(4)[targets], torch.tensor(sample_weights).float(), torch.ones(4)
    weights, biases = solve_regression(
        ClassificationObjective(targets, 4), *tensors, [Penalty(0.3, 0), Penalty(0.01, 0)]
    )
    for strength, weight, bias in zip((0.3, 0.01), weights, biases, strict=True):
        oracle = LogisticRegression(alpha=strength * sample_weights.sum(), tol=1e-8, max_iter=2000).fit(
            x, targets, sample_weights
        )
        assert (tensors[0] @ weight.T + bias.T).softmax(1).numpy() == pytest.approx(oracle.predict_proba(x), abs=0.005)


def test_cross_validation_distinguishes_grades_from_separate_diagnoses():
    targets, rng = np.arange(150) % 5, np.random.default_rng(1)
    assert fit_head(targets, np.outer(np.arange(5), rng.normal(0, 0.25, 48)))[1].order > 0
    assert fit_head(targets, rng.normal(0, 0.5, (5, 48)))[1].order == 0


def test_subtracting_the_lowest_logit_makes_middle_logits_monotonic_and_keeps_probabilities():
    targets, severity = np.arange(150) % 5, np.random.default_rng(1).normal(0, 0.5, 48)
    centers = np.outer(np.arange(5), severity)
    head, x = fit_head(targets, centers)[0], torch.from_numpy(draw_embeddings(targets, centers))
    before = head(x)
    subtract_lowest_logit(head)
    torch.testing.assert_close(head(x).softmax(1), before.softmax(1))
    slope_before, slope_after = (np.polyfit(targets, logits[:, 2].detach(), 1)[0] for logits in (before, head(x)))
    assert slope_after > 10 * abs(slope_before)


def test_a_rare_class_has_a_higher_weight_and_unbiased_probabilities():
    targets, centers = (np.arange(3000) % 20 == 0).astype(int), np.outer([0, 1], np.resize([0.4, -0.4], 16))
    weights = ClassificationObjective(targets, 2).compute_class_weights(targets)
    assert weights[1] / weights[0] == pytest.approx(19**0.5)
    head, _ = fit_head(targets, centers)
    probabilities = head(torch.from_numpy(draw_embeddings(targets, centers, seed=1))).softmax(1)
    assert probabilities[:, 1].mean().item() == pytest.approx(0.05, abs=0.007)


def test_one_photograph_of_each_class_is_enough_to_fit():
    targets, centers = np.arange(3), 3 * np.eye(3, 16)
    head, _ = fit_head(targets, centers)
    assert head(torch.from_numpy(draw_embeddings(targets, centers))).argmax(1).tolist() == [0, 1, 2]


def solve_unweighted(objective, x, targets, strength):
    y, class_weights = objective.encode_targets(targets), torch.ones_like(objective.compute_class_weights(targets))
    tensors = torch.tensor(x).float(), torch.from_numpy(y), torch.ones(len(x)), class_weights
    weights, biases = solve_regression(objective, *tensors, [Penalty(strength, 0)])
    layer = torch.nn.Linear(x.shape[1], targets.shape[1]).requires_grad_(False)
    layer.load_state_dict({"weight": weights[0], "bias": biases[0, :, 0]})
    objective.restore_units(layer)
    return layer(tensors[0])


def test_regression_agrees_with_scikit_learn_in_the_units_of_the_labels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 12)) @ rng.normal(size=(12, 12)) + 3
    targets = 5000 + 300 * (x[:, :1] + rng.normal(size=(200, 1)))
    actual = solve_unweighted(RegressionObjective(targets, 1), x, targets, 0.3)
    assert actual[:, 0].numpy() == pytest.approx(Ridge(0.3 * 200).fit(x, targets[:, 0]).predict(x), abs=1)


def test_multilabel_agrees_with_scikit_learn_on_the_known_rows_of_each_label():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 12)) @ rng.normal(size=(12, 12))
    targets = np.where(rng.random((200, 3)) < [0, 0.3, 0.6], np.nan, x[:, :3] + rng.logistic(size=(200, 3)) > 1)
    probabilities = solve_unweighted(MultilabelObjective(targets, 3), x, targets, 0.1).sigmoid().numpy()
    for actual, labels in zip(probabilities.T, targets.T, strict=True):
        is_known = ~np.isnan(labels)
        oracle = LogisticRegression(alpha=0.1 * 200, tol=1e-8, max_iter=2000).fit(x[is_known], labels[is_known])
        assert actual == pytest.approx(oracle.predict_proba(x)[:, 1], abs=0.005)
