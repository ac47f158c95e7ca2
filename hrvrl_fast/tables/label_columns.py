"""Decides which columns of a label table hold the names, labels, patients, splits and eyes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.tables.label_values import is_flag_column
from hrvrl_fast.tables.labels import (
    MAX_CLASSES,
    Columns,
    create_ambiguity_error,
    is_conventional_heading,
    list_image_candidates,
    normalize_heading,
)
from hrvrl_fast.tables.patients import EYE_TOKENS
from hrvrl_fast.tables.reader import Block

_SPLIT_HEADINGS = {"split", "subset", "partition", "set"}
_EYE_HEADINGS = {"eye", "side", "eyeside", "laterality"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")  # also splits camel case


@dataclass(frozen=True)
class LabelSource:
    """The headings of a column of names and of their labels, and the `eye` to which those labels are limited."""

    name: str
    labels: tuple[str | None, ...]  # one for each of `LabelHeadings.output_names`
    eye: str = ""


@dataclass(frozen=True)
class LabelHeadings:
    """The columns of a label table. There are several `sources` if it has a column for each eye."""

    sources: list[LabelSource]
    output_names: tuple[str, ...]  # the name of each label column, or of each pair of them; several only if multilabel
    patient: str | None
    split: str | None
    eye: str | None


def parse_eye(text: str) -> tuple[str, str]:
    """Return the eye that a heading, cell or file name denotes, or "" for none or both, and its other words."""
    words = [word.lower() for word in _WORD.findall(text)]
    eyes = {EYE_TOKENS[word] for word in words if word in EYE_TOKENS}
    return eyes.pop() if len(eyes) == 1 else "", "".join(word for word in words if word not in EYE_TOKENS)


def _find_eye_columns(headings: Iterable[str]) -> dict[str, str]:
    """Return the eye of each heading that has a counterpart for the other eye."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for heading in headings:
        eye, other_words = parse_eye(heading)
        if eye:
            pairs[other_words][eye] = heading
    return {heading: eye for pair in pairs.values() if len(pair) == 2 for eye, heading in pair.items()}


def _parse_lone_eye(heading: str) -> str:
    """Return the eye of a heading without a counterpart. A single letter is none: `R grade` grades retinopathy."""
    return parse_eye(" ".join(word for word in _WORD.findall(heading) if len(word) > 1))[0]


def _is_eye_pair(headings: list[str]) -> bool:
    return len(headings) == len(_find_eye_columns(headings)) == 2


def find_label_columns(
    path: Path, table: Block, columns: Columns, task: TaskKind = "classification", output_names: Sequence[str] = ()
) -> LabelHeadings:
    """Detect the columns of `table` that `columns` does not specify. Raises `HrvrlError` if one is ambiguous.

    The `output_names` of a regression or multilabel model are the default label columns, and give their order.
    """
    headings, eyes = list(table.columns), _find_eye_columns(table.columns)
    patient = columns.find_heading(path, "patient", headings) if columns.patient else None
    if columns.image:
        images = columns.find_headings(path, "image", headings)
    else:
        images = list_image_candidates(path, table, columns)
        if not any(is_conventional_heading("image", heading) for heading in images):
            images = [heading for heading in eyes if is_conventional_heading("image", parse_eye(heading)[1])] or images
        if not (images and (len(images) == 1 or _is_eye_pair(images))):
            patient = None if images else patient or columns.find_heading(path, "patient", headings)
            if not patient:
                raise create_ambiguity_error(path, "image", images or headings)
            images = [patient]
    others = [heading for heading in headings if heading not in images]
    patient = patient or columns.find_heading(path, "patient", others)
    if not patient and len(images) == 1 and is_conventional_heading("patient", images[0]):
        patient = images[0]
    others = [heading for heading in others if heading != patient]
    outputs = _find_outputs(path, table, others, columns, task, output_names)
    others = [heading for heading in others if not any(heading in labels for labels in outputs.values())]

    def find_other(names: set[str]) -> str | None:
        return next((heading for heading in others if normalize_heading(heading) in names), None)

    # An `ID` column whose values stand for several photographs groups them, like a patient column.
    identifier = None if patient else find_other({"id"})
    if identifier and len(set(table.columns[identifier])) < len(table.lines) * len(images):
        patient = identifier
    # In a multilabel table with a row for each photograph, the `OD` of `OD pallor` is the optic disc and not an eye.
    has_lone_eyes = len(outputs) == 1 or len(images) > 1 or images[0] == patient
    sources = _merge_sources([_pair_columns(path, images, labels, eyes, has_lone_eyes) for labels in outputs.values()])
    return LabelHeadings(sources, tuple(outputs), patient, find_other(_SPLIT_HEADINGS), find_other(_EYE_HEADINGS))


