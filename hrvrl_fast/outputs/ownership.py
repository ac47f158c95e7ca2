"""Overwrite protection. A command replaces or removes only files that it wrote for the same input, and that have not
changed since. Any other file needs `overwrite`, and an input is never replaced."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from isal.isal_zlib import crc32

from hrvrl_fast.data.earlier_outputs import LEGACY_MARKER_PREFIX
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.manifest import (
    Entry,
    Header,
    Manifest,
    compute_checksum,
    get_link_status,
    read_entries,
    read_header,
    resolve_paths,
)

IMAGE_COMMANDS = ("segment", "explain")  # `explain --av` could not tell their images apart in one directory
ADVICE = "choose another output, or give --overwrite"


class _HashSet:
    """A set of `items` that stores only their 64-bit hashes."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._hashes = np.sort(np.fromiter(map(hash, items), np.int64))

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, item: object) -> bool:
        index = self._hashes.searchsorted(value := hash(item))
        return bool(index < len(self) and self._hashes[index] == value)


def _covers_inputs(inputs: set[str], earlier_inputs: Iterable[str]) -> bool:
    """Return whether `inputs` contain all of `earlier_inputs` that still exist, and at least one. Paths are real."""
    is_covered = {
        path: path in inputs or not inputs.isdisjoint(map(str, Path(path).parents)) for path in earlier_inputs
    }
    return any(is_covered.values()) and all(covered or not os.path.exists(path) for path, covered in is_covered.items())


