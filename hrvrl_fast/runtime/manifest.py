"""The manifest of an output: a hidden file that lists what a command wrote, and for which input.

A manifest is JSON lines: a `Header`, then one `Entry` for each file. A running process appends to a part of its own
beside the manifest, before it gives a file its name, so a kill never leaves a file unlisted. A finished job merges the
parts. Entries are always streamed, since an output may have millions of files.
"""

import json
import os
import re
import stat
import threading
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Self

from hrvrl_fast.runtime.files import write_atomically

MANIFEST_NAME = re.compile(r"\.(?P<key>.+)\.hrvrl-fast(\.[0-9a-f]{8})?")  # with the suffix, a part
_UNSAFE_NAME = re.compile(r"^[/\\]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.([/\\]|$)")  # would leave the output directory


@dataclass(frozen=True)
class Header:
    command: str
    inputs: list[str]  # relative to the manifest's directory, so that a project can be moved or copied as a whole


@dataclass(slots=True)
class Entry:
    name: str  # relative to the manifest's directory, with forward slashes
    size: int
    mtime_ns: int
    checksum: int  # CRC-32

    @classmethod
    def from_status(cls, name: str, status: os.stat_result, checksum: int) -> Self:
        return cls(name, status.st_size, status.st_mtime_ns, checksum)

    def has_signature(self, status: os.stat_result | None) -> bool:
        return status is not None and (status.st_size, status.st_mtime_ns) == (self.size, self.mtime_ns)

    def verify_file(self, directory: str | Path) -> os.stat_result | None:
        """Return the status of this entry's file in `directory` if it still has the content that was written.

        The file is read only if its modification time differs, as after a copy. An empty file with the recorded time,
        which a power failure can leave, counts as unchanged.
        """
        status = get_link_status(path := os.path.join(directory, self.name))
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        if status.st_mtime_ns == self.mtime_ns and status.st_size in (self.size, 0):
            return status
        with suppress(FileNotFoundError):  # another rank may be replacing it
            if status.st_size == self.size and compute_checksum(path) == self.checksum:
                return status
        return None


def get_link_status(path: str | Path) -> os.stat_result | None:
    """Return `os.lstat(path)`, or None if nothing has that name."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def compute_checksum(path: str | Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def resolve_paths(paths: Iterable[str | Path]) -> Iterator[str]:
    """Like `map(os.path.realpath, paths)`, but resolve each directory only once."""

    @cache
    def resolve_prefix(prefix: str) -> str:
        return os.path.join(resolve_path(os.path.dirname(prefix)), "")

    def resolve_path(path: str) -> str:
        name = path.rpartition(os.sep)[2]
        if name in ("", os.curdir, os.pardir) or os.path.islink(path):
            return os.path.realpath(path)
        return resolve_prefix(path.removesuffix(name)) + name

    return (resolve_path(str(path)) for path in paths)


def read_header(path: Path) -> Header | None:
    """Return the header of the manifest or part at `path`, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError), path.open("rb") as lines:
        return Header(**json.loads(lines.readline()))
    return None


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield the entries of the manifest or part at `path`. The header and damaged lines are skipped."""
    with suppress(FileNotFoundError), path.open(encoding="ascii", errors="replace") as lines:
        next(lines, None)
        for line in lines:
            try:
                entry = Entry(*json.loads(line))
                if not _UNSAFE_NAME.search(entry.name):
                    yield entry
            except (ValueError, TypeError):
                continue


def _format_entry(entry: Entry) -> str:
    return f"[{json.dumps(entry.name)},{entry.size},{entry.mtime_ns},{entry.checksum}]\n"


class Manifest:
    """The manifest of the output `key` in `directory`. `key` is a file's name, or the command's for a directory."""

    def __init__(self, directory: Path, key: str) -> None:
        self.path, self._key = directory / f".{key}.hrvrl-fast", key
        self._part = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex[:8]}")
        self._lock = threading.Lock()

    def list_paths(self) -> list[Path]:
        """Return the manifest and the parts that exist."""
        matches = (MANIFEST_NAME.fullmatch(path.name) for path in self.path.parent.glob(".*.hrvrl-fast*"))
        return [self.path.with_name(match[0]) for match in matches if match and match["key"] == self._key]

    def read_entries(self) -> Iterator[Entry]:
        return (entry for path in self.list_paths() for entry in read_entries(path))

    def append_entries(self, header: Header, entries: Iterable[Entry]) -> None:
        """Add `entries` to this process's part, which starts with `header`. Threads may call this concurrently."""
        text = "".join(map(_format_entry, entries))
        with self._lock, self._part.open("a", encoding="ascii") as file:
            file.write(text if file.tell() else json.dumps(vars(header)) + "\n" + text)

    def merge_parts(self, header: Header) -> None:
        """Replace the manifest and its parts by `header` and the entries whose files have not been written since."""
        paths, directory = self.list_paths(), os.fspath(self.path.parent)
        with write_atomically(self.path) as temporary, temporary.open("w", encoding="ascii") as file:
            file.write(json.dumps(vars(header)) + "\n")
            for entry in self.read_entries():
                if entry.has_signature(get_link_status(os.path.join(directory, entry.name))):
                    file.write(_format_entry(entry))
        for path in set(paths) - {self.path}:
            path.unlink(missing_ok=True)
