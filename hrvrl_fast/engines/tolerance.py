"""The tolerance check of every engine: whether reduced-precision outputs are close enough to fp32's."""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from hrvrl_fast.spec import TOLERANCES, ClassifierSpec, ModelSpec
from hrvrl_fast.stats.metrics import compute_macro_auroc, compute_placements
from hrvrl_fast.stats.outputs import compute_outputs

Outputs = Mapping[str, np.ndarray]  # by name: logits [n, K], embedding [n, D], [signed_]maps, vessels or region_bits
Sample = Literal["photographs", "drawings", "spot check"]

# The error of a whole job exceeds that of a sample, so a sample may use only these fractions of the tolerances.
MAX_ERROR_FRACTION, MEAN_ERROR_FRACTION = 0.6, 0.8
FP32_NOISE = 1e-3  # well above the effect of another summation order under a sharp head
RELATIVE_TOLERANCES = {"fp32": FP32_NOISE, "fp16": 0.05, "bf16": 0.1, "int8": 0.2}  # of embeddings and maps
MAX_AUROC_ERROR = 0.005  # and of a regression model's mean absolute error, in standard deviations of its target
MAX_REGION_ERRORS = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.03}  # fractions of the pixels; vessels cover over 0.05
MIN_SPREAD = 0.01  # of the embeddings' norm, for a sample that holds copies of one photograph


def find_violation(actual: Outputs, expected: Outputs, spec: ModelSpec, precision: str, sample: Sample) -> str | None:
    """Describe the first error of `actual` against the fp32 outputs `expected` that exceeds its limit, if any.

    A spot check holds probabilities or values only to the largest error that `TOLERANCES[precision]` allows.
    """
    for name, error, limit in _measure_errors(actual, expected, spec, precision, sample):
        if not error <= limit:  # NaN fails too
            return f"{name} is {error:.2g}, over the limit of {limit:.2g}"
    return None


def find_metric_violation(
    actual: Outputs, expected: Outputs, classifier: ClassifierSpec, targets: np.ndarray
) -> str | None:
    """Describe the change of the macro AUROC, or of a regression model's MAE, if it exceeds its limit.

    `targets` holds class indices [n], with -1 for no label, or for the other tasks values [n, K], with NaN for none.
    """
    actual_metric, expected_metric = (
        _compute_metric(classifier, compute_outputs(classifier, outputs["logits"]), targets)
        for outputs in (actual, expected)
    )
    if (error := abs(actual_metric - expected_metric)) > MAX_AUROC_ERROR:  # NaN if the labels define no metric
        name = "MAE, in standard deviations," if classifier.task == "regression" else "AUROC"
        return f"the change of the {name} is {error:.2g}, over the limit of {MAX_AUROC_ERROR:.2g}"
    return None


def _compute_metric(classifier: ClassifierSpec, outputs: np.ndarray, targets: np.ndarray) -> float:
    if classifier.task == "classification":
        return compute_macro_auroc(targets[targets >= 0], outputs[targets >= 0])
    if classifier.task == "regression":
        values = np.abs(outputs - targets)[~np.isnan(targets)] / classifier.target_deviation
    else:
        sides = [(scores[flags == 1], scores[flags == 0]) for scores, flags in zip(outputs.T, targets.T, strict=True)]
        values = np.array([compute_placements(*pair).mean() for pair in sides if all(map(len, pair))])
    return float(values.mean()) if len(values) else np.nan


def _measure_output_errors(
    actual: np.ndarray, expected: np.ndarray, classifier: ClassifierSpec, precision: str, sample: Sample
) -> Iterator[tuple[str, float, float]]:
    """Yield each error of the logits `actual` [n, K] with its name and its limit."""
    (max_limit, mean_limit), noun = TOLERANCES[precision], "a probability"
    absolute = np.abs(compute_outputs(classifier, actual) - compute_outputs(classifier, expected))
    if classifier.task == "regression":  # a value never saturates, so every error is a borderline one
        absolute, noun = absolute / classifier.target_deviation, "a value, in standard deviations of the target,"
    # Two fp32 runtimes differ by their summation order, and an engine directory has no more exact type to fall back on.
    if classifier.task == "regression" or sample == "drawings":
        max_limit, mean_limit = max(max_limit, FP32_NOISE), max(mean_limit, FP32_NOISE)
    is_spot_check = sample == "spot check"
    yield f"the largest error in {noun}", absolute.max(), max_limit * (is_spot_check or MAX_ERROR_FRACTION)
    if is_spot_check:
        return
    yield f"the mean error in {noun}", absolute.mean(), mean_limit * MEAN_ERROR_FRACTION
    if classifier.task == "regression":
        return
    # Saturated probabilities hide errors of the logits, so those are also applied to a tie: logits of zero, and for a
    # softmax also a tie of the two likeliest classes, where it has a gradient of 1/4.
    errors = actual - expected
    tied = np.abs(compute_outputs(classifier, errors) - compute_outputs(classifier, np.zeros_like(errors)))
    borderline = tied.max()
    if classifier.task == "classification":
        top_two = np.take_along_axis(errors, expected.argsort(1)[:, -2:], 1) / classifier.temperature
        borderline = max(np.abs(np.diff(top_two)).max() / 4, borderline)
    yield "the largest error in a borderline probability", borderline, max(max_limit, FP32_NOISE)
    if sample == "drawings":  # which saturate nearly always
        yield "the mean error in a borderline probability", tied.mean(), max(mean_limit, FP32_NOISE)


def _measure_errors(
    actual: Outputs, expected: Outputs, spec: ModelSpec, precision: str, sample: Sample
) -> Iterator[tuple[str, float, float]]:
    max_limit, mean_limit = TOLERANCES[precision]
    errors = {name: actual[name] - values for name, values in expected.items()}
    if "vessels" in errors:
        yield "the largest error in a probability", np.abs(errors["vessels"]).max(), max_limit
        yield "the mean error in a probability", np.abs(errors["vessels"]).mean(), mean_limit
    elif spec.classifier:
        yield from _measure_output_errors(actual["logits"], expected["logits"], spec.classifier, precision, sample)
    elif len(embeddings := expected["embedding"]) > 1:
        spread = max(np.linalg.norm(embeddings - embeddings.mean(0)), MIN_SPREAD * np.linalg.norm(embeddings))
        error = float(np.linalg.norm(errors["embedding"]) / spread)
        yield "the error of the embeddings relative to their spread", error, max(max_limit, FP32_NOISE)
    for name in sorted(errors.keys() & {"embedding", "maps", "signed_maps"}):
        error = float(np.linalg.norm(errors[name]) / (np.linalg.norm(expected[name]) or 1))
        yield f"the relative error of its {name.replace('_', ' ')}", error, RELATIVE_TOLERANCES[precision]
    if "region_bits" in errors:
        yield (
            "the fraction of pixels in another region",
            (errors["region_bits"] != 0).mean(),
            MAX_REGION_ERRORS[precision],
        )
