from dataclasses import replace

import pytest

from hrvrl_fast.explain.targets import Target
from hrvrl_fast.reports.wording import describe_decision, describe_evidence, describe_prediction, format_score
from hrvrl_fast.spec import ClassifierSpec, Referral

GRADES = ClassifierSpec(
    ("0", "1", "2"), referral=Referral(("1", "2"), 0.3, 0.9), display_names=("healthy", "moderate", "severe")
)
REFERRAL = Target(GRADES, None)


def test_a_referral_against_the_likeliest_class_is_justified():
    text = describe_decision(REFERRAL, [0.6, 0.3, 0.1])
    assert text.startswith(
        "This eye is referred because its referral score, the probability of moderate or severe, is 40%, which "
        "reaches the threshold of 30%. Although the likeliest single result is healthy,"
    )
    assert describe_decision(Target(GRADES, 0), [0.6, 0.3, 0.1]) == text
    assert "Although" not in describe_decision(REFERRAL, [0.1, 0.6, 0.3])


def test_a_score_just_below_the_threshold_is_not_rounded_to_it():
    text = describe_decision(Target(replace(GRADES, display_names=()), None), [0.7001, 0.2, 0.0999])
    assert "not referred" in text and "class 1 or 2, is 29.99%, which is below the threshold of 30.00%." in text


@pytest.mark.parametrize(
    ("score", "effects", "strength", "expected"),
    [
        (0.04, [0.01, 0.01, 0.01], 0, "so low that there is no evidence"),
        (0.2, [-0.1, -0.1, -0.1], 0, "No region raises the referral score"),
        (0.9, [-0.02, -0.02, -0.02], 0.9, "The map is that of the whole photograph"),
        (0.9, [-0.1, 0, 0.8], 0.9, "All of the evidence for referral comes from the background (the retina outside"),
        (0.9, [0.6, 0.1, 0.1], 0.9, "Most of the evidence for referral, 75%, comes from the arteries."),
        (0.9, [0.3, 0.4, 0.1], 0.9, "50% comes from the veins and 38% from the arteries."),
    ],
)
def test_the_evidence_is_described(score, effects, strength, expected):
    assert expected in describe_evidence(REFERRAL, [1 - score, score, 0], effects, strength)


def test_a_regression_is_described_in_its_units_with_signed_effects():
    target = Target(ClassifierSpec(("age",), task="regression", target_deviation=12.0), 0)
    assert describe_prediction(target.classifier, [48.04]) == "Predicted age: 48.0"
    text = describe_evidence(target, [48.04], [-10, 0.04, 3], 0.5)
    assert "55.0 for a black image. The arteries change that by -10.0, the veins by +0.0" in text
    assert format_score(Target(replace(target.classifier, target_deviation=0.15), 0), -0.31) == "-0.310"
