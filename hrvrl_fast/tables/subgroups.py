"""`--by`: divides the rows of a predictions table into subgroups, by the values or the ranges of a column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.tables.label_values import parse_numbers
from hrvrl_fast.tables.labels import normalize_heading, sort_classes
from hrvrl_fast.tables.levels import MIXED, list_eyes
from hrvrl_fast.tables.prediction_table import Predictions

MAX_SUBGROUPS = 50
MAX_NUMERIC_CODES = 10  # more distinct numbers are a measurement, which is split at its quartiles
BLANK = "(blank)"


@dataclass(frozen=True)
class Grouping:
    """A column, and how it divides the rows: at `boundaries`, by each value, or as its values suggest."""

    heading: str
    boundaries: tuple[float, ...] = ()
    is_categorical: bool = False


def parse_groupings(texts: Sequence[str]) -> list[Grouping]:
    """Parse `COLUMN`, `COLUMN:each` or `COLUMN:50,65`. Raises `HrvrlError` if a column is given twice."""
    groupings = list(map(_parse_grouping, texts))
    if len({normalize_heading(grouping.heading) for grouping in groupings}) < len(groupings):
        raise HrvrlError(f"--by names a column twice: {format_names(texts)}")
    return groupings


def _parse_grouping(text: str) -> Grouping:
    heading, _, suffix = (part.strip() for part in text.rpartition(":"))
    if heading and suffix.lower() == "each":
        return Grouping(heading, is_categorical=True)
    try:
        boundaries = sorted({float(part) for part in suffix.split(",")})
    except ValueError:
        boundaries = []
    return Grouping(heading, tuple(boundaries)) if heading and boundaries else Grouping(text.strip())


def assign_subgroups(table: Predictions, groupings: Sequence[Grouping]) -> tuple[Predictions, list[str]]:
    """Return `table` with the subgroup of each row in place of its attributes, and the notes on automatic ranges.

    Raises:
        HrvrlError: If a column is missing or blank, has too many values, or has text where numbers are needed.
    """
    attributes, notes = {}, []
    for grouping in groupings:
        heading, cells = grouping.heading, table.attributes.get(grouping.heading, [])
        if normalize_heading(heading) == "eye" and any(eyes := list_eyes(table)):
            cells = eyes
        if not any(cells):
            problem = "is blank for every photograph" if cells else "is in neither the predictions nor the label table"
            raise HrvrlError(f"--by: the column {heading!r} {problem}")
        value_count = len(set(cells) - {""})
        if grouping.boundaries:
            cells = _name_ranges(parse_numbers(cells, f"--by {heading}"), grouping.boundaries)
        elif value_count > MAX_NUMERIC_CODES and not grouping.is_categorical and _is_measurement(heading, cells):
            values = parse_numbers(cells, f"--by {heading}")
            boundaries = _find_quartiles(
                values[table.labelled] if np.any(~np.isnan(values[table.labelled])) else values
            )
            cells = _name_ranges(values, boundaries)
            notes.append(
                f"{heading} is split at its quartiles. List other boundaries as in "
                f"--by {heading}:{','.join(map(_format_bound, boundaries))}, "
                f"or give --by {heading}:each if its values are categories."
            )
        if (count := len(set(cells) - {""})) > MAX_SUBGROUPS:
            raise HrvrlError(f"--by {heading}: gives {count:,} subgroups, but the limit is {MAX_SUBGROUPS}")
        attributes[heading] = cells
    return replace(table, attributes=attributes), notes


def _is_measurement(heading: str, cells: list[str]) -> bool:
    """Return whether most distinct `cells` are numbers. Parsing then names a cell such as `90+`."""
    values = set(cells) - {""}
    numbers = [cell for cell in values if cell.lstrip("+-").replace(",", "").replace(".", "").isdecimal()]
    return normalize_heading(heading) != "fold" and 2 * len(numbers) > len(values)


def _find_quartiles(values: np.ndarray) -> list[float]:
    """Return the distinct quartiles of `values` above their minimum, with enough digits to keep them apart."""
    values = values[~np.isnan(values)]
    quartiles = np.unique(np.quantile(values, [0.25, 0.5, 0.75], method="higher"))
    if not len(quartiles := quartiles[quartiles > values.min()]):
        quartiles = np.unique(values)[:2][-1:]
    decimals = max(2 - int(np.floor(np.log10(np.diff(quartiles, prepend=values.min()).min() or 1))), 0)
    scale = 10.0**decimals  # rounding down keeps each quartile's own rows in the range above it
    return sorted(set((np.floor((quartiles * scale).round(6)) / scale).tolist()))


def _format_bound(value: float) -> str:
    return np.format_float_positional(value, trim="-")


def _name_ranges(values: np.ndarray, boundaries: Sequence[float]) -> list[str]:
    """Return the range of each of `values`, or "" for NaN. A boundary belongs to the range above it."""
    texts = list(map(_format_bound, boundaries))
    names = [f"< {texts[0]}", *(f"{low} to < {high}" for low, high in pairwise(texts)), f"{texts[-1]} and above", ""]
    indices = np.where(np.isnan(values), -1, np.searchsorted(boundaries, values, "right"))
    return [names[index] for index in indices.tolist()]


def split_subgroups(table: Predictions, heading: str) -> dict[str, Predictions]:
    """Return the rows of each subgroup of the attribute `heading`, in natural order, with the blank ones last."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(table.attributes[heading]):
        rows[name or BLANK].append(row)
    names = sorted(sort_classes(rows), key=lambda name: (name == BLANK, name == MIXED, not name.startswith("<")))
    return {name: table.select_rows(np.array(rows[name])) for name in names}
