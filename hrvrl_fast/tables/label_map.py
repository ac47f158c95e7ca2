"""`--label-map`, `--class-names`, and the checks that labels fit a model's classes."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.tables.labels import find_class_indices, normalize_label, normalize_labels, resolve_class_names

CLASS_SEPARATOR = "+"  # a label such as `2+3+4` covers several classes
MAX_GRADE_COUNT = 5  # up to this many distinct numbers are classes, whatever their values
MAX_CODE_COUNT = 20  # up to this many are classes if they count up from 0 or 1

_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas outside double quotes."""
    return list(filter(str.strip, next(csv.reader([" ".join(text.split())], skipinitialspace=True), [])))


def parse_class_names(text: str) -> dict[str, str]:
    """Parse `CLASS=NAME,...` into a dictionary. Raises `HrvrlError` if it is malformed."""
    names: dict[str, str] = {}
    for item in _split_items(text):
        class_name, _, name = (part.strip() for part in item.partition("="))
        if not (class_name and name):
            raise HrvrlError(f"--class-names: {item!r} is not CLASS=NAME, as in 0=none,1=mild")
        if names.setdefault(class_name, name) != name:
            raise HrvrlError(f"--class-names: {class_name!r} is named both {names[class_name]!r} and {name!r}")
    return names


def resolve_display_names(names: Mapping[str, str] | None, classes: Sequence[str]) -> tuple[str, ...]:
    """Return the display name in `names` of each of `classes`, which is by default the class itself. () for none.

    Raises:
        HrvrlError: If a key of `names` is not a class, or if a name would denote two classes.
    """
    if not names:
        return ()
    try:
        by_class = dict(zip(resolve_class_names(names, classes), names.values(), strict=True))
    except HrvrlError as error:
        raise HrvrlError(f"--class-names: {error}") from error
    display_names = tuple(by_class.get(name, name) for name in classes)
    for index, owner in enumerate(find_class_indices(display_names, classes, display_names)):
        if owner != index:
            raise HrvrlError(
                f"--class-names: {display_names[index]!r} would denote both of the classes {classes[index]!r} and "
                f"{classes[owner]!r}; choose another name"
            )
    return display_names


def parse_label_map(label_map: str | None) -> dict[str, str]:
    """Parse `FROM=TO,...` into a dictionary by normalised FROM. Raises `HrvrlError` if it is malformed."""
    mapping: dict[str, str] = {}
    for item in _split_items(label_map or ""):
        source, _, target = (part.strip() for part in item.rpartition("="))
        if not source:
            raise HrvrlError(f"--label-map: {item!r} is not FROM=TO; join several classes with +, as in 0=0+1,1=2+3+4")
        if (previous := mapping.setdefault(normalize_label(source), target)) != target:
            raise HrvrlError(f"--label-map: {source!r} is mapped to both {previous!r} and {target!r}; join them with +")
    return mapping


def apply_label_map(labels: Sequence[str], label_map: str | None) -> list[str]:
    """Replace each of `labels` that is a FROM of `label_map` by its TO. A blank TO removes the label."""
    if not (mapping := parse_label_map(label_map)):
        return list(labels)
    keys = {label: normalize_label(label) for label in set(labels)}
    if unused := sorted(set(mapping) - set(keys.values())):
        log.warning("--label-map: no row has the label %s", format_names(unused))
    return normalize_labels([mapping.get(keys[label], label) for label in labels])


def _is_confirmed(label: str, label_map: str | None) -> bool:
    """Return whether `label` is a TO of `label_map`, by which the user has stated its meaning."""
    return normalize_label(label) in map(normalize_label, parse_label_map(label_map).values())


def _find_covered_classes(label: str, classes: Sequence[str], display_names: Sequence[str] = ()) -> frozenset[int]:
    """Return the indices of the classes that `label` names, alone or joined by +. Empty if any name is unknown."""
    indices = find_class_indices([label], classes, display_names)
    if indices[0] < 0:
        indices = find_class_indices(label.split(CLASS_SEPARATOR), classes, display_names)
    return frozenset(indices.tolist() if indices.min() >= 0 else ())


