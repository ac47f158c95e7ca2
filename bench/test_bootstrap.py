"""1,000 bootstrap resamples. hrvrl-fast computes every metric, also per class; the peers only AUROC and AUPR."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from bench.harness import Benchmark
from hrvrl_fast.stats.bootstrap import RESAMPLES
from hrvrl_fast.stats.calibration import softmax
from hrvrl_fast.stats.scores import Bootstrap

MESSIDOR_2_TEST_GRADES = (306, 81, 105, 23, 11)


def bootstrap_with_scikit_learn(truth, probabilities):
    rng = np.random.default_rng(0)
    areas = []
    for _ in range(RESAMPLES):
        rows = rng.integers(len(truth), size=len(truth))
        areas.append([area(truth[rows], probabilities[rows]) for area in (roc_auc_score, average_precision_score)])
    return np.nanpercentile(areas, [2.5, 97.5], axis=0)


def bootstrap_with_numpy(truth, probabilities):
    """Evaluate all resamples at once, as weights on one sort of the scores. Assumes that no scores are tied."""
    count = len(truth)
    draws = np.random.default_rng(0).integers(count, size=(count, RESAMPLES)) * RESAMPLES + np.arange(RESAMPLES)
    weights = np.bincount(draws.ravel(), minlength=draws.size).reshape(count, RESAMPLES).astype(np.float32)
    areas = []
    for positive, scores in zip(truth.T, probabilities.T, strict=True):
        order = np.argsort(-scores)
        ranks, positive_weights = weights[order].cumsum(0)[positive[order]], weights[order[positive[order]]]
        tp = positive_weights.cumsum(0)
        with np.errstate(invalid="ignore"):
            auroc = 1 - (positive_weights * (ranks - tp)).sum(0) / (tp[-1] * (count - tp[-1]))
            areas.append([auroc, (positive_weights * tp / np.maximum(ranks, 1)).sum(0) / tp[-1]])
    return np.nanpercentile(np.nanmean(areas, 0), [2.5, 97.5], axis=1)


@pytest.mark.parametrize("scale", [1, 40])
def test_bootstrap(run_benchmark, scale):
    targets = np.repeat(np.arange(5), np.multiply(MESSIDOR_2_TEST_GRADES, scale))
    truth = targets[:, None] == np.arange(5)
    probabilities = softmax(2 * truth + np.random.default_rng(0).normal(size=truth.shape))
    ours = Bootstrap.from_sample(targets, probabilities).summarize_overall()
    intervals = [[ours[name][end] for name in ("auroc_macro", "aupr_macro")] for end in ("low", "high")]
    np.testing.assert_allclose(intervals, bootstrap_with_numpy(truth, probabilities), atol=0.015)

    peers = {"NumPy, sorted once": lambda: bootstrap_with_numpy(truth, probabilities)}
    if scale == 1:
        peers["scikit-learn loop"] = lambda: bootstrap_with_scikit_learn(truth, probabilities)
    job = f"Bootstrap, {len(targets):,} rows of 5 classes"
    run_benchmark(
        Benchmark(
            job,
            {"ours": lambda: Bootstrap.from_sample(targets, probabilities).summarize_overall()},
            peers,
            targets={"scikit-learn loop": 50},
            rounds=3,
        )
    )
