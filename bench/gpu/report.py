"""The channel from a part to the runner in `tools/gpu_check.py`."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from bench.harness import (
    DEVICE,
    Benchmark,
    Implementation,
    ResultRow,
    format_markdown,
    measure_matrix_peak,
    write_results,
)
from hrvrl_fast.ops.devices import choose_device, get_native_dtype

IS_DRY_RUN = DEVICE == "cpu"
GPU = choose_device(DEVICE)
HARDWARE = "dry run" if IS_DRY_RUN else torch.cuda.get_device_name(GPU)
SIZE = "atto" if IS_DRY_RUN else "tiny"


def format_exception(failure: Exception) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".replace("|", "/").split())[:300]


@dataclass(frozen=True)
class Workload:
    """A call that processes `item_count` items, and the minimum expected ratio of its time to the first workload's."""

    name: str
    call: Callable[[], object]
    item_count: int = 1
    target: float | None = None


class Report:
    """Writes JSON lines to standard output, and redirects all other output to the log."""

    def __init__(self, csv_directory: Path) -> None:
        self._csv_directory, self._is_pausing = csv_directory, False
        self.part, self._runner = "", os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)

    def send_message(self, kind: str, value: object) -> None:
        print(json.dumps([self.part, kind, value]), file=self._runner)

    def add_note(self, text: str) -> None:
        self.send_message("notes", text)

    def run_check(self, name: str, measure: Callable[[], float], limit: float) -> None:
        """Report whether `measure()` is at most `limit`. An exception fails the check, and the part continues."""
        try:
            error = measure()
            actual, passed = f"{error:.2g}", error <= limit
        except Exception as failure:
            actual, passed = format_exception(failure), False
        self.send_message("checks", {"name": name, "actual": actual, "limit": limit, "passed": passed})

    @contextmanager
    def pause_other_parts(self) -> Iterator[None]:
        """Re-entrant, since the autotuner also pauses them, and may run inside a timed command."""
        was_pausing, self._is_pausing = self._is_pausing, True
        if not was_pausing:
            print("pause", file=self._runner)
            sys.stdin.readline()
        try:
            yield
        finally:
            self._is_pausing = was_pausing
            if not was_pausing:
                print("resume", file=self._runner)

    @functools.cached_property
    def _peak_gflops(self) -> float:
        return float("inf") if IS_DRY_RUN else measure_matrix_peak(get_native_dtype(GPU))

    def run_benchmark(self, benchmark: Benchmark) -> None:
        for implementation in benchmark.implementations:
            implementation.warm_up()
        with self.pause_other_parts():
            for _ in range(1 if IS_DRY_RUN else benchmark.rounds):
                for implementation in benchmark.implementations:
                    implementation.run_once()
            self._add_rows(benchmark.get_rows())

    def time_workloads(self, job: str, workloads: list[Workload]) -> list[ResultRow]:
        """Time calls that take seconds: once to warm up, and once with the other parts paused."""
        timers = [Implementation(workload.name, workload.call) for workload in workloads]
        first_seconds = [timer.time_call() for timer in timers]
        with self.pause_other_parts():
            seconds = first_seconds if IS_DRY_RUN else [timer.time_call() for timer in timers]
            times = [1e3 * total / workload.item_count for total, workload in zip(seconds, workloads, strict=True)]
            rows = [
                ResultRow(job, workload.name, time, time / times[0], float("nan"), first, workload.target)
                for workload, time, first in zip(workloads, times, first_seconds, strict=True)
            ]
            self._add_rows(rows)
        return rows

    def _add_rows(self, rows: list[ResultRow]) -> None:
        """Call it while the other parts are paused, since they write the same CSV file."""
        write_results(self._csv_directory, HARDWARE, rows, self._peak_gflops)
        table = format_markdown(rows, self._peak_gflops)
        self.send_message("benchmarks", {"rows": [*map(asdict, rows)], "table": table})
        torch.cuda.empty_cache()
