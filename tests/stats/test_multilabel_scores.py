import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from hrvrl_fast.stats.bootstrap import draw_weights
from hrvrl_fast.stats.multilabel_scores import MultilabelScorer
from hrvrl_fast.stats.scores import MACRO_METRICS, Bootstrap
from tests.evaluation_cases import simulate_labels

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")


def compute_binary_metrics(truth, scores, decisions):
    if len(set(truth)) < 2:
        return None
    precision, sensitivity, f1, _ = metrics.precision_recall_fscore_support(truth, decisions, zero_division=0)
    return {
        "auroc": metrics.roc_auc_score(truth, scores),
        "aupr": metrics.average_precision_score(truth, scores),
        "sensitivity": sensitivity[1],
        "specificity": sensitivity[0],
        "precision": precision[1],
        "f1": f1[1],
        "accuracy": metrics.accuracy_score(truth, decisions),
        "kappa": metrics.cohen_kappa_score(truth, decisions),
    }


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 40), label_count=st.integers(1, 3), lane=st.integers(0, 5))
def test_metrics_of_a_resample_match_sklearn_on_the_known_labels(seed, count, label_count, lane):
    rng = np.random.default_rng(seed)
    targets, scores = simulate_labels(rng, count, label_count, missing_fraction=rng.random(label_count) * 0.7)
    scores, groups = scores.round(1), np.arange(count) // 2
    decisions, weights = scores >= rng.random(label_count), draw_weights(groups.max() + 1, seed, 0)
    actual = MultilabelScorer(targets, scores, decisions, groups).compute_metrics(weights)

    rows = np.repeat(np.arange(count), weights[groups, lane])
    known, arrays = ~np.isnan(targets[rows]), (targets[rows] == 1, scores[rows], decisions[rows])
    labels = [compute_binary_metrics(*(array[known[:, k], k] for array in arrays)) for k in range(label_count)]
    for index, expected in enumerate(labels):
        assert np.isnan(actual["class_auroc"][index, lane]) == (expected is None)
        for name, value in (expected or {}).items():
            assert np.nan_to_num(actual[f"class_{name}"][index, lane]) == pytest.approx(value)
    for name in MACRO_METRICS:
        values = [expected[name] for expected in labels if expected] or [np.nan]
        assert actual[f"{name}_macro"][lane] == pytest.approx(np.mean(values), nan_ok=True)
    if micro := compute_binary_metrics(*(array[known] for array in arrays)):
        for name in ("auroc", "aupr", "f1"):
            assert actual[f"{name}_micro"][lane] == pytest.approx(micro[name])


def test_perfect_sensitivity_has_the_exact_interval_and_an_unknown_label_is_undefined():
    targets = np.stack([[1] * 5 + [0] * 10 + [np.nan] * 5, np.full(20, np.nan)], 1)
    scorer = MultilabelScorer(targets, np.full((20, 2), 0.7), np.ones((20, 2), bool), np.arange(20))
    bootstrap = Bootstrap.from_scorer(scorer)
    assert bootstrap.summarize_class(0)["sensitivity"]["low"] == pytest.approx(
        stats.binomtest(5, 5).proportion_ci().low
    )
    assert {estimate["value"] for estimate in bootstrap.summarize_class(1).values()} == {None}
    assert bootstrap.summarize_overall()["auroc_macro"]["value"] == 0.5
