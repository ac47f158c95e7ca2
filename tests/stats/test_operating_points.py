import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_curve

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.stats.operating_points import ScoredSample


def create_sample(seed, count=200):
    rng = np.random.default_rng(seed)
    positive = rng.random(count) < 0.4
    return ScoredSample(expit(rng.normal(size=count) + positive).round(2), positive, np.arange(count))


@pytest.mark.parametrize("seed", range(5))
def test_curve_matches_sklearn(seed):
    sample = create_sample(seed)
    false_rates, true_rates, _ = roc_curve(sample.positive, sample.scores, drop_intermediate=False)
    np.testing.assert_allclose(sample.compute_curve(), [true_rates[::-1], 1 - false_rates[::-1]], atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_specificity_threshold_is_the_lowest_whose_lower_bound_meets_the_target(seed):
    sample = create_sample(seed)
    threshold, is_met = sample.fit_threshold("specificity", 0.8)
    controls, next_lower = sample.scores[~sample.positive], sample.scores[sample.scores < threshold].max()
    interval, lower = (
        stats.binomtest(int(np.sum(controls < value)), len(controls)).proportion_ci()
        for value in (threshold, next_lower)
    )
    specificity = sample.measure_threshold(threshold).specificity
    assert is_met
    assert lower.low < 0.8 <= interval.low
    assert (specificity["low"], specificity["high"]) == pytest.approx(interval)


def test_specificity_that_the_sample_cannot_show_is_rejected():
    with pytest.raises(HrvrlError, match="needs 368 patients who are not referable"):
        create_sample(0).fit_threshold("specificity", 0.99)
    with pytest.raises(HrvrlError, match="referring no photograph"):
        ScoredSample(np.full(99, 0.5), np.arange(99) < 9, np.arange(99)).fit_threshold("specificity", 0.9)
