"""Metrics against scikit-learn and SciPy, and intervals against simulated truth."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from hrvrl_fast.stats.bootstrap import LANES, draw_weights
from hrvrl_fast.stats.intervals import estimate_proportion, factorize_patients
from hrvrl_fast.stats.metrics import compute_macro_auroc, run_delong_test
from hrvrl_fast.stats.scores import Bootstrap, ClassificationScorer
from tests.evaluation_cases import simulate_posterior, simulate_predictions

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")


def compute_overall_metrics(*sample):
    return Bootstrap.from_sample(*sample).summarize_overall()


@st.composite
def draw_tied_sample(draw):
    """Few distinct scores, classes that may be missing, and patients of several photographs."""
    classes, count = draw(st.integers(2, 4)), draw(st.integers(1, 30))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    votes = draw(st.sampled_from([1, 3, 7, 997]))  # no proportion of these falls on the edge of a bin
    probabilities = rng.multinomial(votes, rng.dirichlet(np.ones(classes), count)) / votes
    targets = rng.choice(classes, count, p=rng.dirichlet(np.ones(classes)))
    return targets, probabilities, factorize_patients(rng.integers(count, size=count), count)


def compute_calibration_error(outcomes, confidences):
    observed, mean = calibration_curve(outcomes, confidences, pos_label=True, n_bins=10)
    counts = np.histogram(confidences, 10, (0, 1))[0]
    return np.average(np.abs(observed - mean), weights=counts[counts > 0])


def compute_sklearn_metrics(targets, probabilities):
    classes, present, predicted = np.arange(probabilities.shape[1]), np.unique(targets), probabilities.argmax(1)
    truth = targets[:, None] == classes
    per_class = {}
    for name, area in [("auroc", metrics.roc_auc_score), ("aupr", metrics.average_precision_score)]:
        per_class[name] = [
            area(t, p) if 0 < t.mean() < 1 else np.nan for t, p in zip(truth.T, probabilities.T, strict=True)
        ]
    proportions = metrics.precision_recall_fscore_support(targets, predicted, labels=classes, zero_division=np.nan)
    per_class["precision"], per_class["sensitivity"], per_class["f1"], _ = proportions
    (tn, fp), (_, tp) = metrics.multilabel_confusion_matrix(targets, predicted, labels=classes).transpose(1, 2, 0)
    per_class["specificity"], per_class["accuracy"] = tn / np.where(tn + fp, tn + fp, np.nan), (tn + tp) / len(targets)
    per_class["kappa"] = [metrics.cohen_kappa_score(targets == k, predicted == k) for k in classes]
    per_class["calibration_error"] = [compute_calibration_error(truth[:, k], probabilities[:, k]) for k in classes]
    macro = metrics.precision_recall_fscore_support(
        targets, predicted, labels=present, average="macro", zero_division=0
    )
    return {
        **{f"class_{name}": values for name, values in per_class.items()},
        **{f"{name}_macro": np.mean(np.array(per_class[name])[present]) for name in ("auroc", "aupr", "specificity")},
        **dict(zip(["precision_macro", "sensitivity_macro", "f1_macro"], macro, strict=False)),
        "auroc_micro": metrics.roc_auc_score(truth, probabilities, average="micro"),
        "aupr_micro": metrics.average_precision_score(truth, probabilities, average="micro"),
        "accuracy": metrics.accuracy_score(targets, predicted),
        "kappa_quadratic": metrics.cohen_kappa_score(targets, predicted, labels=classes, weights="quadratic"),
        "calibration_error": compute_calibration_error(predicted == targets, probabilities.max(1)),
    }


@settings(max_examples=60)
@given(draw_tied_sample(), st.integers(1, LANES - 1))
def test_sample_and_resample_metrics_match_scikit_learn(sample, resampled):
    targets, probabilities, groups = sample
    weights = draw_weights(groups.max() + 1, 0, 0)
    actual_metrics = ClassificationScorer(targets, probabilities, groups).compute_metrics(weights)
    np.testing.assert_allclose(compute_macro_auroc(targets, probabilities), actual_metrics["auroc_macro"][0])
    for lane, rows in [(0, slice(None)), (resampled, np.repeat(np.arange(len(groups)), weights[groups, resampled]))]:
        for name, expected in compute_sklearn_metrics(targets[rows], probabilities[rows]).items():
            np.testing.assert_allclose(actual_metrics[name][..., lane], expected, atol=1e-12, err_msg=name)


def test_roc_curve_area_matches_scikit_learn():
    targets, probabilities = simulate_predictions(np.random.default_rng(0), 200, classes=2)
    probabilities = probabilities.round(1)
    fp, tp = ClassificationScorer(targets, probabilities, np.arange(200)).rankings[1].compute_curve()
    area = metrics.auc(np.append(0, fp / fp[-1]), np.append(0, tp / tp[-1]))
    assert area == pytest.approx(metrics.roc_auc_score(targets, probabilities[:, 1]))


def test_resamples_are_independent_multinomial_draws():
    weights = np.hstack([draw_weights(500, 3, block) for block in range(1, 9)])
    assert (weights.sum(0) == 500).all()
    assert len(np.unique(weights, axis=1).T) == 8 * LANES
    assert stats.chisquare(weights.sum(1)).pvalue > 0.01
    np.testing.assert_allclose(
        np.bincount(weights.ravel())[:5] / weights.size, stats.binom.pmf(range(5), 500, 1 / 500), atol=0.003
    )


def test_intervals_agree_with_scipy():
    targets, probabilities = simulate_predictions(np.random.default_rng(1), 150)
    actual = compute_overall_metrics(targets, probabilities)["auroc_macro"]
    expected = stats.bootstrap(
        [np.arange(150)],
        lambda rows: compute_macro_auroc(targets[rows], probabilities[rows]),
        n_resamples=2000,
        method="percentile",
        rng=0,
    )
    np.testing.assert_allclose([actual["low"], actual["high"]], expected.confidence_interval, atol=0.008)
    proportion = estimate_proportion(np.arange(40) < 31, np.arange(40))
    np.testing.assert_allclose([proportion["low"], proportion["high"]], stats.binomtest(31, 40).proportion_ci())


def test_proportion_of_one_gets_the_exact_interval():
    targets = np.repeat([0, 1], [20, 5])
    actual = Bootstrap.from_sample(targets, np.eye(3)[targets])
    assert actual.summarize_class(1)["sensitivity"]["low"] == pytest.approx(stats.binomtest(5, 5).proportion_ci().low)
    assert actual.summarize_class(2)["auroc"] == {"value": None, "low": None, "high": None}
    assert compute_overall_metrics(targets, np.eye(2)[targets], ["one"] * 25)["accuracy"] == {
        "value": 1,
        "low": None,
        "high": None,
    }


def is_covered(actual, truth):
    return actual["low"] <= truth <= actual["high"]


def simulate_two_eyes(rng, targets, classes):
    """Probabilities for two photographs of each patient, which nearly always agree."""
    first = simulate_posterior(rng, targets, classes)
    second = np.where(rng.random((len(targets), 1)) < 0.9, first, simulate_posterior(rng, targets, classes))
    return np.vstack([first, second])


def test_interval_coverage_is_95_percent():
    rng = np.random.default_rng(2)
    targets, probabilities = simulate_predictions(rng, 300_000)
    population = ClassificationScorer(targets, probabilities, np.zeros(len(targets), int)).compute_metrics(
        np.ones((1, LANES), np.uint8)
    )
    truth = {
        name: population[name][0]
        for name in ("auroc_macro", "auroc_micro", "aupr_micro", "accuracy", "f1_macro", "kappa_quadratic")
    }
    assert truth["auroc_micro"] > stats.norm.cdf(1.5 / np.sqrt(2))  # the area of one logit alone
    by_patient, by_photograph, calibration = [], [], []
    for _ in range(600):
        targets = rng.integers(3, size=150)
        sample = np.tile(targets, 2), simulate_two_eyes(rng, targets, 3)
        actual = compute_overall_metrics(*sample, np.tile(np.arange(150), 2))
        by_patient.append([is_covered(actual[name], value) for name, value in truth.items()])
        calibration.append(is_covered(actual["calibration_error"], 0))
        if len(by_photograph) < 80:
            by_photograph.append(is_covered(compute_overall_metrics(*sample)["accuracy"], truth["accuracy"]))
    np.testing.assert_allclose(np.mean(by_patient, 0), 0.95, atol=0.035)
    assert np.mean(calibration) > 0.9
    assert np.mean(by_photograph) < 0.9


def test_comparison_false_positive_rate_is_5_percent():
    rng = np.random.default_rng(3)
    patients, by_bootstrap, by_delong = np.tile(np.arange(100), 2), [], []
    for trial in range(1500):
        truth = rng.integers(2, size=100)
        targets, first, second = np.tile(truth, 2), simulate_two_eyes(rng, truth, 2), simulate_two_eyes(rng, truth, 2)
        by_delong.append(run_delong_test(targets == 1, first[:, 1], second[:, 1], patients)["p"] < 0.05)
        if trial < 250:
            difference = Bootstrap.from_sample(targets, first, patients).estimate_difference(
                Bootstrap.from_sample(targets, second, patients)
            )
            by_bootstrap.append(not is_covered(difference["auroc_macro"], 0))
    assert np.mean(by_delong) == pytest.approx(0.05, abs=0.015)
    assert np.mean(by_bootstrap) == pytest.approx(0.05, abs=0.03)


def test_delong_equals_its_definition():
    rng = np.random.default_rng(4)
    positive = np.arange(60) < 25
    scores = (rng.normal(size=60) + rng.normal(size=(2, 60)) + [[1.5], [0.7]] * positive).round()
    comparisons = (np.sign(scores[:, positive, None] - scores[:, None, ~positive]) + 1) / 2
    covariance = np.cov(comparisons.mean(2)) / 25 + np.cov(comparisons.mean(1)) / 35
    error = np.sqrt([1, -1] @ covariance @ [1, -1])
    difference = metrics.roc_auc_score(positive, scores[0]) - metrics.roc_auc_score(positive, scores[1])
    actual = run_delong_test(positive, *scores, np.arange(60))
    assert actual["p"] == pytest.approx(2 * stats.norm.sf(abs(difference) / error))
    assert (actual["low"], actual["high"]) == pytest.approx(stats.norm.interval(0.95, difference, error))
    assert run_delong_test(positive, scores[0], scores[0], np.arange(60))["p"] == 1


def test_peak_memory_is_independent_of_the_resample_count():
    """1,000 resamples as indices would take 8,000 bytes a row."""
    sample = simulate_predictions(np.random.default_rng(5), 50_000)
    compute_overall_metrics(*simulate_predictions(np.random.default_rng(5), 10))
    tracemalloc.start()
    compute_overall_metrics(*sample)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 800 * 50_000
