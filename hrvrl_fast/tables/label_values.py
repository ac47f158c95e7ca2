"""The labels of regression and multilabel tasks: numbers, and flags such as 0/1 or yes/no.

A photograph's values are stored in one canonical string, such as `63.5` or `1|0|?`, so that rows, duplicates and
manifests compare them as they compare class names. The string is blank if every value is missing.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.labels import is_blank, normalize_label
from hrvrl_fast.tables.names import normalize_text

VALUE_SEPARATOR, MISSING_VALUE = "|", "?"
MAX_MAGNITUDE = 1e15  # the squares of larger values overflow fp32 sums

_FLAGS = {
    **dict.fromkeys(["0", "no", "n", "false", "negative", "neg", "absent"], 0.0),
    **dict.fromkeys(["1", "yes", "y", "true", "positive", "pos", "present"], 1.0),
}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # `1,234` is either 1234 or 1.234


def _locate_cell(source: object, cells: Sequence[str], cell: str, lines: Sequence[int]) -> str:
    return f"{source}, line {lines[cells.index(cell)]}" if lines else str(source)


def parse_numbers(cells: Sequence[str], source: object, lines: Sequence[int] = ()) -> np.ndarray:
    """Return the float64 values of a column's `cells`, with NaN for a blank one. A decimal comma is accepted.

    Raises:
        HrvrlError: If a cell is not a number, or its separator may group thousands. The message names `source`, and
            the cell's entry in `lines`.
    """
    texts = {
        cell: normalize_text(cell).removeprefix("'").replace("\N{MINUS SIGN}", "-")
        for cell in dict.fromkeys(cells)
        if not is_blank(cell)
    }
    decimal_marks = {mark for text in texts.values() if not _THOUSANDS.fullmatch(text) for mark in ".," if mark in text}
    values = {}
    for cell, text in texts.items():
        if not _NUMBER.fullmatch(text):
            problem = "is not a number; write it without a unit or a thousands separator, or leave the cell blank"
        elif _THOUSANDS.fullmatch(text) and not any(mark in text for mark in decimal_marks or "."):
            problem = (
                f"may mean {re.sub('[.,]', '', text)} or {text.replace(',', '.')}; "
                "write the column with decimal points and without thousands separators"
            )
        elif abs(value := float(text.replace(",", "."))) > MAX_MAGNITUDE:
            problem = f"is above the limit of {MAX_MAGNITUDE:g}; use a larger unit"
        else:
            values[cell] = value
            continue
        raise HrvrlError(f"{_locate_cell(source, cells, cell, lines)}: {cell!r} {problem}")
    return np.array([values.get(cell, math.nan) for cell in cells], np.float64)


def _find_invalid_flag(cells: Sequence[str]) -> str | None:
    return next(
        (cell for cell in dict.fromkeys(cells) if not is_blank(cell) and normalize_label(cell) not in _FLAGS), None
    )


def is_flag_column(cells: Sequence[str]) -> bool:
    """Return whether `cells` hold flags, and otherwise only blanks."""
    return _find_invalid_flag(cells) is None and not all(map(is_blank, cells))


def parse_flags(cells: Sequence[str], source: object, lines: Sequence[int] = ()) -> np.ndarray:
    """Return the float64 values 0 and 1 of a column's `cells`, with NaN for a blank one.

    Raises:
        HrvrlError: If a cell is not a flag. The message names `source`, and the cell's entry in `lines`.
    """
    if (invalid := _find_invalid_flag(cells)) is not None:
        raise HrvrlError(
            f"{_locate_cell(source, cells, invalid, lines)}: {invalid!r} is not 0 or 1, no or yes, or false or true; "
            "correct it, or translate it with --label-map FROM=TO, where TO is 0, 1, or blank for unknown"
        )
    values = {cell: _FLAGS.get(normalize_label(cell), math.nan) for cell in set(cells)}
    return np.array([values[cell] for cell in cells], np.float64)


def encode_values(values: np.ndarray) -> list[str]:
    """Return the canonical string of each row of `values` [N, K]."""
    texts = {value: repr(value + 0.0).removesuffix(".0") for value in np.unique(values[~np.isnan(values)]).tolist()}
    rows = ([texts.get(value, MISSING_VALUE) for value in row] for row in values.tolist())
    return ["" if set(row) == {MISSING_VALUE} else VALUE_SEPARATOR.join(row) for row in rows]


def decode_values(labels: Sequence[str], value_count: int) -> np.ndarray:
    """Return the float64 values [N, `value_count`] of the canonical `labels`, with NaN for a missing value."""
    rows = {label: label.replace(MISSING_VALUE, "nan").split(VALUE_SEPARATOR) for label in set(labels) - {""}}
    values = {label: [float(text) for text in row] for label, row in rows.items()}
    return np.array([values.get(label, [math.nan] * value_count) for label in labels]).reshape(-1, value_count)
