"""Column detection for label tables, and the normalisation of labels and class names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hrvrl_fast.data.photos import normalize_file_name
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.tables.names import has_file_names, normalize_text
from hrvrl_fast.tables.reader import Block, read_blocks

MAX_CLASSES = 100

# Headings, in lower case with only their letters and digits.
_HEADINGS = {
    "image": re.compile(r"(image|img|photo|photograph|picture|file|imagefile|fundus)s?(name|id|path)?|idcode|path"),
    "label": re.compile(r"(true)?(label|class|diagnosis|grade|level|target)s?|groundtruth|ytrue"),
    "patient": re.compile(r"(patient|subject|participant|person)s?(id|no|nr|num|number|code|name)?|pid|mrn"),
}
_GENERIC_HEADINGS = {"id", "name"}
_BLANKS = {"", "na", "n/a", "<na>", "nan", "null", "-", "?"}  # not "none", which is a grade
_BLANKS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # failed formulas
_INTEGER = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE][+-][0-9]{1,2}")


@dataclass(frozen=True)
class Columns:
    """How to read a label table. A column that is None is detected by its conventional heading.

    Attributes:
        image: The heading of the photograph names, or two headings separated by a comma for a column for each eye.
        label: The heading of the labels, two headings as for `image`, or the headings of a multilabel task.
        patient: The heading of the patients.
        label_map: `FROM=TO,...`, which translates labels into classes.
        patient_pattern: A regular expression that finds the patient in a photograph's name.
    """

    image: str | None = None
    label: str | None = None
    patient: str | None = None
    label_map: str | None = None
    patient_pattern: str | None = None

    def is_expected_heading(self, heading: str) -> bool:
        """Return whether `heading` is specified here or is conventional."""
        specified = [
            name for text in (self.image, self.label, self.patient) if text for name in (text, *text.split(","))
        ]
        key = normalize_heading(heading)
        is_named = key in _GENERIC_HEADINGS or key in map(normalize_heading, specified)
        return is_named or any(regex.fullmatch(key) for regex in _HEADINGS.values())

    def find_headings(self, path: Path, role: str, headings: Iterable[str]) -> list[str]:
        """Return the specified headings for `role`, else the conventional one, if any.

        Raises `HrvrlError` if a specified heading is missing, or if a heading is ambiguous.
        """
        headings, specified = list(headings), getattr(self, role) or None
        selected = []
        for name in _split_headings(role, headings, specified) if specified else [None]:
            matches = _list_matches(role, headings, name)
            if specified and not matches:
                raise HrvrlError(f"{path}: has no {role} column {name!r}; choose from {format_names(headings)}")
            if len(matches) > 1:
                raise create_ambiguity_error(path, role, matches)
            selected += matches
        return list(dict.fromkeys(selected))

    def find_heading(self, path: Path, role: str, headings: Iterable[str]) -> str | None:
        """Like `find_headings`, for a table that has at most one column for `role`."""
        if len(matches := self.find_headings(path, role, headings)) > 1:
            raise create_ambiguity_error(path, role, matches)
        return matches[0] if matches else None


def is_conventional_heading(role: str, heading: str) -> bool:
    """Return whether `heading` is a usual heading of the "image", "label" or "patient" column."""
    return bool(_HEADINGS[role].fullmatch(normalize_heading(heading)))


def _list_matches(role: str, headings: Iterable[str], name: str | None) -> list[str]:
    """Return the `headings` that match `name` or, without it, that are conventional for `role`."""
    keys = {heading: re.sub(r"\(column \d+\)\Z", "", heading) for heading in headings}
    if name is None:
        return [heading for heading, key in keys.items() if is_conventional_heading(role, key)]
    if name in keys:
        return [name]
    return [heading for heading, key in keys.items() if normalize_heading(key) == normalize_heading(name)]


def find_column(path: Path, headings: Iterable[str], name: str) -> str | None:
    """Return the one of `headings` that `name` spells, or None. Raises `HrvrlError` if there are several."""
    if len(matches := _list_matches("label", headings, name)) > 1:
        raise HrvrlError(f"{path}: has several columns {name!r}; choose from {format_names(matches)}")
    return matches[0] if matches else None


def _split_headings(role: str, headings: list[str], text: str) -> list[str]:
    """Split `text` at its commas, except those inside one of `headings`."""
    parts, names = text.split(","), []
    while parts:
        counts = (n for n in range(len(parts), 1, -1) if _list_matches(role, headings, ",".join(parts[:n])))
        count = next(counts, 1)
        names.append(",".join(parts[:count]))
        del parts[:count]
    return names


def create_ambiguity_error(path: Path, role: str, choices: Sequence[str]) -> HrvrlError:
    """Return the error for a `role` that any of the headings `choices` could have."""
    return HrvrlError(
        f"{path}: cannot tell which is the {role} column; give --{role}-column, one of {format_names(choices)}"
    )


def normalize_heading(heading: str) -> str:
    """Return the letters and digits of `heading` in lower case."""
    return re.sub(r"[\W_]", "", normalize_text(heading))


def _normalize_integer(text: str) -> str:
    """`2.0`, `2,0` and `2.0e+00` give `2`. Other text stays as it is."""
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return match[1] if (match := _INTEGER.fullmatch(text)) else text


def normalize_label(label: str) -> str:
    """Return a key that is equal for all spellings of a label or patient: `Mild` and `mild`; `2`, `02` and `2.0`."""
    text = _normalize_integer(normalize_text(label))
    return (text.lstrip("0") or "0") if text.isdigit() else text


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or marks a missing value, as `NA` does."""
    return cell.lower() in _BLANKS


