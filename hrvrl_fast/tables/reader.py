"""Reads a delimited text file or an xlsx file as columns of text, and detects its separator and header row."""

import csv
import statistics
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import path_exists
from hrvrl_fast.tables.names import has_file_names

MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_BYTES = 10**9  # for an xlsx file, the uncompressed size
SEPARATORS = ",;\t|"
HEAD_ROWS = 50  # the header is searched for in this many non-blank rows
BLOCK_ROWS = 300  # small enough that a block is freed before a garbage collection traverses it

Row = tuple[int, list[str]]  # a line number and its cells
HeadingPredicate = Callable[[str], bool]  # whether a cell is a heading that the caller expects


@dataclass(frozen=True)
class Block:
    """Consecutive rows, by column. Cells are stripped of surrounding whitespace."""

    lines: list[int]
    columns: dict[str, list[str]]


def read_blocks(path: Path, is_heading: HeadingPredicate) -> Iterator[Block]:
    """Yield the table at `path` in blocks with the same columns, without titles, blank rows and repeated headers.

    `is_heading` identifies the expected headings. Raises `HrvrlError` for an empty, malformed or oversized file.
    """
    if not path.is_file():
        raise HrvrlError(f"{path}: {'expected a CSV, TSV or xlsx file' if path_exists(path) else 'no such file'}")
    if path.suffix.lower() in {".xls", ".ods", ".numbers"}:
        raise HrvrlError(f"{path}: {path.suffix} files are not read; save the table as xlsx or CSV")
    _check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
    rows = (_read_workbook_rows if path.suffix.lower() in {".xlsx", ".xlsm"} else _read_text_rows)(path, is_heading)
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise HrvrlError(f"{path}: the table is empty")
    start = _find_header(head, is_heading)
    header = headings = head[start][1]
    next_row = list(zip_longest(header, head[start + 1][1], fillvalue="")) if start + 1 < len(head) else []
    if next_row and not any(map(all, next_row)) and all(is_heading(cell) for _, cell in next_row if cell):
        start, headings = start + 1, list(map("".join, next_row))  # pandas writes the first heading a row lower
    if _count_filled_cells(header) == 2 and has_file_names(header[:1]) and header[1]:  # a list such as `a.jpg 1`
        start, header, headings = start - 1, [], ["image", "label", *header[2:]]
    names = _make_column_names(path, headings)
    body = (row for row in chain(head[start + 1 :], rows) if row[1] != header)
    row_count = 0
    while block := list(islice(body, BLOCK_ROWS)):
        row_count += len(block)
        _check_limit(path, row_count, MAX_ROWS, "rows")
        yield _transpose_rows(path, block, names)
    if not row_count:
        raise HrvrlError(f"{path}: has no rows below its header")


def _check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise HrvrlError(f"{path}: has more than {limit:,} {unit}, the limit for a table; split it")


