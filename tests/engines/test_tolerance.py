import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

from hrvrl_fast.engines.tolerance import find_metric_violation, find_violation
from hrvrl_fast.spec import ClassifierSpec, ModelSpec

CLASSIFIER, ENCODER = ModelSpec("atto", ClassifierSpec(("a", "b"))), ModelSpec("atto")


def check_logits(logits, error, sample):
    expected = np.tile(np.float32(logits), (8, 1))
    actual = expected.copy()
    actual[0, 0] += error
    return find_violation({"logits": actual}, {"logits": expected}, CLASSIFIER, "bf16", sample)


@pytest.mark.parametrize("sample", ["photographs", "drawings", "spot check"])
def test_probability_error_is_limited(sample):
    assert check_logits([0, 0], 0.06, sample) is None  # moves a probability by 0.015
    assert "largest error in a probability" in check_logits([0, 0], 0.14, sample)
    assert "nan" in check_logits([0, 0], np.nan, sample)


def test_sample_has_a_margin_that_a_spot_check_lacks():
    assert check_logits([0, 0], 0.1, "photographs") and not check_logits([0, 0], 0.1, "spot check")


def test_saturated_probabilities_do_not_hide_an_error():
    assert "borderline" in check_logits([20, 0], 0.14, "photographs")


def test_embeddings_without_a_classifier_are_judged_against_their_spread():
    expected = 100 + np.random.default_rng(0).normal(0, 2, (8, 16))
    small, large = (
        find_violation({"embedding": expected + error}, {"embedding": expected}, ENCODER, "bf16", "photographs")
        for error in (0.02, 0.2)
    )
    assert small is None and "spread" in large


def check_task(classifier, logits, error, precision="fp16", sample="photographs"):
    expected = np.tile(np.float32(logits), (8, 1))
    return find_violation(
        {"logits": expected + np.float32(error)}, {"logits": expected}, ModelSpec("atto", classifier), precision, sample
    )


@pytest.mark.parametrize("deviation", [0.01, 12, 5000])
def test_regression_error_is_relative_to_the_deviation_of_the_target(deviation):
    classifier = ClassifierSpec(("age",), task="regression", target_deviation=deviation)
    assert check_task(classifier, [5 * deviation], 0.003 * deviation) is None
    assert "mean error in a value" in check_task(classifier, [5 * deviation], 0.005 * deviation)
    assert check_task(classifier, [0], 0.029 * deviation, sample="spot check") is None
    assert "largest error in a value" in check_task(classifier, [0], 0.031 * deviation, sample="spot check")
    assert check_task(classifier, [0], 0.003 * deviation, "fp32")


def test_multilabel_error_is_detected_even_if_all_labels_share_it_and_are_saturated():
    classifier = ClassifierSpec(("a", "b"), task="multilabel")
    assert check_task(CLASSIFIER.classifier, [0, 0], 0.5) is None  # a softmax cancels it
    assert "largest error in a probability" in check_task(classifier, [0, 0], 0.5)
    assert "borderline" in check_task(classifier, [20, -20], 0.14)
    assert check_task(classifier, [20, -20], 0.1) is None


def test_fp32_self_check_allows_another_summation_order_under_a_sharp_head():
    assert check_task(CLASSIFIER.classifier, [0, 0], [0.001, 0], "fp32", "drawings") is None
    assert check_task(CLASSIFIER.classifier, [0, 0], [0.001, 0], "fp32", "photographs")
    assert check_task(CLASSIFIER.classifier, [0, 0], [0.01, 0], "fp32", "drawings")


def test_region_bits_may_differ_in_few_pixels():
    vessels, expected = np.zeros((1, 3, 4, 4)), np.full((1, 100, 100), 4, np.uint8)

    def check_regions(row_count):
        actual = np.where(np.arange(100) < row_count, 1, expected).astype(np.uint8)
        pair = ({"vessels": vessels, "region_bits": bits} for bits in (actual, expected))
        return find_violation(*pair, ENCODER, "fp16", "drawings")

    assert check_regions(1) is None and "another region is 0.03" in check_regions(3)


def test_change_of_each_task_metric_matches_scikit_learn():
    random = np.random.default_rng(0)
    expected, actual = random.normal(size=(2, 40, 3))
    targets = (random.random((40, 3)) < 0.4).astype(float)
    targets[:10, 0], targets[:, 2] = np.nan, 0  # missing labels, and a label that has no AUROC

    def check_metric(classifier, targets, change):
        pair = [{"logits": logits[:, : len(classifier.classes)]} for logits in (actual, expected)]
        assert f"is {abs(change):.2g}," in find_metric_violation(*pair, classifier, targets)
        assert find_metric_violation(pair[0], pair[0], classifier, targets) is None

    def compute_auroc(logits):
        return (roc_auc_score(targets[10:, 0], logits[10:, 0]) + roc_auc_score(targets[:, 1], logits[:, 1])) / 2

    check_metric(
        ClassifierSpec(tuple("abc"), task="multilabel"), targets, compute_auroc(actual) - compute_auroc(expected)
    )
    errors = [mean_absolute_error(targets[10:, 0], logits[10:, 0]) / 0.5 for logits in (actual, expected)]
    check_metric(ClassifierSpec(("a",), task="regression", target_deviation=0.5), targets[:, :1], errors[0] - errors[1])
