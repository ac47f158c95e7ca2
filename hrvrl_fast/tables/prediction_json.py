"""Reads the JSON Lines of `predict`, or of a service that logs `to_dict()`, as the columns of a predictions table."""

import json
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import escape_cell, path_exists
from hrvrl_fast.tables.predictions import DECISION_PREFIX, format_class_list
from hrvrl_fast.tables.reader import BLOCK_ROWS, MAX_BYTES, MAX_COLUMNS, MAX_ROWS, Block


def read_json_blocks(path: Path) -> Iterator[Block]:
    """Yield the objects in the file at `path` in blocks with the same columns. Raises `HrvrlError` if it is invalid."""
    if not path.is_file():
        raise HrvrlError(f"{path}: {'expected a JSON Lines file' if path_exists(path) else 'no such file'}")
    if path.stat().st_size > MAX_BYTES:
        raise HrvrlError(f"{path}: has more than {MAX_BYTES:,} bytes, the limit for a table; split it")
    headings: dict[str, str] = {}  # an ungraded row has no probabilities, so the columns are known only at the end
    model_hashes, has_results = set(), False
    for line, row in _read_rows(path):
        headings |= row
        model_hashes.add(row.get("model_hash", ""))
        has_results |= row.get("status", "ok") == "ok"
        if line > MAX_ROWS or len(headings) > MAX_COLUMNS:
            raise HrvrlError(f"{path}: exceeds the limit for a table, {MAX_ROWS:,} lines and {MAX_COLUMNS:,} keys")
        if len(model_hashes - {""}) > 1:
            raise HrvrlError(f"{path}, line {line}: has another model_hash; a table holds one model's predictions")
    if not has_results:
        raise HrvrlError(f"{path}: has no line for a photograph that was graded")
    for rows in batched(_read_rows(path), BLOCK_ROWS):
        columns = {heading: [row.get(heading, "") for _, row in rows] for heading in headings}
        yield Block([line for line, _ in rows], columns)


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    with path.open("rb") as file:
        for line, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                value = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise HrvrlError(f"{path}, line {line}: not valid JSON ({error})") from error
            if not isinstance(value, dict):
                raise HrvrlError(f"{path}, line {line}: expected a JSON object")
            yield line, _flatten_result(value)


def _flatten_result(result: dict[str, object]) -> dict[str, str]:
    """Return the non-blank cells that a CSV file would have for `result`."""
    cells = {}
    for key, value in result.items():
        if isinstance(value, str):
            cells[key] = escape_cell(value)
        elif isinstance(value, int | float):
            cells[key] = str(value)
    if isinstance(probabilities := result.get("probabilities"), dict):
        cells |= {f"p_{name}": str(value) for name, value in probabilities.items()}
        if isinstance(labels := result.get("prediction"), list):
            cells |= {DECISION_PREFIX + name: str(name in labels) for name in probabilities}
    if isinstance(classes := result.get("referable_classes"), list) and classes:
        cells["referable_classes"] = format_class_list(tuple(map(str, classes)))
    return cells
