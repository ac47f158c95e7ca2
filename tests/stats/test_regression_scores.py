import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyRegressor

from hrvrl_fast.stats.bootstrap import draw_weights
from hrvrl_fast.stats.regression_scores import RegressionScorer
from hrvrl_fast.stats.scores import Bootstrap


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    patient_count=st.integers(1, 30),
    lane=st.integers(0, 63),
    scale=st.sampled_from([1e-4, 1, 1e4]),
    offset=st.sampled_from([0, -1e5]),
)
def test_metrics_of_a_resample_match_sklearn_and_scipy(seed, patient_count, lane, scale, offset):
    rng, groups = np.random.default_rng(seed), np.arange(2 * patient_count) // 2
    targets = scale * (offset + rng.normal(size=len(groups)))
    predictions = targets + scale * rng.normal(0.3, 0.5, len(groups))
    weights = draw_weights(patient_count, seed, 0)
    actual = RegressionScorer(targets, predictions, groups).compute_metrics(weights)

    baseline = DummyRegressor().fit(groups[:, None], targets).predict(groups[:, None])
    truth, values, baseline = (np.repeat(array, weights[groups, lane]) for array in (targets, predictions, baseline))
    errors = stats.describe(values - truth)
    expected = {
        "mae": metrics.mean_absolute_error(truth, values),
        "rmse": metrics.root_mean_squared_error(truth, values),
        "r2": metrics.r2_score(truth, values),
        "correlation": stats.pearsonr(truth, values).statistic,
        "bias": errors.mean,
        "agreement_low": errors.mean - 1.96 * np.sqrt(errors.variance),
        "agreement_high": errors.mean + 1.96 * np.sqrt(errors.variance),
        "baseline_mae": metrics.mean_absolute_error(truth, baseline),
        "baseline_rmse": metrics.root_mean_squared_error(truth, baseline),
    }
    assert {name: values[lane] for name, values in actual.items()} == pytest.approx(expected, rel=1e-6)


def test_interval_matches_the_scipy_bootstrap_of_patients():
    rng = np.random.default_rng(0)
    errors, targets = rng.normal(size=200), rng.normal(size=800)
    scorer = RegressionScorer(targets, targets + np.repeat(errors, 4), np.arange(800) // 4)
    actual = Bootstrap.from_scorer(scorer).summarize_overall()["mae"]
    expected = stats.bootstrap([np.abs(errors)], np.mean, method="percentile", rng=rng).confidence_interval
    assert (actual["low"], actual["high"]) == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize("count", [1, 7])
def test_constant_labels_leave_r2_and_the_correlation_undefined(count):
    scorer = RegressionScorer(np.full(count, 0.1), np.arange(count) + 1.1, np.arange(count))
    actual = Bootstrap.from_scorer(scorer).summarize_overall()
    assert (actual["r2"]["value"], actual["correlation"]["value"]) == (None, None)
    assert actual["mae"]["value"] == pytest.approx((count + 1) / 2)
    assert (actual["agreement_low"]["value"] is None) == (count == 1)
