"""The referral decision: a threshold on the summed probability of the referable classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import Referral
from hrvrl_fast.stats import intervals
from hrvrl_fast.stats.intervals import Patients, estimate_proportion
from hrvrl_fast.stats.metrics import compute_placements
from hrvrl_fast.stats.operating_points import Criterion, ScoredSample, compute_min_case_count

MAX_INFERRED_CLASSES = 12


def get_referable_mask(classes: Sequence[str], referable: Sequence[str]) -> np.ndarray:
    """Return the mask [K] of the `classes` that are in `referable`. Raises `HrvrlError` for all or none of them."""
    mask = np.zeros(len(classes), bool)
    mask[[classes.index(name) for name in referable]] = True
    if mask.all() or not mask.any():
        raise HrvrlError(f"name some, but not all, of the classes as referable: {', '.join(classes)}")
    return mask


def compute_referral_scores(probabilities: np.ndarray, classes: Sequence[str], referable: Sequence[str]) -> np.ndarray:
    """Return the summed probability of the `referable` classes for `probabilities` [..., K]."""
    return np.asarray(probabilities, np.float64)[..., get_referable_mask(classes, referable)].sum(-1)


def decide_referral(probabilities: np.ndarray, classes: Sequence[str], referral: Referral) -> np.ndarray:
    """Return whether to refer each row of `probabilities` [..., K]. An ungraded row, which is NaN, is referred."""
    return ~(compute_referral_scores(probabilities, classes, referral.classes) < referral.threshold)


def compute_referral_auroc(
    probabilities: np.ndarray, targets: np.ndarray, classes: Sequence[str], referable: Sequence[str]
) -> float | None:
    """Return the AUROC of the referral scores of `probabilities` [n, K], or None if all `targets` are on one side."""
    scores = compute_referral_scores(probabilities, classes, referable)
    positive = get_referable_mask(classes, referable)[targets]
    return float(compute_placements(scores[positive], scores[~positive]).mean()) if 0 < positive.mean() < 1 else None


def fit_referral(
    probabilities: np.ndarray,
    targets: np.ndarray,
    classes: Sequence[str],
    referable: Sequence[str],
    target: float,
    patients: Patients = None,
    criterion: Criterion = "sensitivity",
) -> Referral:
    """Return the referral whose `criterion` has the value `target`, with its evidence on `probabilities` [n, K].

    Warns if there are too few referable cases for a target sensitivity. Under another criterion, `target_sensitivity`
    is the lower 95% bound of the sensitivity that results.
    """
    mask = get_referable_mask(classes, referable)
    scores, positive = compute_referral_scores(probabilities, classes, referable), mask[targets]
    sample = ScoredSample(scores, positive, intervals.factorize_patients(patients, len(scores)))
    threshold, is_met = sample.fit_threshold(criterion, target)
    point = sample.measure_threshold(threshold)
    evidence: dict[str, Any] = {
        "target_met": is_met,
        "referable": int(positive.sum()),
        "independent_cases": round(intervals.compute_effective_count(sample.groups[positive]), 1),
        "not_referable": int(np.sum(~positive)),
        "sensitivity": point.sensitivity["value"],
        "sensitivity_low": point.sensitivity["low"],
        "specificity": point.specificity["value"],
    }
    if criterion == "sensitivity":
        evidence["cases_needed"] = compute_min_case_count(target)
    else:
        evidence |= {"criterion": criterion, "target": target, "specificity_low": point.specificity["low"]}
    sensitivity = target if criterion == "sensitivity" else point.sensitivity["low"] or 0.0
    referral = Referral(tuple(name for name in classes if name in referable), threshold, sensitivity, evidence)
    (log.info if is_met else log.warning)("%s", describe_referral(referral))
    return referral


def get_criterion(referral: Referral) -> tuple[Criterion, float]:
    """Return the criterion by which the threshold of `referral` was chosen, and its target value."""
    evidence = referral.evidence
    return evidence.get("criterion", "sensitivity"), evidence.get("target", referral.target_sensitivity)


def describe_referral(referral: Referral) -> str:
    """Describe the threshold and its evidence for the log."""
    evidence, (criterion, target) = referral.evidence, get_criterion(referral)
    specificity = "undefined" if evidence["specificity"] is None else f"{evidence['specificity']:.3f}"
    if evidence["target_met"]:
        sensitivity_target = f", target {target:g}" if criterion == "sensitivity" else ""
        if criterion == "specificity":
            specificity += f" (lower bound {evidence['specificity_low']:.3f}, target {target:g})"
        return (
            f"Referral threshold {referral.threshold:.4g}: sensitivity {evidence['sensitivity']:.3f} on "
            f"{evidence['referable']:,} referable photographs (lower bound {evidence['sensitivity_low']:.3f}"
            f"{sensitivity_target}), specificity {specificity}."
        )
    outcome = "Every photograph will be referred."
    if referral.threshold > 0:
        outcome = (
            f"The threshold {referral.threshold:.4g} refers all of them, for a lower bound of "
            f"{evidence['sensitivity_low']:.3f}; its specificity is {specificity}."
        )
    return (
        f"Too few referable cases: --sensitivity {target:g} needs {evidence['cases_needed']} referable patients, "
        f"but the labelled set has an effective {evidence['independent_cases']:g}. {outcome} "
        "Refit on more labelled photographs with `hrvrl-fast calibrate`."
    )


def infer_referable(probabilities: np.ndarray, referred: np.ndarray) -> np.ndarray | None:
    """Return the mask of the only class set whose summed probability explains every decision, or None."""
    class_count = probabilities.shape[1]
    if class_count > MAX_INFERRED_CLASSES or referred.all() or not referred.any():
        return None
    masks = (np.arange(1, 2**class_count - 1)[:, None] >> np.arange(class_count) & 1).astype(bool)
    lowest_referred, highest_cleared = np.full(len(masks), np.inf), np.full(len(masks), -np.inf)
    for start in range(0, len(referred), 1000):  # the first rows rule out nearly every set
        scores, decisions = masks @ probabilities[start : start + 1000].T, referred[start : start + 1000]
        lowest_referred = np.minimum(lowest_referred, scores.min(1, where=decisions, initial=np.inf))
        highest_cleared = np.maximum(highest_cleared, scores.max(1, where=~decisions, initial=-np.inf))
        consistent = highest_cleared < lowest_referred + 1e-8  # the table's rounding
        masks, lowest_referred, highest_cleared = (
            masks[consistent],
            lowest_referred[consistent],
            highest_cleared[consistent],
        )
    return masks[0] if len(masks) == 1 else None


def compute_referral_metrics(referred: np.ndarray, referable: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Return the metrics of the decisions `referred` [n] against the truth `referable` [n], with exact intervals."""
    correct = referred == referable
    denominators = {"sensitivity": referable, "specificity": ~referable, "ppv": referred, "npv": ~referred}
    metrics = {name: estimate_proportion(correct[rows], groups[rows]) for name, rows in denominators.items()}
    return {**metrics, "referable": int(referable.sum()), "missed": int(np.sum(referable & ~referred))}