def normalize_labels(cells: Sequence[str]) -> list[str]:
    """Return each label or patient in its most frequent spelling. `2.0` becomes `2`, and `NA` becomes blank."""
    spellings: dict[str, str] = {}
    normalized = {}
    for cell, _ in sorted(Counter(cells).items(), key=lambda item: (-item[1], item[0])):
        text = "" if is_blank(cell) else _normalize_integer(" ".join(unescape_cell(cell).split()))
        normalized[cell] = spellings.setdefault(normalize_label(text), text)
    return [normalized[cell] for cell in cells]


def sort_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct non-blank `labels` in natural order. Raises `HrvrlError` above `MAX_CLASSES`."""
    classes = set(labels) - {""}
    if len(classes) > MAX_CLASSES:
        raise HrvrlError(
            f"{len(classes):,} different labels ({format_names(sorted(classes), 4)}), but the limit is {MAX_CLASSES} "
            "classes; is this the right label column?"
        )

    def get_sort_key(label: str) -> tuple[list[str | float], str]:
        parts = re.split(r"((?:^-)?[0-9]+(?:\.[0-9]+)?)", normalize_file_name(label))
        return [float(part) if index % 2 else part for index, part in enumerate(parts)], label

    return tuple(sorted(classes, key=get_sort_key))


def find_class_indices(labels: Sequence[str], classes: Sequence[str], display_names: Sequence[str] = ()) -> np.ndarray:
    """Return the index of each label in `classes`, else in their `display_names`, in any spelling. -1 for neither."""
    exact = {name: index for index, name in enumerate(classes)}
    normalized = {
        normalize_label(name): index for names in (display_names, classes) for index, name in enumerate(names)
    }
    indices = {label: exact.get(label, normalized.get(normalize_label(label), -1)) for label in set(labels)}
    return np.array([indices[label] for label in labels], np.int64)


def resolve_class_names(
    names: Iterable[object], classes: Sequence[str], display_names: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return user-typed `names` in the spelling of `classes`. Each may also be one of the classes' `display_names`.

    Raises:
        HrvrlError: If a name is neither.
    """
    texts = [str(name) for name in names]
    indices = find_class_indices(texts, classes, display_names)
    if (indices < 0).any():
        choices = format_names(classes) + (f", or {format_names(display_names)}" if display_names else "")
        raise HrvrlError(f"there is no class {texts[indices.argmin()]!r}; choose from {choices}")
    return tuple(classes[index] for index in indices)


def list_image_candidates(path: Path, block: Block, columns: Columns) -> list[str]:
    """Return the columns with a conventional image heading, else with file names, else with a heading such as `ID`."""
    specified = filter(None, (columns.label, columns.patient))
    excluded = [heading for name in specified for heading in _list_matches("image", block.columns, name)]
    headings = [heading for heading in block.columns if heading not in excluded]
    if conventional := _list_matches("image", headings, None):
        return conventional
    if has_file_names(headings):
        raise HrvrlError(f"{path}: has no header; add a first row that names the columns, such as image,label")
    with_file_names = [heading for heading in headings if has_file_names(block.columns[heading])]
    return with_file_names or [heading for heading in headings if normalize_heading(heading) in _GENERIC_HEADINGS]


def find_image_column(path: Path, block: Block, columns: Columns) -> str:
    """Return the only image column of `block`. Raises `HrvrlError` if there is none, or if there are several."""
    if columns.image:
        choices = columns.find_headings(path, "image", block.columns)
    else:
        choices = list_image_candidates(path, block, columns)
    if len(choices) != 1:
        raise create_ambiguity_error(path, "image", choices or list(block.columns))
    return choices[0]


def read_table(path: Path, columns: Columns) -> Block:
    """Read all rows of the table at `path`, without the columns that have neither a heading nor a value."""
    blocks = read_blocks(path, columns.is_expected_heading)
    table = next(blocks)
    for block in blocks:
        table.lines.extend(block.lines)
        for heading, cells in block.columns.items():
            table.columns[heading].extend(cells)
    used = {name: cells for name, cells in table.columns.items() if not name.startswith("(column") or any(cells)}
    return Block(table.lines, used)
