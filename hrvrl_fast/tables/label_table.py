"""Reads a label table, and matches photographs to its rows by their names or by their patients."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.tables.label_columns import LabelHeadings, find_label_columns, parse_eye
from hrvrl_fast.tables.label_map import apply_label_map
from hrvrl_fast.tables.label_values import decode_values, encode_values, parse_flags, parse_numbers
from hrvrl_fast.tables.labels import Columns, find_column, normalize_label, normalize_labels, read_table
from hrvrl_fast.tables.names import match_names
from hrvrl_fast.tables.patients import NO_PATIENTS, fill_patients, identify_photos, normalize_path, parse_photo_name
from hrvrl_fast.tables.reader import Block

_BOTH_EYES = {"both", "ou", "bilateral"}
_REVISION = re.compile(r"(?<![a-z])[lr][0-9]+", re.IGNORECASE)  # the `r2` of `grades_r2.csv` is not an eye


@dataclass(frozen=True)
class LabelTable:
    """A label table with one row for each name and eye. A cell is blank where its value is unknown."""

    path: Path
    names: list[str]  # of photographs, or of patients
    eyes: list[str]  # "left", "right", or the text of an eye cell that is neither
    labels: list[str]  # class names before `--label-map`, or the canonical strings of values after it
    patients: list[str]
    splits: list[str]
    has_patients: bool  # whether `patients` are stated by the table, and not parsed from `names`
    has_patient_names: bool  # whether `names` is the patient column
    output_names: tuple[str, ...]  # the names of the values in each of `labels`
    block: Block  # every column of the file
    block_rows: list[int]  # the index in `block` of each row

    def get_column(self, heading: str) -> list[str] | None:
        """Return each row's cell in the file's column `heading`, or None if there is no such column."""
        if (column := find_column(self.path, self.block.columns, heading)) is None:
            return None
        cells = normalize_labels(self.block.columns[column])
        return [cells[row] for row in self.block_rows]


@dataclass(frozen=True)
class LabelMatch:
    """The rows of `table` for a list of photographs. Several photographs of one patient may share a row."""

    table: LabelTable
    rows: list[int | None]
    patients: list[str]  # of each photograph
    has_patients: bool  # whether `patients` are stated by the table, and not parsed from names
    unmatched_rows: list[int]  # the labelled rows that have no photograph

    def select_cells(self, cells: Sequence[str]) -> list[str]:
        """Return each photograph's value in `cells`, a column of `table`, or "" if it has no row."""
        return ["" if row is None else cells[row] for row in self.rows]

    def select_values(self) -> np.ndarray:
        """Return each photograph's regression or multilabel values, float64 [N, K], with NaN for a missing one."""
        return decode_values(self.select_cells(self.table.labels), len(self.table.output_names))


def read_labels(
    path: str | Path,
    columns: Columns | None = None,
    task: TaskKind = "classification",
    output_names: Sequence[str] = (),
) -> LabelTable:
    """Read the label table at `path` for `task`.

    The `output_names` of a regression or multilabel model are the default label columns, and give the values' order.

    Raises:
        HrvrlError: If the table is invalid, or if `columns` leaves a choice open.
    """
    path, columns = Path(path), columns or Columns()
    output_names = () if task == "classification" else output_names
    table = read_table(path, replace(columns, label=columns.label or ",".join(output_names)))
    headings = find_label_columns(path, table, columns, task, output_names)

    def get_cells(heading: str | None) -> list[str]:
        return table.columns[heading] if heading else [""] * len(table.lines)

    names = [unescape_cell(cell) for source in headings.sources for cell in get_cells(source.name)]
    if not any(names):
        raise HrvrlError(f"{path}: the image column {headings.sources[0].name!r} is empty")
    if task == "classification":
        labels = normalize_labels([cell for source in headings.sources for cell in get_cells(source.labels[0])])
    else:
        labels = encode_values(_parse_values(path, table, headings, task, columns.label_map))
    patients, splits = normalize_labels(get_cells(headings.patient)), normalize_labels(get_cells(headings.split))
    if any(patients) and (unknown := patients.count("")):
        log.warning("%s: rows with no patient, each counted as a patient of its own: %d", path, unknown)
    source_count, row_count = len(headings.sources), len(table.lines)
    lines = table.lines * source_count
    has_several_images = len({source.name for source in headings.sources}) > 1
    row_names = [next(filter(None, names[row::row_count]), "") for row in range(row_count)]
    if nameless := [lines[row] for row, label in enumerate(labels) if label and not row_names[row % row_count]]:
        log.warning("%s: labelled rows with no name, left out: %d, from line %d on", path, len(nameless), nameless[0])
    has_patients = any(patients) or has_several_images
    patients = fill_patients(row_names, patients)
    if has_several_images:  # the photographs of one row are of one patient
        patients = [patient or name for patient, name in zip(patients, row_names, strict=True)]

    row_eyes = [_parse_eye_cell(cell) for cell in normalize_labels(get_cells(headings.eye))]
    eyes = [source.eye or eye for source in headings.sources for eye in row_eyes]
    values = {"label": labels, "patient": patients * source_count, "split": splits * source_count}
    rows = _find_distinct_rows(path, lines, names, eyes, values)
    names, eyes, labels, patients, splits = ([cells[row] for row in rows] for cells in (names, eyes, *values.values()))
    has_patient_names, block_rows = headings.sources[0].name == headings.patient, [row % row_count for row in rows]
    return LabelTable(
        path,
        names,
        eyes,
        labels,
        patients,
        splits,
        has_patients,
        has_patient_names,
        headings.output_names,
        table,
        block_rows,
    )


