"""Matches photograph names to table rows."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from hrvrl_fast.data.photos import EXTENSIONS, normalize_file_name, strip_extension
from hrvrl_fast.errors import HrvrlError, format_names

MatchScore = tuple[int, bool, bool, bool]


def normalize_text(text: str) -> str:
    """Return `text` with normalised letter case, whitespace and character width."""
    return " ".join(normalize_file_name(unicodedata.normalize("NFKC", text)).split())


def _split_extension(name: str) -> tuple[str, str]:
    """Return the normalised path of `name` without its image extension, and that extension."""
    path = normalize_text(name).replace("\\", "/").removeprefix("./")
    stem, dot, extension = path.rpartition(".")
    return (stem, extension) if dot + extension in EXTENSIONS else (path, "")


def has_file_names(cells: Sequence[str]) -> bool:
    """Return whether any of the first 100 `cells` has an image extension."""
    return any(_split_extension(cell)[1] for cell in cells[:100])


def _list_path_suffixes(path: str) -> list[str]:
    """`a/b/c` gives `b/c` and `c`."""
    return [path[slash.end() :] for slash in re.finditer("/", path)] if "/" in path else []


class _NameIndex:
    """A table's rows, indexed by the path of their name and by each suffix of that path."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.by_path: dict[str, list[int]] = defaultdict(list)
        self.by_suffix: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            path = _split_extension(name)[0]
            self.by_path[path].append(row)
            for suffix in _list_path_suffixes(path):
                self.by_suffix[suffix].append(row)

    def find_candidates(self, name: str) -> tuple[int, list[int]]:
        """Return the directory depth of the longest path suffix that `name` shares with any row, and those rows."""
        path = _split_extension(name)[0]
        if rows := self.by_path.get(path) or self.by_suffix.get(path):
            return path.count("/"), rows
        for suffix in _list_path_suffixes(path):
            if suffix in self.by_path:
                return suffix.count("/"), self.by_path[suffix]
        stem = path.rpartition("/")[2]
        number = stem.lstrip("0") or "0"
        return -1, self.by_path.get(number, []) + self.by_path.get(f"{number}.0", []) if stem.isdigit() else []

    def score_match(self, name: str, row: int) -> MatchScore:
        """Return a sort key that is greater for a closer match: by directories, then extension, then letter case."""
        extension, stem = _split_extension(self.names[row])[1], strip_extension(name).rpartition("/")[2]
        return (
            self.find_candidates(name)[0],
            extension == _split_extension(name)[1],
            not extension,
            stem in self.names[row],
        )


def match_names(names: Sequence[str], table_names: Sequence[str], table: str | Path = "the table") -> list[int | None]:
    """Return the index in `table_names` of each of `names`, or None. No index is returned twice.

    Letter case, the extension and leading directories may differ, and a spreadsheet may have turned `007` into `7`.
    The closest spelling matches; a tie raises `HrvrlError`, which names `table`.
    """
    names, table_names = list(names), list(table_names)
    if names == table_names and len(set(names)) == len(names):
        return list(range(len(names)))
    index = _NameIndex(table_names)
    matches: list[int | None] = []
    for name in names:
        rows = index.find_candidates(name)[1]
        if len(rows) > 1 and len(rows := _select_best({row: index.score_match(name, row) for row in rows})) > 1:
            choices = format_names([table_names[row] for row in rows], 4)
            raise HrvrlError(f"{name!r} fits several rows of {table}: {choices}")
        matches.append(rows[0] if rows else None)

    match_counts = Counter(matches)
    conflicts: dict[int, dict[int, MatchScore]] = defaultdict(dict)
    for photo, row in enumerate(matches):
        if row is not None and match_counts[row] > 1:
            conflicts[row][photo], matches[photo] = index.score_match(names[photo], row), None
    for row, scores in conflicts.items():
        if len(closest := _select_best(scores)) > 1:
            raise HrvrlError(
                f"the row {table_names[row]!r} of {table} fits several photographs: "
                f"{format_names([names[photo] for photo in closest], 4)}; give its directory and extension in the table"
            )
        matches[closest[0]] = row
    return matches


def _select_best(scores: dict[int, MatchScore]) -> list[int]:
    best = max(scores.values())
    return [key for key, score in scores.items() if score == best]
