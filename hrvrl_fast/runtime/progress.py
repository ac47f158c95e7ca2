"""Progress on standard error: a bar on a terminal, and a periodic line in a log."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from hrvrl_fast.runtime.environment import get_world

log = logging.getLogger("hrvrl_fast")
LOG_INTERVAL_SECONDS = 30


class ProgressCallback(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextmanager
def track_progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[ProgressCallback]:
    """Yield a function that counts finished work. Silent unless the package's logger shows INFO, as commands do."""
    if not (log.isEnabledFor(logging.INFO) and get_world().is_rank_zero):
        yield lambda count=1, note="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    terminal = sys.stderr.isatty()
    columns = TextColumn(title, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
    started = logged = time.monotonic()
    initial_count = done
    with Progress(*columns, console=Console(stderr=True), disable=not terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance_progress(count: int = 1, note: str = "") -> None:
            nonlocal done, logged
            done += count
            now = time.monotonic()
            rate = (done - initial_count) / max(now - started, 1e-9)
            remaining = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
            status = f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {remaining} left  {note}".rstrip()
            bar.update(task, completed=done, description=status)
            if not terminal and (now - logged >= LOG_INTERVAL_SECONDS or (done >= total and logged > started)):
                logged = now
                log.info("%s: %s", title, status)

        yield advance_progress
