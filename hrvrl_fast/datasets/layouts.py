"""Data set layouts: a directory with a label table, or class directories, optionally under train/val/test.

They are read into a table of *cases*, with a row for every photograph and for every labelled name without a file.
A case whose `status` is not `ok` is excluded, and its `reason` says why.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from hrvrl_fast.data.photos import find_photos
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.tables.label_map import apply_label_map, check_categorical, check_label_scale
from hrvrl_fast.tables.label_table import LabelMatch, match_labels
from hrvrl_fast.tables.labels import Columns, normalize_labels
from hrvrl_fast.tables.patients import MAX_PATIENT_PHOTO_COUNT, identify_photos

_SPLIT_WORDS = {
    "train": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "valset", "dev"},
    "test": {"test", "testing", "testset", "holdout"},
}


@dataclass(frozen=True)
class Dataset:
    """The locations of the photographs and their labels. Paths may be given as strings.

    Attributes:
        photos: The directory of photographs. Without `labels`, its subdirectories' names are the classes.
        labels: The label table.
        test: A separate directory of test photographs.
        test_labels: The label table of `test`.
        columns: How to read the tables, and the pattern that finds a patient in a name.
    """

    photos: Path
    labels: Path | None = None
    test: Path | None = None
    test_labels: Path | None = None
    columns: Columns = field(default_factory=Columns)

    def __post_init__(self) -> None:
        for name in ("photos", "labels", "test", "test_labels"):
            object.__setattr__(self, name, (path := getattr(self, name)) and Path(path))


def read_cases(dataset: Dataset, ignore: Path | None = None, task: TaskKind = "classification") -> pd.DataFrame:
    """Return the string columns `image`, `path`, `label`, `patient`, `split` (train, val, test), `status` and `reason`.

    The column `patient_source` is "table", "directory", "name" or "pattern". If `task` is not classification, `label`
    is a canonical string of values, and every cell of the column `output_names` is the tuple of their names.
    Photographs under the directory `ignore`, the run's output, are skipped. Raises HrvrlError for an invalid layout.
    """
    if dataset.test_labels and not dataset.test:
        raise HrvrlError(f"{dataset.test_labels}: --test-labels needs --test, the directory of these photographs")
    if (dataset.columns.image or dataset.columns.label or dataset.columns.patient) and not (
        dataset.labels or dataset.test_labels
    ):
        raise HrvrlError(f"{dataset.photos}: a column is named, but no table; give --labels")
    cases = _assign_default_split(_read_directory(dataset.photos, dataset.labels, dataset.columns, "--labels", task))
    if dataset.test:
        output_names = () if task == "classification" else cases["output_names"].iloc[0]
        test = _read_directory(dataset.test, dataset.test_labels, dataset.columns, "--test-labels", task, output_names)
        cases = _merge_test_cases(cases, test, dataset)
    if ignore:
        cases = cases[~cases["path"].map(os.path.abspath).str.startswith(os.path.abspath(ignore) + os.sep)]
    cases = cases.drop(columns="row").reset_index(drop=True)
    cases["patient"] = normalize_labels(cases["patient"].tolist())
    return _map_labels(cases, dataset) if task == "classification" else cases


def _map_labels(cases: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Apply `--label-map`. Raises HrvrlError for a measurement column, or for test labels on another scale."""
    label_map = dataset.columns.label_map
    cases["label"] = apply_label_map(normalize_labels(cases["label"].tolist()), label_map)
    removed = (cases["label"] == "") & (cases["status"] == "ok")
    cases.loc[removed, ["status", "reason"]] = "unlabelled", "--label-map removes its label"
    is_test = cases["split"] == "test"
    if dataset.labels:
        check_categorical(cases["label"], label_map, dataset.labels)
    if dataset.test and (not dataset.test_labels or dataset.test_labels != dataset.labels):
        classes = sorted(set(cases["label"][~is_test]) - {""})
        check_label_scale(cases["label"][is_test], classes, label_map, dataset.test_labels or dataset.test)
    return cases


def _parse_split(name: str) -> str:
    """Return the split that `name` denotes, such as "train" for `Training Set`, or "" if it denotes none or several."""
    words = set(re.findall("[a-z]+", name.lower()))
    matches = [split for split, names in _SPLIT_WORDS.items() if words & names]
    return matches[0] if len(matches) == 1 else ""


def _read_directory(
    directory: Path,
    table: Path | None,
    columns: Columns,
    option: str,
    task: TaskKind,
    output_names: tuple[str, ...] = (),
) -> pd.DataFrame:
    if not directory.is_dir():
        raise HrvrlError(f"{directory}: not a directory of photographs")
    if not table and task != "classification":
        raise HrvrlError(f"{directory}: --task {task} needs its table of labels; give it with {option}")
    photos = find_photos([directory])
    directories = [photo.path.relative_to(directory).parts[:-1] for photo in photos]
    cases = pd.DataFrame({"image": [photo.name for photo in photos], "path": [str(photo.path) for photo in photos]})
    cases = cases.assign(
        split=[_parse_split(parts[0]) if parts else "" for parts in directories], status="ok", reason=""
    )
    if table:
        match = match_labels(cases["image"].tolist(), table, columns, directory, (), task, output_names)
        cases = _assign_patients(_label_from_table(cases, match), "table", columns.patient_pattern)
        return cases if task == "classification" else cases.assign(output_names=[match.table.output_names] * len(cases))
    class_paths = [parts[1:] if split else parts for parts, split in zip(directories, cases["split"], strict=True)]
    cases = cases.assign(label=normalize_labels([parts[0] if parts else "" for parts in class_paths]), row=-1)
    if (cases["label"] == "").all():
        raise HrvrlError(f"{directory}: has no directory for each class; give its table of labels with {option}")
    cases.loc[cases["label"] == "", ["status", "reason"]] = "unlabelled", "not in a class directory"
    inner = pd.Series([parts[1] if len(parts) > 1 else "" for parts in class_paths])
    is_patient = inner.str.contains(r"\d") & (inner.map(inner.value_counts()) <= MAX_PATIENT_PHOTO_COUNT)
    return _assign_patients(cases.assign(patient=inner.where(is_patient, "")), "directory", columns.patient_pattern)