def _parse_values(
    path: Path, table: Block, headings: LabelHeadings, task: TaskKind, label_map: str | None
) -> np.ndarray:
    """Return the values [sources * rows, K] in the label columns of `table`, after `label_map`."""
    used = list(dict.fromkeys(heading for source in headings.sources for heading in source.labels if heading))
    cells = apply_label_map([cell for heading in used for cell in table.columns[heading]], label_map)
    parse_cells, row_count = parse_numbers if task == "regression" else parse_flags, len(table.lines)
    values: dict[str | None, np.ndarray] = {None: np.full(row_count, np.nan)}
    for index, heading in enumerate(used):
        column = cells[index * row_count : (index + 1) * row_count]
        values[heading] = parse_cells(column, f"{path}, column {heading!r}", table.lines)
    return np.vstack([np.column_stack([values[heading] for heading in source.labels]) for source in headings.sources])


def _parse_eye_cell(cell: str) -> str:
    return "" if not cell or cell.lower() in _BOTH_EYES else parse_eye(cell)[0] or cell


def _find_distinct_rows(
    path: Path, lines: list[int], names: list[str], eyes: list[str], values: dict[str, list[str]]
) -> list[int]:
    """Return the first row of each name and eye. Raises `HrvrlError` if a repetition has different `values`."""
    first_rows: dict[tuple[str, str], int] = {}
    for row, (name, eye) in enumerate(zip(names, eyes, strict=True)):
        if name and (first := first_rows.setdefault((name, eye), row)) != row:
            for role, cells in values.items():
                if cells[first] != cells[row]:
                    raise HrvrlError(
                        f"{path}, lines {lines[first]} and {lines[row]}: {name!r} has two {role}s, "
                        f"{cells[first]!r} and {cells[row]!r}"
                    )
    return list(first_rows.values())


def match_labels(
    names: Sequence[str],
    path: Path,
    columns: Columns,
    source: object,
    patients: Sequence[str] = (),
    task: TaskKind = "classification",
    output_names: Sequence[str] = (),
    eyes: Sequence[str] = (),
) -> LabelMatch:
    """Read the label table at `path`, and find the row of each photograph in `names`.

    A photograph is matched by its name. It is matched by its patient if the table has no image column, or if no name
    matches. `patients` are the photographs' patients if they are known, and `source` is where the photographs are.
    `task` and `output_names` are those of `read_labels`. `eyes` are the photographs' known eyes, or "", which take
    priority over the eye tokens in `names`.

    Raises:
        HrvrlError: If the table is invalid or matches no photograph, or if a match is ambiguous.
    """
    table = read_labels(path, columns, task, output_names)
    rows_by_name: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(table.names):
        rows_by_name[name].append(row)
    keys = list(rows_by_name)
    by_name = [None if index is None else keys[index] for index in match_names(names, keys, path)]
    by_patient: list[str | None] = [None] * len(names)
    if table.has_patient_names or not any(by_name):
        by_patient = _match_patients(_list_patients(names, patients, columns, table), keys, path)
    if not any(by_name) and not any(by_patient):
        raise HrvrlError(
            f"{path}: none of its names ({format_names(keys, 2)}) is in {source} ({format_names(names, 2)}), as a "
            "photograph or as a patient; is this the right table, and the right --image-column?"
        )

    # PAPILA's `patient_data_od.xlsx` grades right eyes only, although its rows name just the patient.
    is_one_eye = any(by_patient) and not any(table.eyes) and len(path.stem) > 1  # `l.csv` is short for labels
    table_eye = parse_eye(_REVISION.sub("", path.stem))[0] if is_one_eye else ""
    if any(by_patient):
        scope = f"{table_eye} eye, as the file's name says" if table_eye else "photographs"
        log.info("%s: its rows are patients; each labels that patient's %s.", path.name, scope)
    rows: list[int | None] = []
    used_rows: set[int] = set()
    for name, eye, name_key, patient_key in zip(names, eyes or [""] * len(names), by_name, by_patient, strict=True):
        if name_key:
            rows.append(_select_photo_row(name, eye, rows_by_name[name_key], table))
            used_rows.update(rows_by_name[name_key])
        elif patient_key:
            rows.append(_select_patient_row(name, eye, rows_by_name[patient_key], table, table_eye))
        else:
            rows.append(None)
    used_rows.update(row for row in rows if row is not None)
    photo_patients = [
        (table.patients[rows_by_name[key][0]] if (key := name_key or patient_key) else "") or patient_key or ""
        for name_key, patient_key in zip(by_name, by_patient, strict=True)
    ]
    unmatched_rows = [row for row, label in enumerate(table.labels) if label and row not in used_rows]
    return LabelMatch(table, rows, photo_patients, table.has_patients or any(by_patient), unmatched_rows)


