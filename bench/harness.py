"""Time hrvrl-fast and its peers in interleaved rounds, so that changes in the machine's speed affect all equally."""

import csv
import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Implementation:
    """One implementation of a job, and its measurements. The first call includes compilation and is timed apart."""

    name: str
    call: Callable[[], object]
    first_call_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)
    peak_bytes: float = float("nan")

    def time_call(self) -> float:
        started = time.perf_counter()
        self.call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def warm_up(self) -> None:
        self.first_call_seconds = self.time_call()
        self.peak_bytes = measure_peak_memory(self.time_call)

    def run_once(self) -> None:
        self.seconds.append(self.time_call())

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


def wait_for_idle_threads() -> None:
    """Wait for thread pools to stop spinning, which would slow the next implementation."""
    time.sleep(0.05)


def _read_status_bytes(key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure_peak_memory(call: Callable[[], object]) -> float:
    """Return the peak increase in bytes during `call`: GPU memory if it allocates any, otherwise resident memory."""
    if sys.platform != "linux":
        call()
        return float("nan")
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    resident_bytes, gpu_bytes = _read_status_bytes("VmRSS"), 0
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        gpu_bytes = torch.cuda.memory_allocated()
    call()
    if DEVICE == "cuda" and torch.cuda.max_memory_allocated() > gpu_bytes:
        return torch.cuda.max_memory_allocated() - gpu_bytes
    return _read_status_bytes("VmHWM") - resident_bytes


@dataclass(frozen=True)
class ResultRow:
    """The measurements of one implementation. `ratio` is its time divided by that of the job's first one."""

    job: str
    name: str
    ms_per_item: float
    ratio: float
    peak_mb: float
    first_call_s: float
    target: float | None = None
    gflops: float | None = None


@dataclass
class Benchmark:
    """One job, with hrvrl-fast's implementations (`ours`) and the peers'."""

    job: str
    ours: Mapping[str, Callable[[], object]]
    peers: Mapping[str, Callable[[], object]]
    items: int = 1  # processed by one call; times are reported per item
    targets: Mapping[str, float] = field(default_factory=dict)  # the minimum expected ratio, by peer name
    flop: float = 0.0  # per item, to report the fraction of the matrix peak
    rounds: int = 5

    def __post_init__(self) -> None:
        self.implementations = [Implementation(name, call) for name, call in {**self.ours, **self.peers}.items()]

    def get_rows(self) -> list[ResultRow]:
        """Return one row for each implementation, from the rounds that have run."""
        return [
            ResultRow(
                job=self.job,
                name=implementation.name,
                ms_per_item=1e3 * implementation.median_seconds / self.items,
                ratio=implementation.median_seconds / self.implementations[0].median_seconds,
                peak_mb=implementation.peak_bytes / 1e6,
                first_call_s=implementation.first_call_seconds,
                target=self.targets.get(implementation.name),
                gflops=self.flop * self.items / implementation.median_seconds / 1e9 if self.flop else None,
            )
            for implementation in self.implementations
        ]


def measure_matrix_peak(dtype: torch.dtype) -> float:
    """Return the device's highest GFLOPS on a large matrix product, over the libraries in PyTorch."""
    side = 8192 if DEVICE == "cuda" else 1536
    x = torch.randn(side, side, device=DEVICE).to(dtype)
    calls = [lambda: x @ x]
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(x, side)
        calls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return 2 * side**3 / min(Implementation("", call).time_call() for call in calls for _ in range(12)) / 1e9


def format_markdown(rows: list[ResultRow], peak_gflops: float) -> str:
    """Return `rows` as a Markdown table, with throughput as a fraction of `peak_gflops`."""
    lines = [
        "| Job | Implementation | ms per item | Time / ours | Target | Of matrix peak | Peak MB | First call, s |",
        "|---|---|--:|--:|---|--:|--:|--:|",
    ]
    for row in rows:
        target = row.target and f"{row.target:g}x {'met' if row.ratio >= row.target else 'MISSED'}"
        peak_fraction = row.gflops and f"{row.gflops / peak_gflops:.0%}"
        lines.append(
            f"| {row.job} | {row.name} | {row.ms_per_item:.4g} | {row.ratio:.2f}x | {target or ''} "
            f"| {peak_fraction or ''} | {row.peak_mb:.0f} | {row.first_call_s:.2f} |"
        )
    return "\n".join(lines)


def write_results(directory: Path, hardware: str, rows: list[ResultRow], peak_gflops: float) -> Path:
    """Write `rows` to a CSV file in `directory` that is named after `hardware`, and return its path.

    Earlier rows of other jobs are kept, so running a subset of the benchmarks updates only that subset.
    """
    path = directory / f"{'-'.join(re.findall(r'[a-z0-9]+', hardware.lower()))}.csv"
    context = {"matrix_peak_gflops": peak_gflops, "torch_version": torch.__version__}
    jobs = {row.job for row in rows}
    earlier = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    directory.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*(column.name for column in fields(ResultRow)), *context], lineterminator="\n")
        writer.writeheader()
        writer.writerows(record for record in earlier if record["job"] not in jobs)
        for row in rows:
            record = asdict(row) | context
            writer.writerow(
                {key: f"{value:.5g}" if isinstance(value, float) else value for key, value in record.items()}
            )
    return path
