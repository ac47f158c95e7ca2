from dataclasses import replace

import numpy as np
import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.explain.targets import find_predicted_index, resolve_target
from hrvrl_fast.spec import ClassifierSpec, Referral

GRADES = ClassifierSpec(("0", "1"), referral=Referral(("1",), 0.3, 0.9), display_names=("none", "moderate"))
NAMED = ClassifierSpec(("predicted", "referral"), referral=Referral(("referral",), 0.3, 0.9))


@pytest.mark.parametrize(
    ("classifier", "class_name", "expected"),
    [
        (GRADES, None, ("referral", "referral")),
        (GRADES, " Referral", ("referral", "referral")),
        (GRADES, "predicted", None),
        (GRADES, 1, ("class", "1")),
        (GRADES, "Moderate", ("class", "1")),
        (replace(GRADES, referral=None), None, None),
        (replace(GRADES, display_names=("none", "referral")), "referral", ("referral", "referral")),
        (NAMED, None, ("referral", "referral")),
        (NAMED, "referral", ("class", "referral")),
        (NAMED, "predicted", ("class", "predicted")),
        (ClassifierSpec(("age",), task="regression"), "age", ("value", "age")),
    ],
)
def test_class_name_selects_the_target(classifier, class_name, expected):
    target = resolve_target(classifier, class_name)
    assert (target and (target.outcome, target.name)) == expected


def test_an_unknown_target_is_refused_with_the_choices():
    with pytest.raises(HrvrlError, match="no class '7'; choose from '0', '1', or 'predicted' or 'referral'"):
        resolve_target(GRADES, "7")
    with pytest.raises(HrvrlError, match=r"no referral threshold; choose from '0', '1', or 'predicted'$"):
        resolve_target(replace(GRADES, referral=None), "referral")


@pytest.mark.parametrize(("probabilities", "expected"), [([0.6, 0.2], 1), ([0.6, 0.01], 0), ([0.99, 0.2], 0)])
def test_the_predicted_label_is_the_highest_relative_to_its_threshold(probabilities, expected):
    classifier = ClassifierSpec(("common", "rare"), task="multilabel", thresholds=(0.7, 0.1))
    assert find_predicted_index(classifier, np.array(probabilities)) == expected
