"""Reads a predictions table of any task, and joins its labels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.spec import ClassifierSpec, TaskKind
from hrvrl_fast.tables import prediction_cells as cells
from hrvrl_fast.tables.label_columns import parse_eye
from hrvrl_fast.tables.labels import (
    MAX_CLASSES,
    Columns,
    find_column,
    find_image_column,
    normalize_heading,
    normalize_labels,
    sort_classes,
)
from hrvrl_fast.tables.patients import extend_patients, fill_patients
from hrvrl_fast.tables.prediction_json import read_json_blocks
from hrvrl_fast.tables.prediction_labels import add_own_labels, add_table_labels, find_label_headings, has_label_columns
from hrvrl_fast.tables.prediction_table import UNNAMED_TARGET, Predictions, are_numbered
from hrvrl_fast.tables.predictions import DECISION_PREFIX
from hrvrl_fast.tables.reader import Block, read_blocks

_PROBABILITY = re.compile(r"p[_ ](.+)", re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    """The task of a table, and the headings of its results."""

    task: TaskKind
    outputs: dict[str, str]  # by class
    decisions: list[str]  # `refer`, or one for each label of a multilabel model, or none
    others: list[str]

    def find_heading(self, key: str) -> str | None:
        """Return the other heading whose normalised form is `key`."""
        return next((heading for heading in self.others if normalize_heading(heading) == key), None)


def read_predictions(
    path: str | Path,
    labels: str | Path | None = None,
    columns: Columns | None = None,
    with_labels: bool = True,
    task: TaskKind | None = None,
    attributes: Sequence[str] = (),
    classifier: ClassifierSpec | None = None,
) -> Predictions:
    """Read a predictions table and its labels.

    Args:
        path: The table, or a .jsonl file of `predict`.
        labels: A label table. Without it, the labels come from the table's own label columns.
        columns: How to read the table that holds the labels.
        with_labels: If False, every row is unlabelled.
        task: The task of the model. By default, the columns show it.
        attributes: The headings of other columns to read, where `labels` or else the table has them.
        classifier: The model that made the table, if it is known. Labels may then be its display names.

    Raises:
        HrvrlError: If a table is invalid, or the labels do not fit the classes.
    """
    path, columns = Path(path), columns or Columns()
    own_columns = Columns() if labels else columns
    if path.suffix.lower() == ".jsonl":
        blocks = read_json_blocks(path)
    else:
        blocks = read_blocks(path, lambda cell: own_columns.is_expected_heading(cell) or _is_result_heading(cell))
    first = next(blocks)
    layout = _find_layout(path, first, task, Path(labels) if labels else None, columns)
    label_headings = []
    if with_labels and not labels:
        label_headings = find_label_headings(path, layout.task, list(layout.outputs), layout.others, columns)
    headings = {name: heading for name in attributes if (heading := find_column(path, first.columns, name))}
    table, texts = _read_rows(path, first, blocks, layout, own_columns, [*label_headings, *headings.values()])
    table = replace(table, attributes={name: normalize_labels(texts.columns[key]) for name, key in headings.items()})
    display_names: list[str] = []
    if classifier and classifier.task == table.task and sorted(classifier.classes) == sorted(table.classes):
        display_names = list(map(classifier.get_display_name, table.classes))
    if labels:
        table = add_table_labels(table, Path(labels), columns, attributes, display_names)
    elif any(label_headings):
        table = add_own_labels(table, texts, label_headings, columns.label_map, display_names)
    patients = fill_patients(table.names, table.patients, columns.patient_pattern)
    return replace(table, patients=extend_patients(table.names, patients, (~table.labelled).tolist()))


def _is_result_heading(heading: str) -> bool:
    return bool(_PROBABILITY.fullmatch(heading)) or normalize_heading(heading) == "prediction"


def _find_layout(path: Path, block: Block, task: TaskKind | None, labels: Path | None, columns: Columns) -> _Layout:
    """Detect the task, unless it is given, and the result columns from the first `block` of a table."""
    outputs, headings = _find_classes(path, block), list(block.columns)
    prediction = find_column(path, headings, "prediction")
    if prediction and (task == "regression" or not (task or outputs)):
        name_heading = find_column(path, headings, "target_name")
        name = next(filter(None, block.columns[name_heading]), "") if name_heading else ""
        others = [heading for heading in headings if heading != prediction]
        return _Layout("regression", {unescape_cell(name) or UNNAMED_TARGET: prediction}, [], others)

    layout = _Layout("classification", outputs, [], [name for name in headings if name not in outputs.values()])
    decisions = list(filter(None, (find_column(path, headings, DECISION_PREFIX + name) for name in outputs)))
    has_decisions = bool(outputs) and len(decisions) == len(outputs)
    is_multilabel = task == "multilabel" or (task is None and has_decisions)
    if task is None and outputs and not is_multilabel:
        probabilities = cells.read_probabilities(path, block, [*outputs.values()], layout.find_heading("status"))[1]
        is_multilabel = bool(len(cells.find_unnormalized_rows(probabilities))) and has_label_columns(
            path, list(outputs), layout.others, labels, columns
        )
    if task == "regression" or len(outputs) < (1 if is_multilabel else 2):
        raise HrvrlError(
            f"{path}: not a predictions table, which has a column p_<class> for each of two or more classes, p_<label> "
            f"for each label, or prediction for regression; its columns are {format_names(headings)}"
        )
    if is_multilabel:
        return replace(layout, task="multilabel", decisions=decisions if has_decisions else [])
    return replace(layout, decisions=list(filter(None, [layout.find_heading("refer")])))


def _find_classes(path: Path, block: Block) -> dict[str, str]:
    """Return the heading of each class. Numbered classes are sorted; named ones keep the table's order."""
    classes = {match[1]: heading for heading in block.columns if (match := _PROBABILITY.fullmatch(heading))}
    if len(classes) > MAX_CLASSES:
        raise HrvrlError(f"{path}: has {len(classes)} classes, but the limit is {MAX_CLASSES}")
    if repeated := [heading for heading in classes.values() if re.search(r" \(column \d+\)\Z", heading)]:
        raise HrvrlError(f"{path}: a class has two columns: {format_names(repeated)}")
    return {name: classes[name] for name in sort_classes(classes)} if are_numbered(classes) else classes


