"""The training, validation and test sets of decoded cases, and the manifest that lists every case."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from hrvrl_fast.datasets.decoded_cache import DecodedCache
from hrvrl_fast.datasets.duplicates import audit_cases
from hrvrl_fast.datasets.grouping import describe_grouping, find_repeated_identifier
from hrvrl_fast.datasets.splits import assign_stratified_positions, compute_strata, select_validation_rows
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import escape_cell, unescape_cell, write_atomically
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import Modality, TaskKind
from hrvrl_fast.tables.label_values import decode_values
from hrvrl_fast.tables.labels import sort_classes

MANIFEST_FILE = "data.csv"
SPLIT_TITLES = {"train": "Training", "val": "Validation", "test": "Test"}


@dataclass(frozen=True)
class PreparedDataset:
    """Audited `cases`, whose row i is row i of `store`. They also have a `group`, and a class index `target` or -1.

    For regression and multilabel tasks, `classes` name the columns of `values`, which take the place of `target`.
    """

    cases: pd.DataFrame
    classes: tuple[str, ...]
    store: DecodedCache
    task: TaskKind = "classification"
    values: np.ndarray | None = None  # [len(cases), len(classes)], NaN where missing
    modalities: tuple[Modality, ...] = ("color",)  # of the training photographs

    def get_rows(self, split: str) -> np.ndarray:
        """Return the row indices of the usable cases of `split`: "train", "val" or "test"."""
        return np.flatnonzero((self.cases["split"] == split) & (self.cases["status"] == "ok"))

    def get_targets(self, rows: np.ndarray) -> np.ndarray:
        """Return the class indices [len(rows)] or, for the other tasks, the values [len(rows), K]."""
        return (self.cases["target"].to_numpy() if self.values is None else self.values)[rows]

    def get_strata(self, rows: np.ndarray) -> np.ndarray:
        return compute_strata(self.get_targets(rows), self.task)

    def get_groups(self, rows: np.ndarray) -> np.ndarray:
        return self.cases["group"].to_numpy()[rows]

    def with_fraction(self, fraction: float, seed: int) -> "PreparedDataset":
        """Keep a stratified `fraction` of the training groups. For one `seed`, the subsets are nested."""
        rows, cases = self.get_rows("train"), self.cases.copy()
        excluded = rows[assign_stratified_positions(self.get_strata(rows), self.get_groups(rows), seed) >= fraction]
        cases.loc[excluded, ["status", "reason"]] = "spared", f"outside this {100 * fraction:g}% of the labels"
        return replace(self, cases=cases)

    def write_manifest(self, directory: Path) -> None:
        """Write the split and the status of every case to `directory`/data.csv."""
        manifest = self.cases[["image", "split", "label", "patient", "status", "reason"]].map(escape_cell)
        if "fold" in self.cases:
            manifest["fold"] = self.cases["fold"].astype(str).replace("0", "")
        with write_atomically(directory / MANIFEST_FILE) as temporary:
            manifest.to_csv(temporary, index=False)


def restore_patients(cases: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return `cases` with the patients in the manifest of the unfinished run `directory`, so that it keeps its split.

    Patients from a table or a pattern are not replaced, since changing those changes the run's settings.
    """
    manifest = pd.read_csv(directory / MANIFEST_FILE, dtype=str, keep_default_na=False).map(unescape_cell)
    if manifest["image"].tolist() != cases["image"].tolist():
        return cases
    is_changed = (manifest["patient"] != cases["patient"]) & cases["patient_source"].isin(["name", "directory"])
    restored = cases.assign(patient=cases["patient"].mask(is_changed, manifest["patient"]))
    restored.loc[is_changed, "patient_source"] = "run"
    if (is_changed & (cases["status"] == "ok")).any() or find_repeated_identifier(restored):
        log.warning(
            "%s: resuming with the patients and the split in its %s, but the names suggest other patients, so one may "
            "be in both training and validation; to group the photographs again, choose another output",
            directory,
            MANIFEST_FILE,
        )
    return restored


def find_classes(cases: pd.DataFrame, source: Path, task: TaskKind = "classification") -> tuple[str, ...]:
    """Return the sorted classes of the training cases or, for another `task`, the names of their values.

    Raises HrvrlError, naming `source`, if the training cases do not differ, or if another split has a further class.
    """
    if task != "classification":
        return _find_output_names(cases, source, task)
    usable = cases[cases["status"] == "ok"]
    try:
        classes = sort_classes(usable["label"][usable["split"] == "train"])
    except HrvrlError as error:
        raise HrvrlError(f"{source}: {error}") from error
    if len(classes) < 2:
        actual = f"only {format_names(classes)}" if classes else "none"
        exclusions = "".join(f"; {line}" for line in _describe_exclusions(cases))
        raise HrvrlError(f"{source}: training needs photographs of two or more classes, but has {actual}{exclusions}")
    if len(unknown := usable[~usable["label"].isin(classes)]):
        case = unknown.iloc[0]
        raise HrvrlError(
            f"{case['path']}: no usable training photograph has its label, {case['label']!r}; "
            f"the classes are {format_names(classes)}"
        )
    return classes


