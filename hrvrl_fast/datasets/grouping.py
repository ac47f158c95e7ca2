"""The patients that group a split: detection of an unrecognised identifier, and a description of the grouping."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.tables.patients import MAX_PATIENT_PHOTO_COUNT, NO_PATIENTS, normalize_path, parse_photo_name

MIN_REPEATED_FRACTION = 0.25  # of the names; fewer repeats are more likely copies or coincidences
MIN_PATIENT_COUNT = 4  # more than train, val and test

# The candidates for `--patient-pattern`, in order of preference.
_DIRECTORY_PATTERNS = [r"([^/]+)/[^/]+$", r"([^/]+)/[^/]+/[^/]+$"]
_NUMBER_PATTERNS = [
    r"^(\D*\d+)(?:[\W_]|[a-z]+$)",  # 0149_macula, P12-2, 0149a
    r"^(\D*\d+[\W_]\D*\d+)(?:[\W_]|[a-z]+$)",  # site1_0149_macula
    r"^(\D*\d+(?:[\W_]\D*\d+){2})(?:[\W_]|[a-z]+$)",
]
_OTHER_PATTERNS = [
    r"[\W_](?:left|right|o[dsi]|[lr]e?)[\W_]*(\d{3,})",  # study1_OD_0149, 20230105_OD_0149
    r"^(\D+)[\W_](?:left|right|o[dsi]|[lr]e|[a-z]|\d)$",  # smith_left
    r"^(.+)$",  # left/12 and right/12
]

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"[0-3]\d"
_TIME = r"(?:[ _t-]| at )?[0-2]?\d[\W_]?[0-5]\d(?:[\W_]?[0-5]\d(?:[._]?\d{3})?)?"
_DATE = rf"{_YEAR}[\W_]?{_MONTH}[\W_]?{_DAY}|{_DAY}[\W_]{_DAY}[\W_]{_YEAR}|\d\d{_MONTH}{_DAY}(?=[\W_]\d{{6}})"
_TIMESTAMP = re.compile(rf"(?<!\d)(?:{_DATE})(?:{_TIME})?(?!\d)")

_SOURCES = {
    "table": "the label table",
    "name": "the eye tokens in the names",
    "directory": "the directory names",
    "pattern": "--patient-pattern",
    "run": "this run's data.csv",
}


@dataclass(frozen=True)
class RepeatedIdentifier:
    """The `identifier` that `pattern` finds in the example `names`, which are not known to be of one patient."""

    pattern: str
    identifier: str
    names: list[str]


def find_repeated_identifier(cases: pd.DataFrame) -> RepeatedIdentifier | None:
    """Find an identifier that joins usable `cases` which are not yet of one patient, and so could leak across a split.

    It must lead the name or be a directory, since a later number may be a counter that restarts for each camera or
    class. A timestamp is no identifier. Patients from a table, a directory or a pattern are not questioned.
    """
    cases = cases[(cases["status"] == "ok") & (cases["patient_source"] == "name")]
    class_count = 0 if "output_names" in cases else cases["label"].nunique()  # values are no classes
    min_patient_count = max(MIN_PATIENT_COUNT, class_count + 1)  # fewer identifiers may be the classes
    names = cases["image"].tolist()
    patients = ["" if _TIMESTAMP.fullmatch(patient) else patient for patient in cases["patient"]]
    paths = [normalize_path(name) for name in names]
    stems = [path.rpartition("/")[2] for path in paths]
    # Equal names in different directories count once: IDRiD restarts its numbers in the test set.
    keys = [
        patient or f"{parse_photo_name(path).eye}/{stem}"
        for patient, path, stem in zip(patients, paths, stems, strict=True)
    ]
    for pattern in (*_DIRECTORY_PATTERNS, *_NUMBER_PATTERNS, *_OTHER_PATTERNS):
        groups: dict[str, dict[str, str]] = defaultdict(dict)  # by identifier, then by key: an example name
        texts, pattern_keys = (paths, paths) if "/" in pattern else (stems, keys)
        for name, patient, text, key in zip(names, patients, texts, pattern_keys, strict=True):
            if (not patient or pattern in _NUMBER_PATTERNS) and (identifier := _extract_identifier(pattern, text)):
                groups[identifier].setdefault(key, name)
        sizes = [len(group) for group in groups.values() if 1 < len(group) <= MAX_PATIENT_PHOTO_COUNT]
        if _are_patient_sizes(sizes, len(set(pattern_keys)), min_patient_count):
            identifier = next(value for value, group in groups.items() if len(group) in sizes)
            return RepeatedIdentifier(pattern, identifier, list(groups[identifier].values()))
    return None


def require_known_patients(cases: pd.DataFrame, source: Path) -> None:
    """Raise HrvrlError, naming `source` and suggesting a pattern, if `find_repeated_identifier` finds one."""
    if repeated := find_repeated_identifier(cases):
        raise HrvrlError(
            f"{source}: many names repeat an identifier, so a patient could be in both training and validation: "
            f"{format_names(repeated.names, 3)} share {repeated.identifier!r}. If that is the patient, give "
            f"--patient-pattern '{repeated.pattern}', a pattern of your own, or a table with a patient column. "
            f"If each photograph is its own patient, give --patient-pattern {NO_PATIENTS}"
        )


def _extract_identifier(pattern: str, text: str) -> str:
    """Return the group of `pattern` in `text`, or "" if it does not match or ends within a timestamp."""
    match = re.search(pattern, text)
    if not match or any(timestamp.start() < match.end(1) <= timestamp.end() for timestamp in _TIMESTAMP.finditer(text)):
        return ""
    return match[1]


def _are_patient_sizes(sizes: Sequence[int], name_count: int, min_patient_count: int) -> bool:
    """Return whether groups of `sizes` are many and small, as patients are. Sites and cameras are few and large."""
    is_common = len(sizes) >= min_patient_count and sum(sizes) >= MIN_REPEATED_FRACTION * name_count
    return is_common and sum(sizes) / len(sizes) <= 2 * len(sizes)


def describe_grouping(cases: pd.DataFrame) -> str:
    """Return a sentence with the source, the count and an example of the patients of the usable `cases`."""
    cases = cases[cases["status"] == "ok"]
    known, parts = cases[cases["patient"] != ""], []
    for source, rows in known.groupby("patient_source"):
        example = f"{rows['image'].iloc[0]} is patient {rows['patient'].iloc[0]}"
        counts = f"{len(rows):,} photographs of {rows['patient'].nunique():,} patients"
        parts.append(f"{counts}, from {_SOURCES[str(source)]} ({example})")
    if unknown_count := len(cases) - len(known):
        parts.append(f"{unknown_count:,} photographs with no known patient, each counted as its own")
    return f"The split is grouped by {'patient' if len(known) else 'photograph'}: {'; '.join(parts)}"
