"""The decisions of a multilabel model: one temperature, and a threshold for each label."""

from dataclasses import replace

import numpy as np

from hrvrl_fast.errors import format_names
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.calibration import fit_temperature, recover_logits
from hrvrl_fast.stats.intervals import Patients, factorize_patients
from hrvrl_fast.stats.operating_points import ScoredSample, compute_min_case_count
from hrvrl_fast.stats.outputs import compute_outputs

DEFAULT_THRESHOLD = 0.5


def get_thresholds(spec: ClassifierSpec) -> tuple[float, ...]:
    """Return the threshold of each label of `spec`."""
    return spec.thresholds or (DEFAULT_THRESHOLD,) * len(spec.classes)


def decide_labels(spec: ClassifierSpec, probabilities: np.ndarray) -> np.ndarray:
    """Return whether each of `probabilities` [..., K] reaches the threshold of its label. False for NaN."""
    return np.asarray(probabilities) >= np.array(get_thresholds(spec))


def list_label_samples(probabilities: np.ndarray, targets: np.ndarray, patients: Patients) -> list[ScoredSample]:
    """Return, for each label, the rows of `probabilities` [n, K] whose `targets` [n, K] are not NaN."""
    groups = factorize_patients(patients, len(targets))
    columns = zip(probabilities.T, targets.T, ~np.isnan(targets.T), strict=True)
    return [ScoredSample(scores[known], truth[known] == 1, groups[known]) for scores, truth, known in columns]


def fit_multilabel(
    spec: ClassifierSpec,
    logits: np.ndarray,
    targets: np.ndarray,
    sensitivity: float | None = None,
    patients: Patients = None,
) -> ClassifierSpec:
    """Return `spec` with a temperature and thresholds that are fitted on held-out `logits` [n, K].

    `targets` [n, K] are 0, 1, or NaN for a missing label. Each threshold maximises Youden's index or, with
    `sensitivity`, is that of `ScoredSample.fit_threshold`. A label that lacks positive or negative cases keeps its
    decisions, with a warning.
    """
    logits, known, positive = np.asarray(logits, np.float64), ~np.isnan(targets), targets == 1
    pairs = np.stack([np.zeros(known.sum()), logits[known]], 1)  # sigmoid(x) is softmax([0, x])[1]
    fitted = replace(spec, temperature=fit_temperature(pairs, positive[known].astype(np.int64)))
    samples = list_label_samples(compute_outputs(fitted, logits), targets, patients)
    thresholds = compute_outputs(fitted, recover_label_logits(np.array(get_thresholds(spec)), spec.temperature))
    unfitted, unmet = [], []
    for index, (name, sample) in enumerate(zip(spec.classes, samples, strict=True)):
        if not sample.has_both_outcomes:
            unfitted.append(name)
        elif sensitivity is None:
            thresholds[index] = sample.fit_youden_threshold()
        else:
            thresholds[index], is_met = sample.fit_threshold("sensitivity", sensitivity)
            unmet += [] if is_met else [name]
    if unfitted:
        log.warning("No threshold was fitted for %s, which needs positive and negative cases.", format_names(unfitted))
    if sensitivity and unmet:
        log.warning(
            "Too few cases of %s: a sensitivity of %g needs %d positive patients. Their thresholds lie below every "
            "case, or at 0, which predicts the label for every photograph.",
            *(format_names(unmet), sensitivity, compute_min_case_count(sensitivity)),
        )
    return replace(fitted, thresholds=tuple(thresholds.tolist()))


def recover_label_logits(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Return the finite logits that give the independent `probabilities` at `temperature`."""
    return recover_logits(probabilities, temperature) - recover_logits(1 - probabilities, temperature)