def _count_filled_cells(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _count_headings(cells: list[str], is_heading: HeadingPredicate) -> int:
    return sum(map(is_heading, set(cells))) if _count_filled_cells(cells) > 1 else 0


def _find_header(head: list[Row], is_heading: HeadingPredicate) -> int:
    """Return the index of the first row with the most expected headings, else of the first with the median width."""
    scores = [(_count_headings(cells, is_heading), _count_filled_cells(cells)) for _, cells in head]
    if max(scores)[0]:
        return scores.index(max(scores))
    median_width = statistics.median_high(width for _, width in scores)
    return next(index for index, (_, width) in enumerate(scores) if width >= median_width)


def _make_column_names(path: Path, header: list[str]) -> list[str]:
    """Return distinct names: a blank heading becomes `(column 3)`, and a repeated one `grade (column 3)`."""
    _check_limit(path, _count_filled_cells(header), MAX_COLUMNS, "columns")
    headings = [" ".join(cell.split()) for cell in header]
    counts = Counter(headings)
    return [
        heading if heading and counts[heading] == 1 else f"{heading} (column {number})".lstrip()
        for number, heading in enumerate(headings, 1)
    ]


def _transpose_rows(path: Path, block: list[Row], names: list[str]) -> Block:
    for line, cells in block:
        if len(cells) > len(names) and any(cells[len(names) :]):
            raise HrvrlError(
                f"{path}, line {line}: has more cells than the header's {len(names)}; "
                "name every column, and quote any cell that holds the separator"
            )
    columns = zip_longest(names, *(cells for _, cells in block), fillvalue="")
    return Block([line for line, _ in block], {column[0]: list(column[1:]) for column in islice(columns, len(names))})


def _read_text_rows(path: Path, is_heading: HeadingPredicate) -> Iterator[Row]:
    with path.open("rb") as handle:  # rejects a file with too many rows before parsing it
        line_count = sum(chunk.count(b"\n") for chunk in iter(lambda: handle.read(2**20), b""))
    _check_limit(path, line_count - HEAD_ROWS, MAX_ROWS, "rows")

    heads = {
        separator: [cells for _, cells in islice(_parse_rows(path, separator, strict=False), HEAD_ROWS)]
        for separator in SEPARATORS
    }
    split_counts = {separator: sum(len(cells) > 1 for cells in head) for separator, head in heads.items()}

    def score_separator(separator: str) -> tuple[int, int]:
        heading_count = max((_count_headings(cells, is_heading) for cells in heads[separator]), default=0)
        return heading_count, split_counts[separator]

    separator = max(SEPARATORS, key=score_separator)
    # Spaces also occur inside cells, so they separate columns only where no other separator does.
    if not score_separator(separator)[0] and 2 * split_counts[separator] < len(heads[separator]):
        return _read_space_separated_rows(path, is_heading)
    return _parse_rows(path, separator, strict=True)


def _read_space_separated_rows(path: Path, is_heading: HeadingPredicate) -> Iterator[Row]:
    """Yield the rows. A blank cell leaves no trace between spaces, so a short row is rejected as ambiguous."""
    rows = _parse_rows(path, " ", strict=True)
    if not (head := list(islice(rows, HEAD_ROWS))):
        return
    header_line, header = head[_find_header(head, is_heading)]
    column_count = _count_filled_cells(header)
    for line, cells in chain(head, rows):
        if line > header_line and 1 < (cell_count := len(cells) - (cells[-1] == "")) < column_count:
            raise HrvrlError(
                f"{path}, line {line}: has {cell_count} space-separated cells, but line {header_line} has "
                f"{column_count}; write NA in a blank cell, or separate the columns with commas"
            )
        yield line, cells


def _parse_rows(path: Path, separator: str, strict: bool) -> Iterator[Row]:
    line = 1
    with path.open(encoding="utf-8-sig", newline="") as handle:
        reader = csv.reader(handle, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield line, cells
                line = reader.line_num + 1
        except UnicodeDecodeError as error:
            raise HrvrlError(f"{path}: not UTF-8 text; save the table as CSV UTF-8 or as xlsx") from error
        except csv.Error as error:
            if strict:
                raise HrvrlError(f"{path}, line {line}: a quotation mark is misplaced ({error})") from error


def _read_workbook_rows(path: Path, is_heading: HeadingPredicate) -> Iterator[Row]:
    """Return the rows of the only visible sheet with expected headings, else of the only non-empty one."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with zipfile.ZipFile(path) as archive:
            _check_limit(path, sum(member.file_size for member in archive.infolist()), MAX_BYTES, "bytes unpacked")
        with CalamineWorkbook.from_path(path) as book:
            visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = {
                name: _read_sheet_rows(path, book.get_sheet_by_name(name, load_merged_cells=True)) for name in visible
            }
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError, CalamineError) as error:
        raise HrvrlError(f"{path}: cannot be read as an xlsx workbook ({error})") from error
    names = [
        name
        for name, rows in sheets.items()
        if any(_count_headings(cells, is_heading) for _, cells in rows[:HEAD_ROWS])
    ]
    names = names or [name for name, rows in sheets.items() if rows]
    if len(names) > 1:
        raise HrvrlError(f"{path}: several sheets hold a table, {names}; save the intended sheet as a separate file")
    return iter(sheets[names[0]] if names else [])


def _read_sheet_rows(path: Path, sheet: Any) -> list[Row]:
    """Return the non-blank rows. A vertically merged cell, such as a patient ID, is repeated in each of its rows."""
    _check_limit(path, sheet.total_width, MAX_COLUMNS, "columns")
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for values in grid[top + 1 : bottom + 1]:
            values[left : left + 1] = grid[top][left : left + 1]
    rows = ((line, [_format_cell(value) for value in values]) for line, values in enumerate(grid, 1))
    return [row for row in rows if any(row[1])]


def _format_cell(value: object) -> str:
    """Format a cell as text. A workbook stores integers as floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
