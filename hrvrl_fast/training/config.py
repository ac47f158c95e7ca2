"""`--config FILE.toml`: overrides of a recipe's fields, checked against the annotations of its dataclasses."""

import difflib
import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.ranges import Range

MAX_FILE_SIZE = 2**16  # bytes
MAX_INTEGER = 2**63 - 1  # TOML's limit, which tomllib does not enforce
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


@dataclass(frozen=True)
class Config:
    """Overrides of a recipe's fields: nested `values`, as in TOML, and the name of their `source` for messages."""

    values: dict[str, Any] = field(default_factory=dict)
    source: str = "config"

    def apply_to[Recipe](self, recipe: Recipe) -> Recipe:
        """Return a copy of the dataclass `recipe` with `values`. Raise `HrvrlError` naming the first invalid key."""
        try:
            return _replace_fields(type(recipe), recipe, self.values, "", list(_list_keys(type(recipe))))
        except ValueError as error:
            raise HrvrlError(f"{self.source}: {error}") from error


def read_config(path: str | Path) -> Config:
    """Read a recipe's overrides from a TOML file.

    Args:
        path: The file, in UTF-8 with or without a byte-order mark.

    Returns:
        The value of the `config` option of `PretrainOptions` or `FinetuneOptions`.

    Raises:
        HrvrlError: If the file is unreadable, too large or not TOML.
    """
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
        if len(content) > MAX_FILE_SIZE:
            raise HrvrlError(f"{path}: a configuration file is limited to {MAX_FILE_SIZE // 1024} KiB")
        return Config(tomllib.loads(content.decode("utf-8-sig")), str(path))
    except OSError as error:
        raise HrvrlError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise HrvrlError(f"{path}: is not UTF-8 text; save it again with the UTF-8 encoding") from error
    except (ValueError, RecursionError) as error:
        raise HrvrlError(f"{path}: not valid TOML ({error})") from error


def _get_field_types(record_type: Any) -> dict[str, Any]:
    hints = get_type_hints(record_type, include_extras=True)
    return {item.name: hints[item.name] for item in fields(record_type) if item.init}


def _split_optional(annotation: Any) -> tuple[Any, bool]:
    """Return X and whether `annotation` is `X | None` instead of X."""
    if NoneType not in get_args(annotation):
        return annotation, False
    (inner,) = set(get_args(annotation)) - {NoneType}
    return inner, True


def _list_keys(record_type: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each field of `record_type`, nested ones included."""
    for name, annotation in _get_field_types(record_type).items():
        yield prefix + name
        if is_dataclass(inner := _split_optional(annotation)[0]):
            yield from _list_keys(inner, f"{prefix}{name}.")


def _find_nearest_key(prefix: str, name: str, valid_keys: list[str]) -> str:
    """Match the last component first, so that a key in the wrong table is found too. Its table is the tie-breaker."""

    def compute_similarity(key: str) -> float:
        table, _, last = key.rpartition(".")
        pairs = (name.lower(), last), (prefix.lower(), f"{table}." if table else "")
        name_similarity, table_similarity = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        is_word_of_name = last in name.lower().split("_")  # as `rate` is of `learning_rate`
        return name_similarity + 0.3 * is_word_of_name + 0.25 * table_similarity

    return max(valid_keys, key=compute_similarity)


def _replace_fields(record_type: Any, record: Any, table: dict[str, Any], prefix: str, valid_keys: list[str]) -> Any:
    """Return `record` with the values of `table`. A `record` of None stands for the defaults of `record_type`."""
    field_types = _get_field_types(record_type)
    changes: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + name
        if name not in field_types:
            nearest = _find_nearest_key(prefix, name, valid_keys)
            raise ValueError(f"unknown key {key[:80]!r}; the nearest valid key is {nearest!r}")
        annotation, is_optional = _split_optional(field_types[name])
        if is_optional and value is False:  # TOML has no null
            changes[name] = None
        elif is_dataclass(annotation) and isinstance(value, dict):
            changes[name] = _replace_fields(annotation, getattr(record, name, None), value, f"{key}.", valid_keys)
        else:
            changes[name] = _convert_value(annotation, value, key, ", or false" * is_optional)
    try:
        return record_type(**changes) if record is None else replace(record, **changes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"[{prefix[:-1]}]: {error}" if prefix else str(error)) from error


def _convert_value(annotation: Any, value: Any, key: str, alternative: str = "") -> Any:
    """Return `value` as the type `annotation`, or raise ValueError. A number without a `Range` must be at least 0."""
    base, valid_range = get_args(annotation) if get_origin(annotation) is Annotated else (annotation, Range())
    arguments = get_args(base)
    if is_dataclass(base):
        expected = "a table"
    elif get_origin(base) is Literal:
        if value in arguments:
            return value
        expected = " or ".join(map(json.dumps, arguments))
    elif get_origin(base) is tuple:
        has_any_length = arguments[-1] is ...
        if isinstance(value, list | tuple) and (has_any_length or len(value) == len(arguments)):
            item_types = arguments[:1] * len(value) if has_any_length else arguments
            return tuple(_convert_value(item_types[i], item, f"{key}[{i}]") for i, item in enumerate(value))
        expected = "an array" if has_any_length else f"an array of {len(arguments)} values"
    elif base in (int, float):
        if type(value) in (int, base) and value in valid_range and abs(value) <= MAX_INTEGER:
            return base(value)
        expected = f"{_TYPE_NAMES[base]} that is {valid_range}"
    else:
        if type(value) is base:
            return value
        expected = _TYPE_NAMES[base]
    actual = "a table" if isinstance(value, dict) else json.dumps(value, default=str)[:60]
    raise ValueError(f"{key} must be {expected}{alternative}, but is {actual}")
