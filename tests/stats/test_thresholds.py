import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_curve

from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.operating_points import ScoredSample
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.stats.thresholds import decide_labels, fit_multilabel

SPEC = ClassifierSpec(("a", "b", "c"), task="multilabel")


@pytest.mark.parametrize("seed", range(10))
def test_youden_threshold_matches_the_maximum_of_the_roc_curve(seed):
    rng = np.random.default_rng(seed)
    positive = np.arange(60) < rng.integers(1, 59)
    scores = expit(rng.normal(size=60) + positive).round(rng.integers(1, 4))
    decisions = scores >= ScoredSample(scores, positive, np.arange(60)).fit_youden_threshold()
    false_rates, true_rates, _ = roc_curve(positive, scores)
    assert decisions[positive].mean() - decisions[~positive].mean() == pytest.approx(max(true_rates - false_rates))


def test_multilabel_fit_ignores_missing_labels_and_keeps_unfitted_decisions(caplog):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, (4000, 3))
    targets = np.where(rng.random(logits.shape) < 0.3, np.nan, rng.random(logits.shape) < expit(logits))
    targets[:, 2] = np.nan
    before = ClassifierSpec(SPEC.classes, task="multilabel", thresholds=(0.5, 0.5, 0.2))
    fitted = fit_multilabel(before, 3 * logits, targets, sensitivity=0.9)
    decisions = decide_labels(fitted, compute_outputs(fitted, 3 * logits))
    assert fitted.temperature == pytest.approx(3, rel=0.06)
    assert 0.9 < decisions[targets[:, 0] == 1, 0].mean() < 0.93
    assert decisions[:, 2].tolist() == (expit(3 * logits[:, 2]) >= 0.2).tolist()
    assert "No threshold was fitted for 'c'" in caplog.text
    # For calibrated probabilities, Youden's index is highest at the prevalence.
    assert fit_multilabel(SPEC, logits, targets).thresholds[0] == pytest.approx(np.nanmean(targets[:, 0]), abs=0.08)
