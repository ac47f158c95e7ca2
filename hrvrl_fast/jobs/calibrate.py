"""Refit a model's temperature and thresholds on labelled predictions, and calibrate int8 on photographs."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.reports.model_card import replace_model_card
from hrvrl_fast.reports.operating_points import PLOT_FILE, OperatingPoints, list_label_points, list_referral_points
from hrvrl_fast.runtime.files import require_empty_directory, write_atomically
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ENGINE_FILE, ClassifierSpec, ModelSpec, locate_model, require_classifier
from hrvrl_fast.stats.calibration import compute_log_loss, fit_temperature, recover_logits, softmax
from hrvrl_fast.stats.intervals import factorize_patients
from hrvrl_fast.stats.operating_points import Criterion, ScoredSample
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.stats.referral import (
    compute_referral_auroc,
    compute_referral_scores,
    decide_referral,
    fit_referral,
    get_criterion,
    get_referable_mask,
)
from hrvrl_fast.stats.thresholds import decide_labels, fit_multilabel, list_label_samples, recover_label_logits
from hrvrl_fast.tables.labels import Columns, resolve_class_names
from hrvrl_fast.tables.names import match_names
from hrvrl_fast.tables.prediction_reader import read_predictions
from hrvrl_fast.tables.prediction_table import Predictions

DEFAULT_SENSITIVITY = 0.9
MIN_LABEL_PROBABILITY = 1e-10  # a table has 9 digits, so a probability of 1 is at least 1 minus 5e-10


@dataclass(frozen=True)
class Calibration:
    """A classifier's settings before and after `calibrate`, and the number of rows that were fitted."""

    before: ClassifierSpec
    after: ClassifierSpec
    cases: int
    log_loss: tuple[float, float]  # before and after, on the rows that were fitted; NaN with no rows
    auroc_referral: float | None  # on those rows; None without referable classes
    operating_points: OperatingPoints | None = None  # on those rows; None without a threshold


def calibrate(
    model: str | Path,
    predictions: str | Path | None,
    output: str | Path | None,
    labels: str | Path | None = None,
    columns: Columns | None = None,
    referable: Sequence[str] | None = None,
    sensitivity: float | None = None,
    photos: str | Path | None = None,
    specificity: float | None = None,
    threshold: float | None = None,
) -> Calibration:
    """Copy a model with a refitted temperature and thresholds, a new int8 calibration, or both.

    Args:
        model: A model directory, a finished run, an engine directory or a bundled name.
        predictions: The table that `model` predicted for photographs that it was not trained on. None leaves the
            temperature and the threshold unchanged.
        output: The new model directory. With None, the result is only returned.
        labels: A label table, if `predictions` has no label column.
        columns: The headings, the label map and the patient pattern of the table that holds the labels.
        referable: The referable classes. The default is the model's.
        sensitivity: The target for the lower 95% bound of the sensitivity. The default is the model's target,
            else a sensitivity of 0.9. For a multilabel model, it is the highest Youden index of each label.
        photos: A directory of at least 56 photographs to calibrate and verify int8 on. Only this loads PyTorch.
        specificity: In place of `sensitivity`, the target for the lower 95% bound of the specificity.
        threshold: In place of `sensitivity`, the threshold on the referral score at the new temperature.

    Raises:
        HrvrlError: If a table is invalid or does not belong to `model`, `output` is not empty, or int8 cannot be
            calibrated on `photos` or on this CPU.
    """
    directory = locate_model(model)
    spec = ModelSpec.read(directory)
    before = require_classifier(spec, model)
    if output is not None:
        require_empty_directory(output := Path(output))
        if output.resolve().is_relative_to(directory.resolve()):
            raise HrvrlError(f"{output}: lies inside the model; choose a directory beside it")
    elif photos:
        raise HrvrlError("--photos needs -o, a directory for the model with the int8 calibration")
    options: dict[Criterion, float | None] = {
        "sensitivity": sensitivity,
        "specificity": specificity,
        "threshold": threshold,
    }
    criteria = {name: value for name, value in options.items() if value is not None}
    if not predictions and (not photos or labels or referable or criteria):
        raise HrvrlError("give PREDICTIONS to refit the temperature and the threshold, or --photos alone for int8")
    if photos and (directory / ENGINE_FILE).is_file():
        raise HrvrlError(
            f"{model}: is an engine directory, but --photos is for PyTorch's int8; give the original model"
        )
    table, result = None, Calibration(before, before, 0, (np.nan, np.nan), None)
    if predictions:
        _check_criteria(model, before, referable, criteria)
        table = _read_table(model, before, predictions, labels, columns)
        if before.task == "multilabel":
            result = _fit_labels(before, table, sensitivity)
        else:
            result = _fit_classifier(before, table, referable, criteria)
    if output is None:
        return result
    with write_atomically(output) as temporary:
        shutil.copytree(directory, temporary, copy_function=shutil.copyfile)
        temporary.chmod(temporary.stat().st_mode | 0o200)  # the original may be read-only
        if table:
            origin = {**spec.origin, "calibration": {"predictions": table.path.name, "cases": result.cases}}
            replace(spec, classifier=result.after, origin=origin).write(temporary)
            replace_model_card(
                temporary, Path(model).resolve().name, result.after, result.cases, result.operating_points
            )
            (temporary / PLOT_FILE).unlink(missing_ok=True)
        if result.operating_points:
            from hrvrl_fast.reports.operating_point_plot import save_operating_points

            save_operating_points(temporary / PLOT_FILE, result.operating_points)
        if photos:
            _calibrate_int8(temporary, photos, table)
    return result