def _read_rows(
    path: Path, first: Block, blocks: Iterator[Block], layout: _Layout, columns: Columns, kept: Iterable[str | None]
) -> tuple[Predictions, Block]:
    """Return the table without targets, and the text of the `kept` columns in the order of its rows."""
    image, patient = find_image_column(path, first, columns), columns.find_heading(path, "patient", layout.others)
    eye, status = layout.find_heading("eye") or layout.find_heading("laterality"), layout.find_heading("status")
    texts: dict[str, list[str]] = {heading: [] for heading in (image, patient, eye, *kept) if heading}
    outputs, class_list = list(layout.outputs.values()), layout.find_heading("referableclasses")
    class_lists: set[str] = set()
    parts = []
    for block in chain([first], blocks):  # numbers are parsed block by block, since as text they are ten times larger
        for heading, column in texts.items():
            column += block.columns[heading]
        if layout.task == "regression":
            statuses, values = cells.read_values(path, block, outputs[0], status)
        else:
            statuses, values = cells.read_probabilities(path, block, outputs, status)
        if layout.task == "classification":
            cells.check_normalized(path, block, values)
            class_lists.update(block.columns[class_list] if class_list else ())
        decisions = cells.read_decisions(path, block, layout.decisions, statuses == 0)
        parts.append((np.array(block.lines), statuses, values, decisions))

    order = sorted(range(len(texts[image])), key=texts[image].__getitem__)
    lines, statuses, values, decisions = (np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True))
    texts = {heading: [column[row] for row in order] for heading, column in texts.items()}
    classes, is_classification, blanks = tuple(layout.outputs), layout.task == "classification", [""] * len(order)
    eyes = {cell: parse_eye(cell)[0] for cell in set(texts[eye])} if eye else {}
    table = Predictions(
        path,
        layout.task,
        classes,
        cells.check_names(path, texts[image], lines),
        statuses,
        values,
        targets=np.full(len(order), -1) if is_classification else np.full(values.shape, np.nan),
        patients=normalize_labels(texts[patient]) if patient else blanks,
        eyes=[eyes[cell] for cell in texts[eye]] if eye else blanks,
        class_groups=np.arange(len(classes)),
        referred=decisions[:, 0] | (statuses != 0) if layout.decisions and is_classification else None,
        referable=cells.parse_referable(path, class_lists, classes),
        decisions=decisions if layout.decisions and not is_classification else None,
    )
    return table, Block(lines.tolist(), texts)
