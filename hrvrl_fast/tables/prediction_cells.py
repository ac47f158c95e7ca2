"""Parses and validates the cells of a predictions table."""

import csv
from pathlib import Path

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.tables.label_values import parse_numbers
from hrvrl_fast.tables.labels import find_class_indices, normalize_labels
from hrvrl_fast.tables.predictions import STATUSES
from hrvrl_fast.tables.reader import Block

ROUNDING_TOLERANCE = 0.0051  # allowed error of each probability, so that a table with two decimals passes the sum check

_DECISIONS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


def parse_referable(path: Path, cells: set[str], classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the classes in the `referable_classes` column, whose distinct `cells` must agree."""
    values = sorted(set(normalize_labels(list(cells))) - {""})
    if len(values) > 1:
        raise HrvrlError(
            f"{path}: referable_classes is {format_names(values, 2)}; a table holds one model's predictions"
        )
    names = next(csv.reader(values, delimiter="|"), [])
    if (indices := find_class_indices(names, classes)).min(initial=0) < 0:
        raise HrvrlError(f"{path}: referable_classes is {values[0]!r}, but the classes are {format_names(classes)}")
    return tuple(classes[index] for index in indices)


def check_names(path: Path, names: list[str], lines: np.ndarray) -> list[str]:
    """Unescape the sorted `names`. Rejects a blank name, and a duplicate, which would be counted twice."""
    if not names[0]:
        raise HrvrlError(f"{path}, line {lines[0]}: the image name is blank")
    for row in range(1, len(names)):
        if names[row] == names[row - 1]:
            raise HrvrlError(f"{path}, lines {lines[row - 1]} and {lines[row]}: {names[row]!r} is listed twice")
    return [unescape_cell(name) for name in names]


def _check_cells(path: Path, block: Block, invalid: np.ndarray, heading: str, problem: str) -> None:
    if invalid.any():
        row = invalid.argmax()
        raise HrvrlError(f"{path}, line {block.lines[row]}: {heading} is {block.columns[heading][row]!r}, {problem}")


def _parse_probability(cell: str) -> float:
    """Return NaN for a blank and infinity for text. A probability is at most 1, so a comma is a decimal separator."""
    try:
        return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return np.nan if cell == "" or normalize_labels([cell]) == [""] else np.inf


def _parse_probabilities(cells: list[str]) -> np.ndarray:
    try:
        return np.array([cell or "nan" for cell in cells], np.float64)
    except ValueError:
        return np.array([_parse_probability(cell) for cell in cells])


def _read_statuses(path: Path, block: Block, heading: str | None, outputs: np.ndarray) -> np.ndarray:
    """Return the statuses, and blank the ungraded `outputs`. With no `heading`, a row with no outputs is ungradable."""
    if heading:
        statuses = find_class_indices(block.columns[heading], STATUSES).astype(np.int8)
        _check_cells(path, block, statuses < 0, heading, f"not one of {format_names(STATUSES)}")
    else:
        statuses = np.isnan(outputs).all(1).astype(np.int8)
    outputs[statuses != 0] = np.nan
    return statuses


def read_probabilities(
    path: Path, block: Block, headings: list[str], status: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the statuses [n], and the probabilities [n, K] in the columns `headings`."""
    probabilities = np.stack([_parse_probabilities(block.columns[heading]) for heading in headings], axis=1)
    statuses = _read_statuses(path, block, status, probabilities)
    for heading, values in zip(headings, probabilities.T, strict=True):
        _check_cells(
            path, block, (statuses == 0) & ~((values >= 0) & (values <= 1)), heading, "not a number from 0 to 1"
        )
    return statuses, probabilities


def read_values(path: Path, block: Block, heading: str, status: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the statuses [n], and the predicted values [n, 1] in the column `heading`."""
    source = f"{path}, column {heading!r} (with no p_<class> columns, a regression model's value)"
    values = parse_numbers(block.columns[heading], source, block.lines)[:, None]
    statuses = _read_statuses(path, block, status, values)
    _check_cells(path, block, (statuses == 0) & np.isnan(values[:, 0]), heading, "not a number")
    return statuses, values


def find_unnormalized_rows(probabilities: np.ndarray) -> np.ndarray:
    """Return the indices of the graded rows of `probabilities` [n, K] that do not sum to 1."""
    return np.flatnonzero(np.abs(probabilities.sum(1) - 1) > ROUNDING_TOLERANCE * min(probabilities.shape[1], 10))


def check_normalized(path: Path, block: Block, probabilities: np.ndarray) -> None:
    """Raise `HrvrlError` unless each graded row of `probabilities` sums to 1."""
    if len(rows := find_unnormalized_rows(probabilities)):
        raise HrvrlError(
            f"{path}, line {block.lines[rows[0]]}: the probabilities sum to {probabilities[rows[0]].sum():.4g}, not 1; "
            "every class needs its p_<class> column, and independent labels need --task multilabel"
        )


def read_decisions(path: Path, block: Block, headings: list[str], graded: np.ndarray) -> np.ndarray:
    """Return the decisions [n, len(headings)]. They are False for an ungraded photograph, regardless of its cells."""
    decisions = np.zeros((len(graded), len(headings)), bool)
    for column, heading in enumerate(headings):
        indices = find_class_indices(block.columns[heading], list(_DECISIONS))
        _check_cells(path, block, graded & (indices < 0), heading, "not yes or no")
        decisions[:, column] = np.array(list(_DECISIONS.values()))[indices] & graded
    return decisions
