"""Gives the rows of a predictions table their labels, from its own columns or from a label table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.tables.label_columns import parse_eye
from hrvrl_fast.tables.label_map import apply_label_map, assign_classes, check_label_scale
from hrvrl_fast.tables.label_table import match_labels
from hrvrl_fast.tables.label_values import parse_flags, parse_numbers
from hrvrl_fast.tables.labels import Columns, find_column, normalize_heading, normalize_labels
from hrvrl_fast.tables.prediction_table import UNNAMED_TARGET, Predictions
from hrvrl_fast.tables.predictions import LABEL_PREFIX, is_run_table
from hrvrl_fast.tables.reader import Block, read_blocks


def find_label_headings(
    path: Path, task: TaskKind, classes: list[str], headings: list[str], columns: Columns
) -> list[str | None]:
    """Return the label column among the `headings` of a predictions table, or that of each label of `classes`."""
    if task != "multilabel":
        named = task == "regression" and not columns.label and find_column(path, headings, classes[0])
        return [named or columns.find_heading(path, "label", headings)]
    if columns.label:
        headings = columns.find_headings(path, "label", headings)
    matches = [
        find_column(path, headings, LABEL_PREFIX + name) or find_column(path, headings, name) for name in classes
    ]
    if columns.label and not set(headings) <= set(matches):
        if len(headings) != len(classes):
            raise HrvrlError(
                f"{path}: give --label-column for each of the labels {format_names(classes)}, in that order"
            )
        unassigned = (heading for heading in headings if heading not in matches)
        return [match or next(unassigned) for match in matches]
    return matches


def has_label_columns(
    path: Path, classes: list[str], headings: list[str], labels: Path | None, columns: Columns
) -> bool:
    """Return whether each of `classes` has a column in the table `labels` or, without it, among `headings`."""
    if not labels:
        return all(find_label_headings(path, "multilabel", classes, headings, Columns()))
    headings = list(next(read_blocks(labels, columns.is_expected_heading)).columns)
    keys = {normalize_heading(key) for heading in headings for key in (heading, parse_eye(heading)[1])}
    return keys.issuperset(map(normalize_heading, classes))


def add_own_labels(
    table: Predictions, texts: Block, headings: list[str | None], label_map: str | None, display_names: Sequence[str]
) -> Predictions:
    """Return `table` with the labels in its columns `headings`, whose cells are in `texts`."""
    row_count = len(table.names)
    cells = [cell for heading in headings for cell in (texts.columns[heading] if heading else [""] * row_count)]
    if table.task == "classification":
        cells = normalize_labels(cells)
    cells = apply_label_map(cells, label_map if any(cells) else None)
    if table.task == "classification":
        all_labels = [] if is_run_table(table.path) else cells
        return _assign_targets(table, cells, all_labels, label_map, table.path, display_names)
    parse_cells = parse_numbers if table.task == "regression" else parse_flags
    values = [
        parse_cells(cells[index * row_count : (index + 1) * row_count], f"{table.path}, column {name!r}", texts.lines)
        for index, name in enumerate(headings)
    ]
    return replace(table, targets=np.column_stack(values))


def add_table_labels(
    table: Predictions, path: Path, columns: Columns, attributes: Sequence[str], display_names: Sequence[str]
) -> Predictions:
    """Return `table` with the labels in the table at `path`, and with the patients, eyes and `attributes` in it."""
    is_unnamed = table.task == "regression" and table.classes == (UNNAMED_TARGET,)
    output_names = () if is_unnamed else table.classes
    match = match_labels(table.names, path, columns, table.path, table.patients, table.task, output_names, table.eyes)
    labels = match.table.labels
    if table.task == "classification":
        labels = apply_label_map(labels, columns.label_map)
        table = _assign_targets(table, match.select_cells(labels), labels, columns.label_map, path, display_names)
    else:
        table = replace(table, classes=match.table.output_names, targets=match.select_values())
    # A name with a row for each eye does not show which of them its photograph is.
    row_counts = Counter(match.table.names)
    rows = zip(match.table.names, match.table.eyes, strict=True)
    eyes = match.select_cells([eye if row_counts[name] == 1 and eye in ("left", "right") else "" for name, eye in rows])
    cells = {name: match.select_cells(column) for name in attributes if (column := match.table.get_column(name))}
    return replace(
        table,
        patients=table.patients if any(table.patients) and not columns.patient else match.patients,
        eyes=[own or eye for own, eye in zip(table.eyes, eyes, strict=True)],
        attributes=table.attributes | cells,
        unmatched_labels=sum(bool(labels[row]) for row in match.unmatched_rows),
    )


def _assign_targets(
    table: Predictions,
    labels: list[str],
    all_labels: list[str],
    label_map: str | None,
    source: Path,
    display_names: Sequence[str],
) -> Predictions:
    """Resolve the mapped `labels` of the rows against the classes, and check the scale of `all_labels`."""
    targets, class_groups = assign_classes(labels, table.names, table.classes, source, display_names)
    if all_labels:
        referable = table.with_referable(None).referable
        check_label_scale(all_labels, table.classes, label_map, source, referable, display_names)
    return replace(table, targets=targets, class_groups=class_groups)