def _list_patients(names: Sequence[str], patients: Sequence[str], columns: Columns, table: LabelTable) -> list[str]:
    """Return each photograph's patient, from `--patient-pattern`, `patients`, its name or its directory."""
    pattern = None if columns.patient_pattern == NO_PATIENTS else columns.patient_pattern
    if pattern is None and any(patients):
        return list(patients)
    parsed = [identity.patient for identity in identify_photos(names, pattern)]
    if not table.has_patient_names:  # the class directory `1/` must not match an image ID of 1
        return parsed
    directories = (normalize_path(name).rpartition("/")[0].rpartition("/")[2] for name in names)
    return [patient or directory for patient, directory in zip(parsed, directories, strict=True)]


def _match_patients(patients: list[str], keys: list[str], path: Path) -> list[str | None]:
    """Return the one of `keys` that denotes each of `patients`, or None. The key `#901` also denotes `RET901`."""
    keys_by_id: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        keys_by_id[normalize_label(key.lstrip("#"))].append(key)
    matches: dict[str, str] = {}
    owners: dict[str, str] = {}
    for patient in filter(None, dict.fromkeys(patients)):
        patient_id, numbers = normalize_label(patient.lstrip("#")), re.findall("[0-9]+", patient)
        is_number_match = patient_id not in keys_by_id and len(numbers) == 1
        candidates = keys_by_id.get(normalize_label(numbers[0]) if is_number_match else patient_id, [])
        if len(candidates) > 1:
            raise HrvrlError(f"{path}: the patient {patient!r} fits several rows: {format_names(candidates, 4)}")
        if candidates:
            matches[patient] = candidates[0]
            if (other := owners.setdefault(candidates[0], patient_id)) != patient_id:
                raise HrvrlError(
                    f"{path}: the row {candidates[0]!r} fits the patients {other!r} and {patient_id!r}; "
                    "write the whole patient ID in the table"
                )
    return [matches.get(patient) for patient in patients]


def _select_photo_row(name: str, eye: str, rows: list[int], table: LabelTable) -> int:
    """Choose among the `rows` of the photograph `name`, which are one for each eye if there are several."""
    if len(rows) == 1:
        return rows[0]
    eye = eye or parse_photo_name(name).eye
    if own_rows := [row for row in rows if eye and table.eyes[row] == eye]:
        return own_rows[0]
    labelled = [row for row in rows if table.labels[row]] or rows
    if len({table.labels[row] for row in labelled}) > 1:
        raise _create_eye_error(name, table)
    return labelled[0]


def _select_patient_row(name: str, eye: str, rows: list[int], table: LabelTable, table_eye: str) -> int | None:
    """Choose among the `rows` of a patient by `eye`, else by that in `name`. None if no row is for that eye."""
    eyes = {table.eyes[row] or table_eye: row for row in rows}
    if unknown := sorted(set(eyes) - {"left", "right", ""}):
        raise HrvrlError(f"{table.path}: the eye {unknown[0]!r} of {table.names[rows[0]]!r} is not left or right")
    if eye := eye or parse_photo_name(name).eye:
        return eyes.get(eye, eyes.get(""))
    if ("" not in eyes and len(eyes) < 2) or len({table.labels[row] for row in rows}) > 1:
        raise _create_eye_error(name, table)
    return rows[0]


def _create_eye_error(name: str, table: LabelTable) -> HrvrlError:
    return HrvrlError(
        f"{table.path}: its labels are for one eye each, but the name {name!r} shows no eye, as 10_left does; "
        "give a table with one label for each photograph"
    )
