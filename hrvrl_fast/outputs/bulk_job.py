"""The driver of `predict`, `embed`, `segment` and `explain`: one record for each photograph, across interruptions and
on any number of processes."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from hrvrl_fast import __version__
from hrvrl_fast.data.masks import pair_masks
from hrvrl_fast.data.photos import PhotoFile, find_photos
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.quality import locate_quality_model
from hrvrl_fast.outputs.journal import Journal, compute_digest, get_file_signature
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.runtime.environment import get_environment, get_world
from hrvrl_fast.runtime.files import escape_cell, format_number, open_table_writer
from hrvrl_fast.runtime.progress import log, track_progress
from hrvrl_fast.runtime.redaction import redact_message
from hrvrl_fast.spec import CONFIG_FILE, ENGINE_FILE, WEIGHTS_FILE, locate_model
from hrvrl_fast.tables.records import Record

Paths = str | Path | Iterable[str | Path]

MAX_WARNING_COUNT = 5


@dataclass
class Outcome:
    """What a job did. Under `torchrun`, only the outcome of rank 0 is complete.

    Attributes:
        counts: The number of rows with each status.
        resumed: The number of rows that an interrupted job had finished.
        seconds: The time from the first photograph to the last row.
        scores: The content of `scores.json`, if the job wrote one.
    """

    counts: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)

    def format_counts(self) -> str:
        return ", ".join(f"{count:,} {status}" for status, count in sorted(self.counts.items()))


def get_file_identity(path: Path | None) -> object:
    return path and (os.path.abspath(path), get_file_signature(path))


def get_model_identity(model: str | Path) -> object:
    """Return a value that changes when `model` or its quality gate does."""
    directories = locate_model(model), locate_quality_model(model)
    return [get_file_identity(path / name) for path in directories for name in (CONFIG_FILE, WEIGHTS_FILE, ENGINE_FILE)]


def to_path_list(inputs: Paths) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, str | Path) else [Path(item) for item in inputs]


def find_input_photos(inputs: list[Path], output: Output) -> list[PhotoFile]:
    """Find the photographs in `inputs`. Raises `HrvrlError` if the output directory lies in them and holds one."""
    photos = find_photos(inputs)
    if any(path.is_dir() and output.is_inside(path) for path in inputs):
        directory = output.directory.resolve()
        for parent, photo in {photo.path.parent: photo for photo in photos}.items():
            if parent.resolve().is_relative_to(directory):
                raise HrvrlError(
                    f"{output.directory}: holds photographs of the input, such as {photo.name}; choose another output"
                )
    return photos


def find_paired_masks(photos: Sequence[PhotoFile], directory: str | Path) -> list[Path | None]:
    """Return each photograph's mask in `directory`, or None. Raises `HrvrlError` if `directory` has none of them."""
    if not any(masks := pair_masks(photos, directory)):
        raise HrvrlError(f"{directory}: no mask here has the name of a photograph, such as {photos[0].name}")
    return masks


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows` as CSV. Text is escaped for spreadsheets, and None and NaN are blank."""
    with open_table_writer(path, header) as write_row:
        for row in rows:
            write_row([escape_cell(cell) if isinstance(cell, str) else format_number(cell) for cell in row])


@dataclass
class BulkJob[R: Record]:
    """A job that writes one `record_type` for each of `photos` to the journal of `output`.

    `settings` is everything that all records depend on. It must have a stable `repr`. A job that writes images
    also has `stems`, from which `get_image_names` derives their names, and may have `masks`; each of the two
    sequences has one item for each photograph.
    """

    output: Output
    record_type: type[R]
    photos: Sequence[PhotoFile]
    settings: object
    stems: Sequence[str] = ()
    masks: Sequence[Path | None] = ()
    get_image_names: Callable[[str], Iterable[str]] = lambda stem: ()

    def __post_init__(self) -> None:
        digest = compute_digest(__version__, [item.name for item in fields(self.record_type)], self.settings)
        self._keys = [
            compute_digest(digest, photo.name, get_file_identity(photo.path), stem, get_file_identity(mask))
            for photo, stem, mask in zip_longest(self.photos, self.stems, self.masks)
        ]
        self._journal, world = Journal(self.output.journal_directory), get_world()
        self._shard = range(world.rank, len(self.photos), world.size)
        self.pending_indices = [index for index in self._shard if self._keys[index] not in self._journal]
        self.pending_paths = [self.photos[index].path for index in self.pending_indices]
        self.outcome = Outcome(resumed=sum(key in self._journal for key in self._keys))

    def check_output(self, inputs: list[Path], protected: Iterable[str | Path | None] = ()) -> None:
        """Raise `HrvrlError` if the job would lose data. It reads `protected` in addition to photographs and masks.

        Each rank checks only its own images, since the others may already be writing theirs.
        """
        world = get_world()
        names = chain.from_iterable(map(self.get_image_names, self.stems[world.rank :: world.size]))
        self.output.check(inputs, chain((photo.path for photo in self.photos), self.masks, protected), names)

    def enumerate_results[T](self, results: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Pair `pending_indices` with `results`. The first result makes the files of an earlier job stale."""
        for index, result in zip(self.pending_indices, results, strict=True):
            if index == self.pending_indices[0]:
                self.output.remove_summaries()
                self._remove_stale_files()
            yield index, result

    def _remove_stale_files(self) -> None:
        if get_world().is_rank_zero:
            image_names = chain.from_iterable(map(self.get_image_names, self.stems))
            self.output.remove_stale_files(chain(self.output.summaries, image_names))

    def _complete_record(self, index: int, record: R) -> R:
        """Name the record, and remove absolute paths from its messages."""
        record.name = self.photos[index].name
        if record.reason or record.annotation_error:
            directories = [path.parent for path in (self.photos[index].path, *self.masks[index : index + 1]) if path]
            record.reason = redact_message(record.reason, directories)
            record.annotation_error = redact_message(record.annotation_error, directories)
        return record

    def run(self, title: str, records: Iterable[R], write_summaries: Callable[[Path], str]) -> Outcome:
        """Store `records`, one for each of `pending_indices`, with a progress bar named `title`.

        Rank 0 then waits for the other ranks and calls `write_summaries(directory)`, which returns the name of the
        main file. Raises `HrvrlError` if no photograph was usable.
        """
        world, outcome = get_world(), self.outcome
        if not (self.pending_indices or world.is_rank_zero or get_environment().is_torchrun):
            return outcome  # rank 0 does not wait for this rank, and may already have removed the journal
        if outcome.resumed:
            log.info("Continuing: %s of %s photographs are done.", f"{outcome.resumed:,}", f"{len(self.photos):,}")
        title += f" (process 1 of {world.size})" if world.size > 1 else ""
        start_time, done_count = time.perf_counter(), len(self._shard) - len(self.pending_indices)
        with self._journal.open_for_writing():
            with track_progress(title, len(self._shard), "photographs", done_count) as advance_progress:
                for index, record in zip(self.pending_indices, records, strict=True):
                    self._journal.append_record(self._keys[index], self._complete_record(index, record))
                    advance_progress()
            if world.is_rank_zero:
                self._journal.wait_for_ranks(self._keys)
                outcome.seconds = time.perf_counter() - start_time
                failures = self._count_statuses()
                with self.output.publish_summaries() as directory:
                    path = self.output.directory / write_summaries(directory)
                    if not (self.stems and self.pending_indices):  # otherwise `enumerate_results` did it
                        self._remove_stale_files()
        if world.is_rank_zero:
            self._journal.remove_directory()
            self._log_outcome(path, failures)
        else:
            self._journal.wait_for_merge()
        return outcome

    def _count_statuses(self) -> list[str]:
        """Fill `outcome.counts`, and return a warning for each of the first failures."""
        failures: list[str] = []
        for record in self.read_records():
            self.outcome.counts[record.status] += 1
            if record.status != "ok" and len(failures) < MAX_WARNING_COUNT:
                failures.append(f"{record.name} is {record.status}: {record.reason}")
        return failures

    def read_records(self) -> Iterator[R]:
        """Yield the records of all ranks, in the order of `photos`."""
        return self._journal.read_records(self._keys, self.record_type)

    def describe_annotation_errors(self, description: str) -> list[str]:
        """Return a note for the report if usable photographs were not scored `description`."""
        errors = [f"{item.name}: {item.annotation_error}" for item in self.read_records() if item.annotation_error]
        return [f"Photographs not scored {description}: {len(errors):,}. The first is {errors[0]}"] if errors else []

    def _log_outcome(self, path: Path, failures: list[str]) -> None:
        outcome, new_count = self.outcome, len(self.photos) - self.outcome.resumed
        if not outcome.counts["ok"]:
            raise HrvrlError(f"no photograph was usable; {failures[0]} (see {path})")
        for warning in outcome.scores.get("notes", []) + failures:
            log.warning("%s", warning)
        speed = f" in {outcome.seconds:.1f} s, {new_count / outcome.seconds:,.1f} a second" if new_count else ""
        log.info("Wrote %s: %s%s.", path, outcome.format_counts(), speed)