class Output:
    """The files that one command writes. Call `check` first, then `write_files`, and last `publish_summaries`.

    Attributes:
        directory: The output directory, or the parent of the output file. All file names are relative to it.
        summaries: The names of the files that describe a whole job, the main one first. Those that the job does not
            write are removed, since they would contradict the others.
        is_directory: Whether the output is a directory.
        journal_directory: The hidden directory for a bulk job's journal.
    """

    def __init__(self, path: Path, command: str, summaries: Sequence[str], is_directory: bool, overwrite: bool) -> None:
        self.directory, key = (path, command) if is_directory else (path.parent, path.name)
        self.summaries, self.is_directory = summaries, is_directory
        self.journal_directory = self.directory / f".{key}.progress"
        self._path, self._overwrite, self._header = path, overwrite, Header(command, [])
        self._manifest, self._owned = Manifest(self.directory, key), _HashSet()

    @classmethod
    def for_file(
        cls, path: Path, command: str, suffixes: Sequence[str], companions: Sequence[str] = (), overwrite: bool = False
    ) -> Self:
        """Describe the file `path`, which must end in one of `suffixes`, and the `companions` beside it."""
        if path.is_dir():
            raise HrvrlError(f"{path}: is a directory; name a file, such as {path / ('results' + suffixes[0])}")
        if path.suffix.lower() not in suffixes:
            raise HrvrlError(f"{path}: the output's name must end in {' or '.join(suffixes)}")
        return cls(path, command, [path.name, *companions], False, overwrite)

    @classmethod
    def for_directory(cls, path: Path, command: str, summaries: Sequence[str], overwrite: bool = False) -> Self:
        """Describe the directory `path`. An item of `summaries` may be a glob pattern."""
        if path.exists() and not path.is_dir():
            raise HrvrlError(f"{path}: is a file, but {command} writes a directory")
        for other in set(IMAGE_COMMANDS) - {command} if command in IMAGE_COMMANDS and not overwrite else ():
            has_files = any(entry.verify_file(path) for entry in Manifest(path, other).read_entries())
            if has_files or (path / f"{LEGACY_MARKER_PREFIX}{other}").exists():
                raise HrvrlError(f"{path}: holds the output of {other}; {ADVICE}")
        names = [name for name in summaries if "*" not in name]
        matches = (match for pattern in summaries if "*" in pattern for match in path.glob(pattern))
        return cls(path, command, names + [match.relative_to(path).as_posix() for match in matches], True, overwrite)

    def is_inside(self, directory: str | Path) -> bool:
        """Return whether the output is `directory` or one of its subdirectories."""
        return self.is_directory and self.directory.resolve().is_relative_to(Path(directory).resolve())

    def check(
        self, inputs: Iterable[str | Path], protected: Iterable[str | Path | None], names: Iterable[str] = ()
    ) -> None:
        """Refuse a job that would lose data, before it does any work.

        Args:
            inputs: The files and directories that identify the job. It may replace the output of an earlier job whose
                inputs are among them or inside them.
            protected: The files that the job reads, which not even `overwrite` replaces, and its directories of masks.
            names: The files that this process may write with `write_files`.

        Raises:
            HrvrlError: The job would replace or remove a file that it does not own.
        """
        input_inodes = _HashSet(self._list_inodes(protected))
        real_inputs, root = set(resolve_paths(inputs)), os.path.realpath(self.directory)
        self._header = Header(self._header.command, sorted(_make_relative(real_inputs, root)))

        def protect_input(name: str, status: os.stat_result) -> None:
            if stat.S_ISLNK(status.st_mode):
                with suppress(OSError):
                    status = os.stat(self.directory / name)
            if (status.st_dev, status.st_ino) in input_inodes:
                raise HrvrlError(f"{self.directory / name}: is one of the inputs; choose another output")

        def list_owned_files() -> Iterator[tuple[str, int, int]]:
            for path in self._manifest.list_paths():
                conflict = self._describe_conflict(read_header(path), real_inputs, root)
                for entry in read_entries(path):
                    if status := entry.verify_file(root):
                        protect_input(entry.name, status)
                        if conflict and not self._overwrite:
                            raise HrvrlError(f"{self._path}: {conflict}; {ADVICE}")
                        yield entry.name, status.st_size, status.st_mtime_ns

        self._owned = _HashSet(list_owned_files())
        for name in chain(self.summaries, names) if self.directory.exists() else ():
            if status := get_link_status(os.path.join(root, name)):
                protect_input(name, status)
                self._require_ownership(name, status)

    def _list_inodes(self, paths: Iterable[str | Path | None]) -> Iterator[tuple[int, int]]:
        for path in filter(None, paths):
            try:
                status = os.stat(path)
            except OSError:
                continue
            if stat.S_ISDIR(status.st_mode) and self.is_inside(path):
                raise HrvrlError(f"{self._path}: its images would mix with the masks in {path}; choose another output")
            yield status.st_dev, status.st_ino

    def _describe_conflict(self, header: Header | None, inputs: set[str], root: str) -> str:
        """Return why the files listed under `header` belong to another job, or "" if they do not."""
        if header is None:
            return "its manifest is damaged"
        if header.command != self._header.command:
            return f"is the output of {header.command}"
        earlier_inputs = [os.path.normpath(os.path.join(root, path)) for path in header.inputs]
        if _covers_inputs(inputs, earlier_inputs):
            return ""
        example = next((path for path in earlier_inputs if not _covers_inputs(inputs, [path])), "none")
        return f"is the output of {header.command} for another input ({example})"

    def _require_ownership(self, name: str, status: os.stat_result | None) -> None:
        """Raise `HrvrlError` unless the file `name`, which has `status`, is missing or may be replaced."""
        if status is None or (name, status.st_size, status.st_mtime_ns) in self._owned:
            return
        path, command = self.directory / name, self._header.command
        if stat.S_ISDIR(status.st_mode):
            raise HrvrlError(f"{path}: is a directory, where {command} writes a file; choose another output")
        if self._overwrite:
            return
        if any(entry.name == name for entry in self._manifest.read_entries()):
            raise HrvrlError(f"{path}: was changed after {command} wrote it; {ADVICE} to discard it")
        raise HrvrlError(f"{path}: exists, and no manifest shows that {command} wrote it; {ADVICE} to discard it")

    def _remove_files(self, names: Iterable[str]) -> None:
        """Ownership is checked again, since a file may have been created or edited while the job was running."""
        statuses = {name: get_link_status(os.path.join(self.directory, name)) for name in names}
        for name, status in statuses.items():
            self._require_ownership(name, status)
        for name in filter(statuses.get, statuses):
            (self.directory / name).unlink(missing_ok=True)

    def remove_summaries(self) -> None:
        """Remove the summaries of an earlier job, before `write_files` makes them stale."""
        self._remove_files(self.summaries)

    def remove_stale_files(self, current_names: Iterable[str]) -> None:
        """Remove the unchanged files of an earlier job that are not among `current_names`."""
        if self._owned:
            names = _HashSet(current_names)
            for entry in self._manifest.read_entries():
                if entry.name not in names and (status := entry.verify_file(self.directory)):
                    self._require_ownership(entry.name, status)
                    (self.directory / entry.name).unlink(missing_ok=True)

    def write_files(self, contents: Mapping[str, bytes | None]) -> list[str]:
        """Write each file of `contents`, or remove it if its value is None. Return the names of those written."""
        self._remove_files(contents)
        entries, renames = [], []
        try:
            for name, content in contents.items():
                if content is not None:
                    parent, base_name = os.path.split(path := os.path.join(self.directory, name))
                    renames.append((temporary := os.path.join(parent, f".{base_name}.partial.tmp"), path))
                    entries.append(Entry.from_status(name, _create_file(temporary, content), crc32(content)))
            if entries:
                self._manifest.append_entries(self._header, entries)
            while renames:
                os.replace(*renames[-1])
                renames.pop()
        finally:
            for temporary, _ in renames:
                Path(temporary).unlink(missing_ok=True)
        return [entry.name for entry in entries]

    @contextmanager
    def publish_summaries(self) -> Iterator[Path]:
        """Yield an empty directory for the summaries. If the block succeeds, they replace those of an earlier job."""
        staging = self.journal_directory.with_suffix(".staging")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            paths = {path.relative_to(staging).as_posix(): path for path in staging.rglob("*") if path.is_file()}
            main = self.summaries[0]
            self._require_ownership(main, get_link_status(self.directory / main))
            # The main file is replaced atomically. The others are removed before that and appear after it.
            self._remove_files({*self.summaries, *paths} - ({main} & paths.keys()))
            entries = [Entry.from_status(name, path.stat(), compute_checksum(path)) for name, path in paths.items()]
            self._manifest.append_entries(self._header, entries)
            for name in sorted(paths, key=main.__ne__):
                (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                paths[name].replace(self.directory / name)
            self._manifest.merge_parts(self._header)
            if self.is_directory:
                (self.directory / f"{LEGACY_MARKER_PREFIX}{self._header.command}").unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _make_relative(paths: Iterable[str], root: str) -> Iterator[str]:
    """Windows has no relative path to another drive."""
    drive = os.path.splitdrive(root)[0]
    return (os.path.relpath(path, root) if path.startswith(drive) else path for path in paths)


def _create_file(path: str, content: bytes) -> os.stat_result:
    if not os.path.isdir(parent := os.path.dirname(path)):
        os.makedirs(parent, exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)
    return os.stat(path)