def _check_criteria(
    model: str | Path, spec: ClassifierSpec, referable: Sequence[str] | None, criteria: dict[Criterion, float]
) -> None:
    """Raise `HrvrlError` unless the model `spec` has what `referable` and `criteria` would set."""
    if spec.task == "regression":
        raise HrvrlError(
            f"{model}: is a regression model, which has no temperature and no threshold to refit; "
            "measure its bias with `hrvrl-fast evaluate`, or give --photos alone for int8"
        )
    if len(criteria) > 1:
        raise HrvrlError("give only one of --sensitivity, --specificity and --threshold")
    if spec.task == "multilabel" and (referable or set(criteria) - {"sensitivity"}):
        raise HrvrlError(
            f"{model}: is a multilabel model, with a threshold for each label and no referral; "
            "it takes --sensitivity, but not --refer, --specificity or --threshold"
        )
    if spec.task == "classification" and criteria and not (referable or spec.referral):
        raise HrvrlError(f"{model}: has no referable classes; name them with --refer")


def _read_table(
    model: str | Path, spec: ClassifierSpec, path: str | Path, labels: str | Path | None, columns: Columns | None
) -> Predictions:
    """Read the predictions at `path`. Raises `HrvrlError` if they are not those of the model `spec`."""
    table = read_predictions(path, labels, columns, classifier=spec)
    if table.task != spec.task:
        raise HrvrlError(f"{path}: is a {table.task} table, but {model} is a {spec.task} model")
    table = table.with_classes(spec.classes, model)
    table.check_decisions(spec, model)
    if excluded := len(table.names) - len(table.get_scored_rows()):
        log.info("Rows left out, as not graded or not labelled: %s.", f"{excluded:,}")
    return table


