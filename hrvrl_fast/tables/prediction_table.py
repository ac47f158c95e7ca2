"""A predictions table in memory, with its labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.spec import ClassifierSpec, TaskKind
from hrvrl_fast.stats.referral import compute_referral_scores, get_referable_mask, infer_referable
from hrvrl_fast.stats.thresholds import DEFAULT_THRESHOLD, get_thresholds
from hrvrl_fast.tables.label_map import CLASS_SEPARATOR
from hrvrl_fast.tables.labels import find_class_indices, resolve_class_names

DECISION_TOLERANCE = 1e-3  # a score this close to its threshold may be rounded to either side
UNNAMED_TARGET = "label"  # of a regression table with no target_name


def are_numbered(classes: Iterable[str]) -> bool:
    """Return whether each of `classes` has a number, which makes them grades in order."""
    return all(any(map(str.isdecimal, name)) for name in classes)


@dataclass(frozen=True)
class Predictions:
    """A predictions table, sorted by name so that no result depends on the row order in the file."""

    path: Path
    task: TaskKind
    classes: tuple[str, ...]  # the classes, the labels of a multilabel model, or the name of a regression target
    names: list[str]
    statuses: np.ndarray  # [N], indices in STATUSES
    outputs: np.ndarray  # [N, K], probabilities or predicted values; NaN where the status is not ok
    targets: np.ndarray  # classification: [N], indices in `classes` or -1; otherwise [N, K], values or NaN
    patients: list[str]  # blank where unknown
    eyes: list[str]  # "left" or "right" where a table states it, else blank
    class_groups: np.ndarray  # [K]; classes that one label covers share a value, which is that label's target
    referred: np.ndarray | None = None  # [N]
    referable: tuple[str, ...] = ()  # the referable classes; empty if unknown
    decisions: np.ndarray | None = None  # [N, K], whether a multilabel model predicted each label
    attributes: dict[str, list[str]] = field(default_factory=dict)  # the cells of the columns that define subgroups
    unmatched_labels: int = 0  # count of labelled rows in a separate table that match no row of this one

    @property
    def graded(self) -> np.ndarray:
        return self.statuses == 0

    @property
    def labelled(self) -> np.ndarray:
        """The mask [N] of the rows that have at least one label."""
        return self.targets >= 0 if self.task == "classification" else np.any(~np.isnan(self.targets), axis=1)

    def get_scored_rows(self) -> np.ndarray:
        """Return the indices of the graded and labelled rows. Raises `HrvrlError` if there are none."""
        if not self.graded.any():
            raise HrvrlError(f"{self.path}: none of its {len(self.names):,} photographs was graded")
        if not len(rows := np.flatnonzero(self.graded & self.labelled)):
            raise HrvrlError(f"{self.path}: no graded row has a label; give --labels TABLE, or --label-column NAME")
        return rows

    def get_label_decisions(self) -> np.ndarray:
        """Return the decisions [N, K] of a multilabel table, at the default threshold if it has none."""
        return self.outputs >= DEFAULT_THRESHOLD if self.decisions is None else self.decisions

    def select_rows(self, rows: np.ndarray) -> "Predictions":
        """Return the table of the row indices `rows`."""
        indices = rows.tolist()

        def select_cells(cells: list[str]) -> list[str]:
            return [cells[row] for row in indices]

        return replace(
            self,
            names=select_cells(self.names),
            statuses=self.statuses[rows],
            outputs=self.outputs[rows],
            targets=self.targets[rows],
            patients=select_cells(self.patients),
            eyes=select_cells(self.eyes),
            referred=None if self.referred is None else self.referred[rows],
            decisions=None if self.decisions is None else self.decisions[rows],
            attributes={heading: select_cells(cells) for heading, cells in self.attributes.items()},
        )

    def check_decisions(self, spec: ClassifierSpec, model: object) -> None:
        """Raise `HrvrlError` if the decisions come from other thresholds, and thus another temperature, than `spec`."""
        margins = None
        if (decisions := self.decisions) is not None:
            subject, margins = "predicted_<label> columns are", self.outputs - get_thresholds(spec)
        elif (decisions := self.referred) is not None:
            subject = "refer column is"
            if referral := spec.referral:
                margins = compute_referral_scores(self.outputs, spec.classes, referral.classes) - referral.threshold
        else:
            return
        if margins is None or np.any((np.abs(margins) > DECISION_TOLERANCE) & ((margins > 0) != decisions)):
            raise HrvrlError(
                f"{self.path}: its {subject} not what {model} decides; calibrate the model that made this table"
            )

    def with_classes(self, classes: Sequence[str], owner: object) -> "Predictions":
        """Return the table in the order and spelling of `classes`. Raises `HrvrlError` if `owner` has others."""
        order = find_class_indices(classes, self.classes)
        if sorted(order) != list(range(len(self.classes))):
            raise HrvrlError(
                f"{self.path}: has the classes {format_names(self.classes)}, but {owner} has {format_names(classes)}"
            )
        new_indices = np.append(np.argsort(order), -1)
        return replace(
            self,
            classes=tuple(classes),
            outputs=self.outputs[:, order],
            targets=new_indices[self.targets] if self.task == "classification" else self.targets[:, order],
            decisions=None if self.decisions is None else self.decisions[:, order],
            referable=resolve_class_names(self.referable, classes),
            class_groups=new_indices[self.class_groups[order]],
        )

    def with_referable(self, names: Sequence[str] | None) -> "Predictions":
        """Return the table with the referable classes `names`, else its recorded ones, else those that `refer` implies.

        Raises `HrvrlError` if `names` are not some of the classes.
        """
        mask = None
        if names := names or self.referable:
            mask = get_referable_mask(self.classes, resolve_class_names(names, self.classes))
        elif self.referred is not None:
            mask = infer_referable(self.outputs[self.graded], self.referred[self.graded])
        return replace(self, referable=() if mask is None else tuple(compress(self.classes, mask)))

    def get_referable_mask(self) -> np.ndarray | None:
        """Return the mask [K] of the referable classes, or None if they are unknown."""
        return get_referable_mask(self.classes, self.referable) if self.referable else None

    def _list_groups(self) -> dict[int, list[str]]:
        groups: dict[int, list[str]] = {}
        for name, group in zip(self.classes, self.class_groups.tolist(), strict=True):
            groups.setdefault(group, []).append(name)
        return groups

    def describe_referral_conflict(self) -> str:
        """Say which label covers both referable and other classes, which leaves its truth unknown; "" if none does."""
        for names in self._list_groups().values():
            if len({name in self.referable for name in names}) > 1:
                return (
                    f"A label covers the classes {CLASS_SEPARATOR.join(names)}, of which only some are referable "
                    f"({', '.join(self.referable)}); give --refer with all or none of them"
                )
        return ""

    def merge_classes(self) -> "Predictions":
        """Return the table on the scale of its labels: each class group becomes a class with the summed probability."""
        groups = self._list_groups()
        if len(groups) == len(self.classes):
            return self
        if len(groups) < 2:
            raise HrvrlError(f"{self.path}: one label covers every class; correct --label-map")
        membership = self.class_groups[:, None] == list(groups)
        referable = [names for names in groups.values() if names[0] in self.referable]
        return replace(
            self,
            classes=tuple(map(CLASS_SEPARATOR.join, groups.values())),
            outputs=np.minimum(self.outputs @ membership, 1),
            targets=np.append(membership.argmax(1), -1)[self.targets],
            referable=() if self.describe_referral_conflict() else tuple(map(CLASS_SEPARATOR.join, referable)),
            class_groups=np.arange(len(groups)),
        )
