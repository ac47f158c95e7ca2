"""`--level`: combines the photographs of each eye or patient into one row."""

from collections import defaultdict
from dataclasses import replace
from typing import Literal

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.tables.patients import parse_photo_name
from hrvrl_fast.tables.prediction_table import Predictions

Level = Literal["image", "eye", "patient"]
MIXED = "(mixed)"  # the subgroup of an eye or patient whose photographs are in several


def list_eyes(table: Predictions) -> list[str]:
    """Return the eye of each row: the one that a table states, else the one in its name, else ""."""
    return [eye or parse_photo_name(name).eye for name, eye in zip(table.names, table.eyes, strict=True)]


class _Units:
    """The eye or patient of each row, as `indices` [N] that count from 0."""

    def __init__(self, indices: np.ndarray) -> None:
        self.indices, self.first_rows = indices, np.unique(indices, return_index=True)[1]

    def compute_maximum(self, values: np.ndarray) -> np.ndarray:
        """Return the maximum of `values` [N, ...] in each unit. NaN is ignored."""
        maxima = values[self.first_rows]
        np.fmax.at(maxima, self.indices, values)
        return maxima

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` [N, K] in each unit. NaN is ignored."""
        sums, known = np.zeros((2, len(self.first_rows), values.shape[1])), ~np.isnan(values)
        np.add.at(sums[0], self.indices, np.where(known, values, 0))
        np.add.at(sums[1], self.indices, known)
        return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)

    def select_preferred(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask` [N, ...], but all rows of a unit in which it has none."""
        return mask | ~self.compute_maximum(mask)[self.indices]


def _assign_units(table: Predictions, level: Level) -> tuple[Predictions, _Units]:
    """Return the rows and their units. An ungraded file of an unknown eye is repeated for each eye of its patient."""
    if not any(table.patients):
        raise HrvrlError(
            f"{table.path}: --level {level} needs patients, but no column and no name such as 10_left gives them; "
            "give --patient-column or --patient-pattern"
        )
    eyes = list_eyes(table) if level == "eye" else [""] * len(table.names)
    known_eyes: dict[str, dict[str, None]] = defaultdict(dict)
    for name, patient, eye, is_graded in zip(table.names, table.patients, eyes, table.graded, strict=True):
        if patient and eye:
            known_eyes[patient][eye] = None
        elif patient and is_graded and level == "eye":
            raise HrvrlError(
                f"{table.path}: --level eye needs the eye of {name!r}; add a column eye with left or right, or use "
                "names such as 10_left"
            )
    rows, indices, is_shared = [], [], []
    unit_indices: dict[tuple[str | int, str], int] = {}
    for row, (patient, eye) in enumerate(zip(table.patients, eyes, strict=True)):
        for unit_eye in [eye] if eye else known_eyes.get(patient, [""]):
            rows.append(row)
            indices.append(unit_indices.setdefault((patient or row, unit_eye), len(unit_indices)))
            is_shared.append(unit_eye != eye)
    table = table.select_rows(np.array(rows))
    table.targets[np.array(is_shared)] = -1 if table.task == "classification" else np.nan
    return table, _Units(np.array(indices))


def aggregate_predictions(table: Predictions, level: Level, is_ordered: bool) -> Predictions:
    """Return one row for each eye or patient of `table`, whose classes are in order of severity if `is_ordered`.

    The worst photograph gives the label and the prediction; for regression, the mean does. A graded photograph with no
    label is left out if its unit has a label. Except for regression, an ungraded file makes its unit ungraded, and so
    referred.

    Raises:
        HrvrlError: If the patients or eyes are unknown, or if it is unknown which of a unit's labels is the worst.
    """
    if level == "image":
        return table
    table, units = _assign_units(table, level)
    known = table.labelled[:, None] if table.task == "classification" else ~np.isnan(table.targets)
    used = table.graded[:, None] & units.select_preferred(known)
    outputs, statuses = np.where(used, table.outputs, np.nan), units.compute_maximum(table.statuses)
    if table.task == "classification":
        ranks = _rank_classes(table, is_ordered)
        targets, outputs = _combine_targets(table, units, ranks), _combine_probabilities(outputs, units, ranks)
    elif table.task == "multilabel":
        targets, outputs = units.compute_maximum(table.targets), units.compute_maximum(outputs)
    else:
        targets = units.compute_mean(np.where(units.select_preferred(used), table.targets, np.nan))
        outputs = units.compute_mean(outputs)
        statuses[~np.isnan(outputs[:, 0])] = 0
    outputs[statuses != 0] = np.nan
    referred = None if table.referred is None else table.referred & (used[:, 0] | ~table.graded)
    return replace(
        table.select_rows(units.first_rows),
        statuses=statuses,
        outputs=outputs,
        targets=targets,
        referred=None if referred is None else units.compute_maximum(referred),
        decisions=None if table.decisions is None else units.compute_maximum(table.decisions & used),
        attributes={heading: _combine_cells(cells, units) for heading, cells in table.attributes.items()},
    )


def _rank_classes(table: Predictions, is_ordered: bool) -> np.ndarray:
    """Return the severity [K] of each class, from 0 without a gap. Referable classes rank above the others."""
    class_count, referable = len(table.classes), np.isin(table.classes, table.referable)
    return np.unique(referable * class_count + is_ordered * np.arange(class_count), return_inverse=True)[1]


def _combine_targets(table: Predictions, units: _Units, ranks: np.ndarray) -> np.ndarray:
    row_ranks = np.append(ranks, -1)[table.targets]
    is_worst = row_ranks == units.compute_maximum(row_ranks)[units.indices]
    targets = units.compute_maximum(np.where(is_worst, table.targets, -1))
    if len(conflicts := np.flatnonzero(is_worst & (table.targets != targets[units.indices]))):
        row = conflicts[0]
        labels = [table.classes[table.targets[row]], table.classes[targets[units.indices[row]]]]
        raise HrvrlError(
            f"{table.path}: the patient {table.patients[row]!r} has the labels {format_names(labels)}, and it is not "
            f"known which is worse; list the classes from the mildest to the worst with --class-order"
        )
    return targets


def _combine_probabilities(probabilities: np.ndarray, units: _Units, ranks: np.ndarray) -> np.ndarray:
    """P(rank >= r) is the maximum over the photographs, so the referral score is too.

    The classes of one rank divide its probability in proportion to their mean probabilities.
    """
    tails = units.compute_maximum(probabilities @ (ranks[:, None] >= np.arange(ranks.max() + 2)))
    means = units.compute_mean(probabilities)
    rank_means = means @ (ranks[:, None] == ranks)
    fractions = means / np.where(rank_means > 0, rank_means, 1)
    return np.clip((tails[:, ranks] - tails[:, ranks + 1]) * fractions, 0, 1)


def _combine_cells(cells: list[str], units: _Units) -> list[str]:
    combined = [""] * len(units.first_rows)
    for cell, unit in zip(cells, units.indices.tolist(), strict=True):
        if cell:
            combined[unit] = cell if combined[unit] in ("", cell) else MIXED
    return combined


def list_level_notes(table: Predictions, level: Level) -> list[str]:
    """Return the caveats of combining the photographs in `table` at `level`."""
    if level == "image":
        return []
    notes = []
    if count := table.patients.count(""):
        notes.append(f"Photographs with no patient, each counted as a separate {level}: {count:,}.")
    if count := int(np.sum(table.graded & ~table.labelled)):
        notes.append(f"Graded photographs with no label, which do not count towards their {level}: {count:,}.")
    return notes
