"""The predictions table, whose columns are `image`, `status`, `reason`, `prediction`, results and `quality_score`.

The results are `p_<class>` for classification, with `refer`, `referral_score` and `referable_classes` if there is a
referral threshold; `p_<label>` and `predicted_<label>` for a multilabel model; and `target_name` for regression.
"""

import csv
import functools
import io
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from hrvrl_fast.runtime.files import escape_cell, format_number, open_table_writer
from hrvrl_fast.spec import RUN_FILE, ClassifierSpec
from hrvrl_fast.stats.referral import compute_referral_scores, decide_referral
from hrvrl_fast.stats.thresholds import decide_labels

STATUSES = ("ok", "ungradable", "unreadable")
RUN_SPLIT_DIRECTORIES = ("validation", "test", "cross_validation")  # where a run keeps its own tables
DECISION_PREFIX, LABEL_PREFIX = "predicted_", "label_"  # of the columns of each label of a multilabel model


def get_prediction_columns(spec: ClassifierSpec) -> list[str]:
    """Return the header of a predictions table for the classifier `spec`."""
    results = [f"p_{name}" for name in spec.classes]
    if spec.task == "regression":
        results = ["target_name"]
    elif spec.task == "multilabel":
        results += [DECISION_PREFIX + name for name in spec.classes]
    elif spec.referral:
        results = ["refer", *results, "referral_score", "referable_classes"]
    display_name = ["prediction_name"] if spec.display_names and spec.task != "regression" else []
    return ["image", "status", "reason", "prediction", *results, *display_name, "quality_score"]


@functools.lru_cache(1024)
def format_class_list(classes: tuple[str, ...]) -> str:
    """Join `classes` as `2|3|4`, which no spreadsheet converts to a number or a date."""
    text = io.StringIO()
    csv.writer(text, delimiter="|", lineterminator="").writerow(classes)
    return escape_cell(text.getvalue())


def _format_decision(decision: bool | np.bool_ | np.ndarray) -> str:
    return "yes" if decision else "no"


def _format_classification(spec: ClassifierSpec, probabilities: np.ndarray, is_graded: bool) -> list[str]:
    prediction = spec.classes[probabilities.argmax()] if is_graded else ""
    cells = [format_number(value) for value in probabilities.tolist()]
    if referral := spec.referral:
        score = float(compute_referral_scores(probabilities, spec.classes, referral.classes))
        decision = _format_decision(decide_referral(probabilities, spec.classes, referral))
        cells = [decision, *cells, format_number(score), format_class_list(tuple(referral.classes))]
    if spec.display_names:
        cells.append(escape_cell(spec.get_display_name(prediction)) if is_graded else "")
    return [escape_cell(prediction), *cells]


def _format_multilabel(spec: ClassifierSpec, probabilities: np.ndarray, is_graded: bool) -> list[str]:
    decisions = decide_labels(spec, probabilities)
    cells = [format_class_list(tuple(compress(spec.classes, decisions)))]
    cells += [format_number(value) for value in probabilities.tolist()]
    cells += [_format_decision(decision) if is_graded else "" for decision in decisions]
    if spec.display_names:
        cells.append(format_class_list(tuple(compress(spec.display_names, decisions))))
    return cells


def format_prediction_row(
    spec: ClassifierSpec,
    name: str,
    status: str,
    reason: str,
    outputs: np.ndarray | Sequence[float] | None,
    quality_score: float | None = None,
) -> list[str]:
    """Return the cells under `get_prediction_columns`. An ungraded photograph has no prediction, and is referred."""
    is_graded = outputs is not None and status == "ok"
    values = np.asarray(outputs, np.float64) if is_graded else np.full(len(spec.classes), np.nan)
    if spec.task == "regression":
        results = [format_number(values.item()), escape_cell(spec.classes[0])]
    else:
        results = (_format_multilabel if spec.task == "multilabel" else _format_classification)(spec, values, is_graded)
    return [escape_cell(name), status, escape_cell(reason), *results, format_number(quality_score)]


def _format_labels(spec: ClassifierSpec, labels: Sequence[str] | np.ndarray) -> dict[str, list[str]]:
    """Return the label columns by heading."""
    if spec.task == "classification":
        return {"label": [escape_cell(label or "") for label in labels]}
    headings = [LABEL_PREFIX + name for name in spec.classes] if spec.task == "multilabel" else ["label"]
    columns = np.asarray(labels, np.float64).reshape(-1, len(headings)).T.tolist()
    return {heading: list(map(format_number, values)) for heading, values in zip(headings, columns, strict=True)}


def write_predictions(
    path: Path,
    spec: ClassifierSpec | Sequence[ClassifierSpec],
    names: Sequence[str],
    outputs: np.ndarray,
    statuses: Sequence[str] | None = None,
    reasons: Sequence[str] | None = None,
    labels: Sequence[str] | np.ndarray | None = None,
    patients: Sequence[str] | None = None,
    *,
    quality_scores: Sequence[float | None] | np.ndarray | None = None,
    eyes: Sequence[str] | None = None,
    folds: Sequence[int] | np.ndarray | None = None,
) -> None:
    """Write `outputs` [N, K] as a predictions table. Without `statuses`, a row of NaN is ungradable.

    `spec` is the classifier of all rows, or that of each row: in cross-validation, each fold has its own thresholds.
    `labels` are class names or, for the other tasks, numbers [N, K] with NaN for a missing label.
    """
    first = spec if isinstance(spec, ClassifierSpec) else spec[0]
    specs = [spec] * len(names) if isinstance(spec, ClassifierSpec) else spec
    extras = {} if labels is None else _format_labels(first, labels)
    for heading, cells in {"patient": patients, "eye": eyes, "fold": folds}.items():
        if cells is not None:
            extras[heading] = ["" if cell is None else escape_cell(str(cell)) for cell in cells]
    with open_table_writer(path, [*get_prediction_columns(first), *extras]) as write_row:
        for row, (row_spec, name, values) in enumerate(zip(specs, names, outputs, strict=True)):
            status = ("ungradable" if np.isnan(values).any() else "ok") if statuses is None else statuses[row]
            reason = "" if reasons is None else reasons[row]
            quality_score = None if quality_scores is None else quality_scores[row]
            results = format_prediction_row(row_spec, name, status, reason, values, quality_score)
            write_row(results + [column[row] for column in extras.values()])


def is_run_table(path: Path) -> bool:
    """Return whether `path` is a table that a training run wrote, whose labels are that model's classes."""
    directory = path.absolute().parent
    is_run = (directory.parent / RUN_FILE).is_file()
    return is_run and path.name == "predictions.csv" and directory.name in RUN_SPLIT_DIRECTORIES