def _fit_labels(before: ClassifierSpec, table: Predictions, sensitivity: float | None) -> Calibration:
    cases = table.select_rows(table.get_scored_rows())
    if not any(sample.has_both_outcomes for sample in list_label_samples(cases.outputs, cases.targets, None)):
        raise HrvrlError(f"{table.path}: no label has both positive and negative cases; calibration needs them")
    probabilities = np.clip(cases.outputs, MIN_LABEL_PROBABILITY, 1 - MIN_LABEL_PROBABILITY)
    logits, known = recover_label_logits(probabilities, before.temperature), ~np.isnan(cases.targets)
    after = fit_multilabel(before, logits, cases.targets, sensitivity, cases.patients)
    calibrated, covered = compute_outputs(after, logits), cases.targets[known][:, None] == [0, 1]
    first, second = (
        compute_log_loss(np.stack([1 - values[known], values[known]], 1), covered)
        for values in (probabilities, calibrated)
    )
    samples = list_label_samples(calibrated, cases.targets, cases.patients)
    decisions = [column[rows] for column, rows in zip(decide_labels(before, cases.outputs).T, known.T, strict=True)]
    points = list_label_points(after, samples, decisions)
    return Calibration(before, after, len(cases.names), (first, second), None, points)


def _get_default_criterion(spec: ClassifierSpec) -> tuple[Criterion, float]:
    """Return the model's target. A threshold is none, since it means something else at another temperature."""
    if spec.referral and (criterion := get_criterion(spec.referral))[0] != "threshold":
        return criterion
    return "sensitivity", DEFAULT_SENSITIVITY


def _fit_classifier(
    before: ClassifierSpec, table: Predictions, referable: Sequence[str] | None, criteria: dict[Criterion, float]
) -> Calibration:
    if classes := referable or (before.referral and before.referral.classes):
        table = table.with_referable(resolve_class_names(classes, before.classes, before.display_names))
        if conflict := table.describe_referral_conflict():
            raise HrvrlError(conflict)
    cases = table.select_rows(table.get_scored_rows())
    targets, probabilities = cases.targets, cases.outputs
    if len(np.unique(targets)) < 2:
        raise HrvrlError(f"{table.path}: every label is {before.classes[targets[0]]!r}; calibration needs two classes")
    if absent := [name for name, group in zip(table.classes, table.class_groups, strict=True) if group not in targets]:
        log.warning(
            "No photograph is of class %s. If a label covers several classes, join them with + in --label-map.",
            format_names(absent),
        )

    logits = recover_logits(probabilities, before.temperature)
    after = replace(before, temperature=fit_temperature(logits, targets, table.class_groups))
    calibrated, auroc, points = softmax(logits, after.temperature), None, None
    if classes:
        criterion, target = next(iter(criteria.items())) if criteria else _get_default_criterion(before)
        referral = fit_referral(calibrated, targets, before.classes, table.referable, target, cases.patients, criterion)
        after = replace(after, referral=referral)
        auroc = compute_referral_auroc(calibrated, targets, before.classes, table.referable)
        sample = ScoredSample(
            compute_referral_scores(calibrated, before.classes, table.referable),
            get_referable_mask(before.classes, table.referable)[targets],
            factorize_patients(cases.patients, len(targets)),
        )
        if sample.has_both_outcomes:
            decisions = decide_referral(probabilities, before.classes, before.referral) if before.referral else None
            points = list_referral_points(referral, sample, decisions)
    covered = table.class_groups == table.class_groups[targets][:, None]
    log_loss = compute_log_loss(probabilities, covered), compute_log_loss(calibrated, covered)
    return Calibration(before, after, len(targets), log_loss, auroc, points)


def _calibrate_int8(directory: Path, photos: str | Path, table: Predictions | None) -> None:
    """Calibrate on a random sample of `photos`, and verify on the others, whose labels `table` may have."""
    from hrvrl_fast.data.photos import find_photos
    from hrvrl_fast.outputs.int8 import add_int8_calibration

    files = find_photos([photos])
    random.Random(0).shuffle(files)
    targets: list[Any] = [-1] * len(files)
    if table:
        rows = match_names([file.name for file in files], table.names, table.path)
        targets = [-1 if row is None else table.targets[row] for row in rows]
    add_int8_calibration(directory, [file.path for file in files], targets)