def _find_outputs(
    path: Path, table: Block, headings: list[str], columns: Columns, task: TaskKind, output_names: Sequence[str]
) -> dict[str, list[str]]:
    """Return the label columns among `headings` by output name: one column, one for each eye, or none."""
    if task != "classification" and output_names and not columns.label:
        outputs = _select_outputs(_group_eye_pairs(headings), output_names)
        if any(outputs.values()):
            _warn_of_absent_outputs(path, outputs)
            return outputs
        if task == "multilabel":
            raise HrvrlError(
                f"{path}: has no column for any of the labels {format_names(output_names)}; "
                "give --label-column for each of them, in that order"
            )
    if task != "multilabel":
        labels = _find_label_headings(path, headings, columns)
        return {(output_names[0] if output_names else next(iter(_group_eye_pairs(labels)))): labels}
    labels = columns.find_headings(path, "label", headings) if columns.label else _find_flags(path, table, headings)
    if len(outputs := _group_eye_pairs(labels)) > MAX_CLASSES:
        raise HrvrlError(f"{path}: has {len(outputs):,} label columns, but the limit is {MAX_CLASSES}")
    return _assign_outputs(path, outputs, output_names) if output_names else outputs


def _group_eye_pairs(headings: list[str]) -> dict[str, list[str]]:
    """Group `headings` by output name. The pair `left_glaucoma` and `right_glaucoma` is named `glaucoma`."""
    eyes, groups = _find_eye_columns(headings), defaultdict(list)
    for heading in headings:
        groups[heading in eyes, parse_eye(heading)[1] if heading in eyes else heading].append(heading)
    outputs: dict[str, list[str]] = {}
    for (is_pair, _), group in groups.items():
        words = [word for word in re.findall(rf"[0-9]+|{_WORD.pattern}", group[0]) if word.lower() not in EYE_TOKENS]
        name = "_".join(words) if is_pair else group[0]
        outputs[name if name and not (is_pair and name in headings) else group[0]] = group
    return outputs


