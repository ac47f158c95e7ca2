import numpy as np
import pytest
from scipy import special

from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.outputs import compute_outputs

LOGITS = np.array([[-900.0, 0.3], [2.0, 900.0], [-1.0, 4.0]], np.float32)


@pytest.mark.parametrize(
    ("task", "expected"),
    [("classification", special.softmax(LOGITS / 2, 1)), ("multilabel", special.expit(LOGITS / 2))],
)
def test_probabilities_match_scipy(task, expected):
    classifier = ClassifierSpec(("a", "b"), temperature=2, task=task)
    np.testing.assert_allclose(compute_outputs(classifier, LOGITS), expected, atol=1e-7)


def test_regression_output_is_the_logit():
    outputs = compute_outputs(ClassifierSpec(("age",), task="regression"), LOGITS[:, :1])
    np.testing.assert_array_equal(outputs, LOGITS[:, :1])
