"""Atomic writes, JSON and CSV output, and escaping of spreadsheet formulas."""

import csv
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hrvrl_fast.errors import HrvrlError

# A cell that a spreadsheet would run, unless it is a plain number. Leading apostrophes count, so escaping reverses.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*[=+\-@\t\r]")


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raise `HrvrlError` if `path` cannot be accessed, instead of returning False."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise HrvrlError(f"{path}: cannot be read ({error.strerror})") from error
    return True


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.partial{path.suffix}")
    _remove_path(temporary)
    try:
        yield temporary
        for file in temporary.rglob("*") if temporary.is_dir() else [temporary]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        temporary.replace(path)
    finally:
        _remove_path(temporary)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_empty_directory(directory: Path) -> None:
    """Raise `HrvrlError` unless the output `directory` is missing or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise HrvrlError(
            f"{directory}: already exists and is not an empty directory; choose another output or remove it"
        )


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    """Write each of `rows` as a line of strict JSON in ASCII, atomically."""
    with write_atomically(path) as temporary, temporary.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object at `path`, or raise `HrvrlError`."""
    try:
        value = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise HrvrlError(f"{path}: is not UTF-8 text; save it again with the UTF-8 encoding") from error
    except ValueError as error:
        raise HrvrlError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise HrvrlError(f"{path}: expected a JSON object")
    return value


def format_number(value: float | None) -> str:
    """Format `value` as a table cell with 9 significant digits; None and NaN are blank."""
    return "" if value is None or value != value else f"{value:.9g}"


@contextmanager
def open_table_writer(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Iterable[Any]], Any]]:
    """Write a CSV with the header `columns` atomically. Yields the function that writes one row."""
    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write = csv.writer(file).writerow
        write(columns)
        yield write


def escape_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    """The inverse of `escape_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text