def _assign_patients(cases: pd.DataFrame, source: str, pattern: str | None) -> pd.DataFrame:
    """Complete `patient`, whose present values come from `source`, and add `patient_source`.

    A `pattern` overrides those values, and need not match an excluded case. Eye tokens do not complete a table's
    patient column, because their identifiers may denote other patients than the table's do.
    """
    is_given = cases["patient"] != ""
    if pattern is None and source == "table" and is_given.any():
        return cases.assign(patient_source=source)
    names = cases["image"] if pattern is None else cases["image"].where(cases["status"] == "ok", "")
    parsed = [identity.patient for identity in identify_photos(names.tolist(), pattern)]
    if pattern is not None:
        return cases.assign(patient=parsed, patient_source="pattern")
    patients = cases["patient"].where(is_given, pd.Series(parsed))
    return cases.assign(patient=patients, patient_source=is_given.map({True: source, False: "name"}))


def _label_from_table(cases: pd.DataFrame, match: LabelMatch) -> pd.DataFrame:
    path = match.table.path
    cells = {"image": match.table.names, "label": match.table.labels, "patient": match.table.patients}
    table = pd.DataFrame({**cells, "split": _parse_table_splits(pd.Series(match.table.splits), path)})
    cases["row"] = [-1 if row is None else row for row in match.rows]
    matches = table.reindex(cases["row"], fill_value="").set_axis(cases.index)
    cases = cases.assign(label=matches["label"], patient=match.patients)
    cases["split"] = matches["split"].where(matches["split"] != "", cases["split"])
    cases.loc[cases["label"] == "", ["status", "reason"]] = "unlabelled", f"its label in {path.name} is blank"
    cases.loc[cases["row"] < 0, "reason"] = f"not in {path.name}"
    missing = table.iloc[match.unmatched_rows]
    missing = missing.assign(path="", row=missing.index, status="missing", reason=f"in {path.name}, but has no file")
    cases = pd.concat([cases, missing], ignore_index=True)
    return cases if match.has_patients else cases.assign(patient="")  # the files' paths are parsed instead


def _parse_table_splits(cells: pd.Series, path: Path) -> pd.Series:
    splits = cells.map(_parse_split)
    unknown = sorted(set(cells[splits == ""]) - {""})
    if unknown and (splits != "").any():
        raise HrvrlError(f"{path}: the split {format_names(unknown, 3)} is not train, val or test")
    if unknown:
        log.warning("%s: its column of splits (%s) is not train, val or test: ignored", path, format_names(unknown, 3))
    return splits


def _assign_default_split(cases: pd.DataFrame) -> pd.DataFrame:
    """Assign cases without a split to training, or exclude them if other cases are explicitly in training."""
    unassigned = cases["split"] == ""
    if (cases["split"] == "train").any():
        cases.loc[unassigned & (cases["status"] == "ok"), ["status", "reason"]] = (
            "unplaced",
            "not in train, val or test",
        )
    else:
        cases.loc[unassigned, "split"] = "train"
    return cases


def _merge_test_cases(cases: pd.DataFrame, test: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Concatenate both parts. If they share a directory or a table, drop each one's unmatched rows of the other."""
    for part in (cases, test):
        part["file"] = [path and str(Path(path).resolve()) for path in part["path"]]
    if dataset.labels and dataset.test_labels and dataset.labels.samefile(dataset.test_labels):
        both = cases[cases["status"] == "ok"].merge(test[test["status"] == "ok"], on="row")
        if len(ambiguous := both[both["file_x"] != both["file_y"]]):
            raise HrvrlError(
                f"{dataset.labels}: one row fits both {ambiguous['path_x'].iloc[0]} and {ambiguous['path_y'].iloc[0]}; "
                "give the test photographs their own table"
            )
        test = test[test["path"] != ""]
        cases = cases[(cases["path"] != "") | ~cases["row"].isin(test["row"])]
    test = test[(test["label"] != "") | ~test["file"].isin(cases["file"][cases["label"] != ""])]
    replaceable = (cases["status"] != "ok") | (cases["split"] == "test")
    cases = cases[~(replaceable & cases["file"].isin(set(test["file"]) - {""}))]
    if ((cases["split"] == "test") & (cases["status"] == "ok")).any():
        raise HrvrlError(f"{dataset.photos}: has test photographs of its own; leave out --test, or move them")
    return pd.concat([cases, test.assign(split="test")]).drop(columns="file")