def _select_outputs(outputs: dict[str, list[str]], output_names: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns in `outputs` of each of `output_names`, which may be spelt differently."""
    normalized = {normalize_heading(name): labels for name, labels in outputs.items()}
    return {name: outputs.get(name) or normalized.get(normalize_heading(name), []) for name in output_names}


def _assign_outputs(path: Path, outputs: dict[str, list[str]], output_names: Sequence[str]) -> dict[str, list[str]]:
    """Assign the specified `outputs` to `output_names`: by name, and the others in order if they are as many."""
    assigned = _select_outputs(outputs, output_names)
    unassigned = [name for name, labels in outputs.items() if labels not in assigned.values()]
    absent = [name for name, labels in assigned.items() if not labels]
    if unassigned and len(unassigned) != len(absent):
        raise HrvrlError(
            f"{path}: the column {unassigned[0]!r} is not one of the labels {format_names(output_names)}; "
            "give it a label's name, or give --label-column for each label, in that order"
        )
    for name, column in zip(absent, unassigned, strict=False):
        log.info("%s: the column %r is read as the label %r.", path.name, column, name)
        assigned[name] = outputs[column]
    _warn_of_absent_outputs(path, assigned)
    return assigned


def _warn_of_absent_outputs(path: Path, outputs: dict[str, list[str]]) -> None:
    if absent := [name for name, labels in outputs.items() if not labels]:
        log.warning("%s: these labels have no column, and are unknown: %s", path, format_names(absent))


def _find_flags(path: Path, table: Block, headings: list[str]) -> list[str]:
    """Return the label columns of a multilabel table that has no other columns but the recognised ones."""
    recognised = {"id", *_SPLIT_HEADINGS, *_EYE_HEADINGS}
    choices = [
        name for name in headings if normalize_heading(name) not in recognised and not name.startswith("(column")
    ]
    flags = [heading for heading in choices if is_flag_column(table.columns[heading])]
    if not flags or flags != choices:
        hint = (
            f"the columns of 0/1 or yes/no are {format_names(flags, 30)}" if flags else "none holds only 0/1 or yes/no"
        )
        raise HrvrlError(f"{path}: cannot tell which are the label columns; give --label-column for each; {hint}")
    return flags


def _find_label_headings(path: Path, headings: list[str], columns: Columns) -> list[str]:
    """Return the specified or conventional label columns among `headings`, else the only column or pair of them."""
    if labels := columns.find_headings(path, "label", headings):
        return labels
    conventional = [heading for heading in headings if is_conventional_heading("label", parse_eye(heading)[1])]
    if _is_eye_pair(conventional):
        return conventional
    choices = [heading for heading in headings if normalize_heading(heading) not in _SPLIT_HEADINGS]
    choices = [heading for heading in choices if not heading.startswith("(column")] or choices
    choices = [heading for heading in choices if normalize_heading(heading) not in {"id", *_EYE_HEADINGS}] or choices
    if not choices:
        raise HrvrlError(f"{path}: has no label column beside its names; add one with the heading label")
    if len(choices) > 1 and not _is_eye_pair(choices):
        hint = "; for a column for each eye, give the option twice" if _find_eye_columns(choices) else ""
        raise HrvrlError(f"{create_ambiguity_error(path, 'label', choices)}{hint}")
    return choices


def _pair_columns(
    path: Path, images: list[str], labels: list[str], eyes: dict[str, str], has_lone_eyes: bool
) -> list[LabelSource]:
    """Give each column of `images` its label columns: by their `eyes`, else the only one, else in the given order."""
    if not labels:
        return [LabelSource(image, (None,)) for image in images]
    labels_by_eye = {eyes[label]: label for label in labels if label in eyes}
    if len(labels_by_eye) == len(labels) and (len(images) == 1 or all(image in eyes for image in images)):
        if images[0] in eyes:
            return [LabelSource(image, (labels_by_eye.get(eyes[image]),)) for image in images]
        return [LabelSource(images[0], (labels_by_eye.get(eye),), eye) for eye in ("left", "right")]
    if has_lone_eyes and len(labels) == 1 and (eye := _parse_lone_eye(labels[0])):
        return [
            LabelSource(image, (labels[0] if eyes.get(image, eye) == eye else None,), eyes.get(image, eye))
            for image in images
        ]
    if len(labels) not in (1, len(images)):
        raise HrvrlError(
            f"{path}: the label columns {format_names(labels)} are not one for each eye, as left_grade and right_grade "
            "are; give one --label-column, or train with --task multilabel"
        )
    return [LabelSource(image, (labels[index % len(labels)],)) for index, image in enumerate(images)]


def _merge_sources(outputs: list[list[LabelSource]]) -> list[LabelSource]:
    """Join the sources of several `outputs`. A label that is not limited to an eye applies to both eyes."""
    if len(outputs) == 1:
        return outputs[0]

    def find_label(sources: list[LabelSource], name: str, eye: str) -> str | None:
        matches = (source for source in sources if source.name == name and (not eye or source.eye in ("", eye)))
        return next((source.labels[0] for source in matches), None)

    names = dict.fromkeys(source.name for source in outputs[0])
    has_eyes = len(names) == 1 and any(source.eye for sources in outputs for source in sources)
    return [
        LabelSource(name, tuple(find_label(sources, name, eye) for sources in outputs), eye)
        for name in names
        for eye in (("left", "right") if has_eyes else ("",))
    ]