def check_label_scale(
    labels: Iterable[str],
    classes: Sequence[str],
    label_map: str | None,
    source: object,
    referable: Sequence[str] = (),
    display_names: Sequence[str] = (),
) -> None:
    """Reject mapped `labels` that may be the codes of a coarser scale than the numbered `classes`.

    A coarser scale counts up from 0 or 1 without a gap, and ends below the highest class: 0 and 1 against five grades.
    Labels of the model's own scale look the same if their highest grades do not occur, so `label_map` must then name
    the highest label. `source` and the `referable` classes are for the message of the `HrvrlError`.
    """
    grades = sorted(int(key) for key in map(normalize_label, classes) if key.isdecimal())
    covered = {label: _find_covered_classes(label, classes) for label in set(labels) - {""}}
    if any(_find_covered_classes(label, classes, display_names) != indices for label, indices in covered.items()):
        return  # a display name states its class
    keys = {normalize_label(classes[index]) for indices in covered.values() for index in indices}
    codes = sorted(int(key) for key in keys if key.isdecimal())
    if not codes or codes[0] > 1 or codes[-1] in (0, grades[-1]) or codes[-1] - codes[0] >= len(codes):
        return
    if _is_confirmed(str(codes[-1]), label_map) or any(len(indices) > 1 for indices in covered.values()):
        return
    identity = [f"{code}={code}" for code in codes]
    if len(codes) == 2 and referable:
        others = CLASS_SEPARATOR.join(name for name in classes if name not in referable)
        meaning, example = "referable", f"{codes[0]}={others},{codes[1]}={CLASS_SEPARATOR.join(referable)}"
    else:
        higher = CLASS_SEPARATOR.join(str(grade) for grade in grades if grade >= codes[-1])
        meaning, example = f"{codes[-1]} or higher", ",".join([*identity[:-1], f"{codes[-1]}={higher}"])
    raise HrvrlError(
        f"{source}: its labels are only {', '.join(map(str, codes))}, but the classes are {format_names(classes)}, so "
        f"they may be on another scale. If {codes[-1]} means {meaning}, give --label-map {example}. If they are these "
        f"classes and no higher one occurs, confirm that with --label-map {','.join(identity)}"
    )


def check_categorical(
    labels: Iterable[str], label_map: str | None, source: object, classes: Sequence[str] = ()
) -> None:
    """Raise `HrvrlError` if the mapped `labels` of `source` look like a measurement, such as an age.

    They do not if the highest of them is one of the known `classes`, or a TO of `label_map`.
    """
    numbers = {float(label.replace(",", ".")): label for label in set(labels) if _NUMBER.fullmatch(label)}
    if len(numbers) <= MAX_GRADE_COUNT:
        return
    lowest, highest = min(numbers), max(numbers)
    are_codes = all(number.is_integer() for number in numbers) and abs(lowest) <= 1 and highest < 1.5 * len(numbers)
    is_class = _find_covered_classes(numbers[highest], classes) or _is_confirmed(numbers[highest], label_map)
    if not is_class and not (are_codes and len(numbers) <= MAX_CODE_COUNT):
        raise HrvrlError(
            f"{source}: its labels are {len(numbers):,} different numbers from {lowest:g} to {highest:g}, which looks "
            "like a measurement, not classes. Choose another --label-column, group them with --label-map, or predict "
            "the value with `finetune --task regression`. If each is a class, confirm that with "
            f"--label-map {numbers[highest]}={numbers[highest]}"
        )


def assign_classes(
    labels: Sequence[str],
    names: Sequence[str],
    classes: Sequence[str],
    source: object,
    display_names: Sequence[str] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Resolve the mapped `labels` of the photographs `names` against `classes` and their `display_names`.

    Returns:
        The targets [N], which are -1 for a blank label, and the class groups [K]. The classes that one label covers
        form a group, which is identified by its lowest class index. That index is also the label's target.

    Raises:
        HrvrlError: If a label of `source` is not a class, or two different labels share only some of their classes.
    """
    class_groups, targets = np.arange(len(classes)), {"": -1}
    owners: dict[int, tuple[frozenset[int], str]] = {}
    for label in filter(None, dict.fromkeys(labels)):
        if not (covered := _find_covered_classes(label, classes, display_names)):
            raise HrvrlError(
                f"{source}: the label {label!r} of {names[labels.index(label)]!r} is not one of the predicted classes, "
                f"{format_names(classes)}; correct it, or translate it with --label-map FROM=TO,..., where TO is a "
                "class, several classes joined by +, or blank for no label"
            )
        for index in covered:
            other_covered, other = owners.setdefault(index, (covered, label))
            if other_covered != covered:
                raise HrvrlError(
                    f"{source}: the labels {other!r} and {label!r} both cover class {classes[index]!r}; "
                    "--label-map must give each class to one label"
                )
        targets[label] = class_groups[list(covered)] = min(covered)
    return np.array([targets[label] for label in labels], np.int64), class_groups