def _find_output_names(cases: pd.DataFrame, source: Path, task: TaskKind) -> tuple[str, ...]:
    names: tuple[str, ...] = cases["output_names"].iloc[0]
    labels = cases["label"][(cases["status"] == "ok") & (cases["split"] == "train")].unique()
    for name, column in zip(names, decode_values(list(labels), len(names)).T, strict=True):
        if len(values := np.unique(column[~np.isnan(column)])) < 2:
            actual = f"only {values[0]:g}" if len(values) else "none"
            hint = "; a blank cell means unknown, so write 0 for absent" * (task == "multilabel" and 1 in values)
            exclusions = "".join(f"; {line}" for line in _describe_exclusions(cases))
            raise HrvrlError(
                f"{source}: training needs two or more values of {name!r}, but has {actual}{hint}{exclusions}"
            )
    return names


def prepare_dataset(
    cases: pd.DataFrame, store: DecodedCache, seed: int, source: Path, task: TaskKind = "classification"
) -> PreparedDataset:
    """Audit `cases`, and hold out a validation set with `seed` if they have none.

    Raises HrvrlError, naming `source`, if too few usable photographs remain.
    """
    cases = cases.copy()
    cases.update(pd.DataFrame.from_dict(store.rejected_rows, "index", columns=["status", "reason"]))
    cases = audit_cases(cases, store.load_fingerprints(len(cases)))
    classes, values = find_classes(cases, source, task), None
    if task == "classification":
        cases["target"] = pd.Index(classes).get_indexer(cases["label"])
    else:
        values = decode_values(cases["label"].tolist(), len(classes))
    data = PreparedDataset(cases, classes, store, task, values)
    return data if len(data.get_rows("val")) else hold_out_validation(data, seed, source)


def hold_out_validation(data: PreparedDataset, seed: int, source: Path) -> PreparedDataset:
    """Move a stratified sample of the training groups to validation. Raises HrvrlError if there are too few."""
    cases, rows = data.cases.copy(), data.get_rows("train")
    val_groups = data.get_groups(rows)[select_validation_rows(data.get_strata(rows), data.get_groups(rows), seed)]
    if not len(val_groups):
        subject = "training" if data.task == "regression" else "a class"
        raise HrvrlError(
            f"{source}: too few photographs to hold out a validation set; {subject} needs three or more, "
            "of different patients"
        )
    cases.loc[(cases["split"] == "train") & cases["group"].isin(val_groups), "split"] = "val"
    find_classes(cases, source, data.task)  # a regression target may be constant without the validation set
    return replace(data, cases=cases)


def _describe_exclusions(cases: pd.DataFrame) -> list[str]:
    return [
        f"{len(excluded):,} left out as {status}, such as {excluded['image'].iloc[0]} ({excluded['reason'].iloc[0]})"
        for status, excluded in cases[cases["status"] != "ok"].groupby("status")
    ]


def _describe_targets(data: PreparedDataset, rows: np.ndarray) -> str:
    targets = data.get_targets(rows)
    if data.task == "regression":
        return f"{data.classes[0]}: mean {targets.mean():.4g}, from {targets.min():g} to {targets.max():g}"
    if data.task == "multilabel":
        known_counts = (~np.isnan(targets)).sum(0)
        totals = ["" if count == len(rows) else f" of {count:,}" for count in known_counts]
        counts = [f"{count:,}{total}" for count, total in zip((targets == 1).sum(0), totals, strict=True)]
    else:
        counts = [f"{count:,}" for count in np.bincount(targets, minlength=len(data.classes))]
    return ", ".join(f"{name}: {count}" for name, count in zip(data.classes, counts, strict=True))


def log_manifest(data: PreparedDataset) -> None:
    """Log the grouping, the class counts of each split, and the excluded cases."""
    log.info("%s", describe_grouping(data.cases))
    for split, title in SPLIT_TITLES.items():
        if len(rows := data.get_rows(split)):
            log.info("%s: %s photographs (%s)", title, f"{len(rows):,}", _describe_targets(data, rows))
    for line in _describe_exclusions(data.cases):
        log.warning("%s; see %s", line, MANIFEST_FILE)
    if copy_count := ((data.cases["status"] == "ok") & (data.cases["reason"] != "")).sum():
        log.warning("%d test photographs have a copy in the test set, and are kept; see %s", copy_count, MANIFEST_FILE)
