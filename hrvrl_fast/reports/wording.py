"""The sentences that state one photograph's decision and its evidence."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from hrvrl_fast.explain.shapley import compute_positive_shares
from hrvrl_fast.explain.targets import Target
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.referral import compute_referral_scores, decide_referral
from hrvrl_fast.stats.thresholds import decide_labels

Values = Sequence[float] | np.ndarray

REGION_PHRASES = "the arteries", "the veins", "the background (the retina outside the vessels, where lesions lie)"
MAJORITY_SHARE = 0.6


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage that is never rounded to 0% or 100%."""
    return ">99%" if 0.995 <= fraction < 1 else "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def format_score(target: Target, score: float, sign: str = "") -> str:
    """Format a score of `target`, or with the `sign` "+" a difference of scores."""
    if target.outcome == "value":  # three significant digits of the standard deviation
        digit_count = max(2 - int(np.floor(np.log10(target.classifier.target_deviation))), 0)
        return f"{score:{sign}z,.{digit_count}f}"
    return f"{100 * score:+z.1f} points" if sign else format_percent(score)


def _join_words(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _format_class(classifier: ClassifierSpec, name: str) -> str:
    return classifier.get_display_name(name) if classifier.display_names else f"class {name}"


def format_subject(target: Target) -> str:
    """Name `target` for use after "evidence for"."""
    return _format_class(target.classifier, target.name) if target.outcome == "class" else target.display_name


def format_score_name(target: Target) -> str:
    """Name the score of `target` for use after "the"."""
    if target.outcome == "referral":
        return "referral score"
    return f"{'predicted' if target.outcome == 'value' else 'probability of'} {format_subject(target)}"


def _format_comparison(score: float, threshold: float) -> str:
    """Compare `score` with `threshold`, with as many decimals as it takes to tell them apart."""
    pairs = [(format_percent(score), format_percent(threshold))]
    pairs += [(f"{score:.{count}%}", f"{threshold:.{count}%}") for count in (1, 2, 3)]
    left, right = next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])
    return f"{left}, which {'is below' if score < threshold else 'reaches'} the threshold of {right}"


def describe_prediction(classifier: ClassifierSpec, outputs: Values) -> str:
    """State the prediction for `outputs` [K], without a full stop."""
    if classifier.task == "regression":
        target = Target(classifier, 0)
        return f"Predicted {target.display_name}: {format_score(target, outputs[0])}"
    if classifier.task == "multilabel":
        names = compress(classifier.display_names or classifier.classes, decide_labels(classifier, np.asarray(outputs)))
        return f"Predicted labels: {', '.join(names) or 'none'}"
    name = _format_class(classifier, classifier.classes[np.argmax(outputs)])
    return f"Predicted {name}, with probability {format_percent(max(outputs))}"


def describe_decision(target: Target, outputs: Values) -> str:
    """State why the eye with `outputs` [K] is referred or not, or how the label `target` is decided. May be empty."""
    classifier, probabilities = target.classifier, np.asarray(outputs)
    if not (referral := classifier.referral):
        if target.threshold is None:
            return ""
        comparison = _format_comparison(float(target.compute_scores(probabilities)), target.threshold)
        return f"The {format_score_name(target)} is {comparison}."
    score = float(compute_referral_scores(probabilities, classifier.classes, referral.classes))
    is_referred = bool(decide_referral(probabilities, classifier.classes, referral))
    names = _join_words([classifier.get_display_name(name) for name in referral.classes], "or")
    text = (
        f"This eye is {'' if is_referred else 'not '}referred because its referral score, the probability of "
        f"{'' if classifier.display_names else 'class '}{names}, is {_format_comparison(score, referral.threshold)}."
    )
    if is_referred and (likeliest := classifier.classes[probabilities.argmax()]) not in referral.classes:
        text += (
            f" Although the likeliest single result is {_format_class(classifier, likeliest)}, the threshold is set to "
            f"find {format_percent(referral.target_sensitivity)} of referable eyes, and so includes doubtful ones."
        )
    return text


def describe_evidence(target: Target, outputs: Values, effects: Values, strength: float) -> str:
    """State in which regions the evidence for `target` lies, given their Shapley values `effects` [3], or why none."""
    score, score_name = float(target.compute_scores(np.asarray(outputs))), format_score_name(target)
    if target.outcome == "value":
        artery, vein, background = (format_score(target, effect, "+") for effect in effects)
        return (
            f"The model predicts {format_score(target, score - sum(effects))} for a black image. The arteries change "
            f"that by {artery}, the veins by {vein}, and {REGION_PHRASES[-1]} by {background}."
        )
    if target.threshold is not None and not target.compute_strength(score):
        return f"The {score_name} is so low that there is no evidence to mark."
    if not strength:
        return f"No region raises the {score_name}, so nothing is marked."
    shares = compute_positive_shares(np.asarray(effects))
    if not shares.any():
        return (
            f"The model gives images with blacked-out regions an even higher {score_name}, so the evidence cannot be "
            "divided among the regions. The map is that of the whole photograph."
        )
    first, second = np.argsort(-shares, kind="stable")[:2]
    evidence = f"evidence for {format_subject(target)}"
    if not shares[second]:
        return f"All of the {evidence} comes from {REGION_PHRASES[first]}."
    if shares[first] >= MAJORITY_SHARE:
        return f"Most of the {evidence}, {format_percent(shares[first])}, comes from {REGION_PHRASES[first]}."
    return (
        f"Of the {evidence}, {format_percent(shares[first])} comes from {REGION_PHRASES[first]} and "
        f"{format_percent(shares[second])} from {REGION_PHRASES[second]}."
    )
