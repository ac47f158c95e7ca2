"""An append-only log of a job's finished records, which lets the job resume and run on several processes.

Each rank appends JSON lines to its own file in one directory. A record's key is a digest of everything that the record
depends on, so a record of another model, other options or a changed photograph is never reused. The ranks share only
that directory: rank 0 knows that the others have finished when every key is present.

Under `torchrun`, no rank exits before rank 0 has merged the records. An agent whose workers have exited waits only 300
seconds for the other agents, and its exit takes down the rendezvous store if it hosts it, which kills the whole job.
"""

import hashlib
import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import filelock

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_environment, get_world
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.tables.records import Record

POLL_INTERVAL_SECONDS = 0.1
HEARTBEAT_INTERVAL_SECONDS = 10
STALL_TIMEOUT_SECONDS = 900  # longer than any rank takes to compile, autotune and finish a batch


def compute_digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).hexdigest()


def get_file_signature(path: Path) -> list[int] | None:
    """Return values that change when `path` is rewritten, even with the same size and date. None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Journal:
    """The journal in `directory`. Only each record's file offset is in memory.

    The names in a record's `files` are relative to the parent of `directory`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._locations: dict[str, tuple[Path, int]] = {}
        self._scanned_sizes: dict[Path, int] = {}
        self._waiting_ranks = range(1, get_world().size if get_environment().is_torchrun else 1)
        self._index_new_lines(verify_files=True)

    def __contains__(self, key: str) -> bool:
        return key in self._locations

    def _get_signatures(self, names: Iterable[str]) -> dict[str, list[int] | None]:
        return {name: get_file_signature(self.directory.parent / name) for name in names}

    def _index_new_lines(self, verify_files: bool = False) -> None:
        """Index the lines appended since the last call. A line that a crash truncated is skipped."""
        for path in self.directory.glob("*.jsonl"):
            with path.open("rb") as lines:
                offset = lines.seek(self._scanned_sizes.get(path, 0))
                for line in takewhile(lambda line: line.endswith(b"\n"), lines):
                    with suppress(ValueError):
                        key, _, signatures = json.loads(line)
                        if not verify_files or signatures == self._get_signatures(signatures):
                            self._locations[key] = path, offset
                    offset += len(line)
            self._scanned_sizes[path] = offset

    @contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Lock this rank's part of the output and open its file. Raises `HrvrlError` if another job has the lock."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.directory / f"{get_world().rank}.lock", timeout=0))
            except filelock.Timeout:
                raise HrvrlError(f"{self.directory}: another job is writing this output; wait, or change -o") from None
            self._file = stack.enter_context((self.directory / f"{uuid.uuid4().hex}.jsonl").open("w", 1, "ascii"))
            if self._waiting_ranks and get_world().is_rank_zero:
                stack.enter_context(self._send_heartbeats())
            try:
                yield
            except BaseException:
                if any(path.stat().st_size for path in self.directory.glob("*.jsonl")):
                    log.info("Stopped. The finished rows are kept: repeat the command to continue.")
                elif get_world().size == 1:
                    stack.close()
                    self.remove_directory()
                raise

    def _get_heartbeat_path(self, rank: int) -> Path:
        return self.directory / f"{rank}.heartbeat"

    @contextmanager
    def _send_heartbeats(self) -> Iterator[None]:
        """Show the other ranks that rank 0 is alive, however long its photographs and the merge take."""
        for rank in self._waiting_ranks:  # left by an interrupted job; a rank that is waiting now creates it again
            self._get_heartbeat_path(rank).unlink(missing_ok=True)
        stopped = threading.Event()

        def touch_periodically() -> None:
            while not stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
                with suppress(OSError):
                    self._get_heartbeat_path(0).touch()

        (thread := threading.Thread(target=touch_periodically, name="hrvrl-heartbeat", daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def append_record(self, key: str, record: Record) -> None:
        """Store `record`. It is not reused if one of its `files` is later changed or removed."""
        self._file.write(json.dumps([key, vars(record), self._get_signatures(record.files)]) + "\n")

    def wait_for_ranks(self, keys: Sequence[str]) -> None:
        """On rank 0, return when all `keys` are present and, under `torchrun`, all ranks are in `wait_for_merge`."""

        def count_missing() -> int:
            nonlocal keys
            self._index_new_lines()
            keys = [key for key in keys if key not in self]
            return len(keys) + sum(not self._get_heartbeat_path(rank).exists() for rank in self._waiting_ranks)

        self._poll_until_finished(count_missing, "the other ranks")

    def wait_for_merge(self) -> None:
        """On another rank, after `open_for_writing`: under `torchrun`, return when rank 0 has removed the journal."""

        def read_heartbeat() -> object:
            if not (self._waiting_ranks and Path(self._file.name).exists()):
                return None
            with suppress(FileNotFoundError):
                self._get_heartbeat_path(get_world().rank).touch()
            return get_file_signature(self._get_heartbeat_path(0)) or "no heartbeat yet"

        self._poll_until_finished(read_heartbeat, "rank 0")

    def _poll_until_finished(self, get_state: Callable[[], object], description: str) -> None:
        """Return when `get_state()` is false. Raises `HrvrlError` if it is constant for `STALL_TIMEOUT_SECONDS`."""
        previous_state, change_time = None, time.monotonic()
        while state := get_state():
            if state != previous_state:
                previous_state, change_time = state, time.monotonic()
            elif time.monotonic() - change_time > STALL_TIMEOUT_SECONDS:
                raise HrvrlError(
                    f"{self.directory}: timed out waiting for {description}; every node must see the same "
                    "photographs, model and output on a shared file system"
                )
            time.sleep(POLL_INTERVAL_SECONDS)

    def read_records[R: Record](self, keys: Iterable[str], record_type: Callable[..., R]) -> Iterator[R]:
        with ExitStack() as stack:
            open_file = cache(lambda path: stack.enter_context(path.open("rb")))
            for path, offset in map(self._locations.__getitem__, keys):
                open_file(path).seek(offset)
                yield record_type(**json.loads(open_file(path).readline())[1])

    def remove_directory(self) -> None:
        """Rename the directory first, so that a waiting rank cannot create its heartbeat file in it again."""
        with suppress(OSError):
            removed = self.directory.rename(self.directory.with_name(f".{uuid.uuid4().hex}.removed"))
            shutil.rmtree(removed, ignore_errors=True)  # another rank may not have closed its lock yet
