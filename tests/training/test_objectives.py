import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import mean_absolute_error, roc_auc_score

from hrvrl_fast.training.objectives import MultilabelObjective, RegressionObjective


@pytest.fixture
def flags():
    rng = np.random.default_rng(0)
    return np.where(rng.random((400, 3)) < 0.3, np.nan, rng.random((400, 3)) < [0.03, 0.3, 0.9])


def test_missing_labels_have_no_gradient_and_the_prevalence_minimises_the_weighted_smoothed_loss(flags):
    objective = MultilabelObjective(flags, 3)
    logits = torch.tensor(np.nanmean(flags, 0)).logit()[:, None].repeat(1, len(flags)).requires_grad_()
    targets = torch.from_numpy(objective.encode_targets(flags, smoothing=0.1))
    objective.compute_loss(logits, targets, objective.compute_class_weights(flags)).sum().backward()
    assert (logits.grad.T == 0).tolist() == np.isnan(flags).tolist()
    assert logits.grad.sum(1).tolist() == pytest.approx([0, 0, 0], abs=1e-4)


def test_multilabel_auroc_agrees_with_scikit_learn_and_skips_a_label_without_positives(flags):
    logits, objective = np.random.default_rng(1).normal(np.nan_to_num(flags)), MultilabelObjective(flags, 3)
    flags[:, 0] = 0
    is_known = ~np.isnan(flags)
    expected = np.mean([roc_auc_score(flags[is_known[:, k], k], logits[is_known[:, k], k]) for k in (1, 2)])
    assert objective.compute_metrics(logits, flags)["auroc"] == pytest.approx(expected)


def test_regression_metrics_agree_with_scipy_and_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.normal(60, 12, (100, 1))
    predictions, objective = rng.normal(targets, 5), RegressionObjective(targets, 1)
    errors = (predictions - targets) / targets.std()
    expected = {"loss": norm.nnlf(norm.fit(errors, floc=0), errors.ravel()) / 100}
    expected["mae"] = mean_absolute_error(targets, predictions)
    assert objective.compute_metrics(objective.encode_targets(predictions), targets) == pytest.approx(expected, 1e-5)
