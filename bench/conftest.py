"""`pytest --benchmark-only` runs the benchmarks, prints one table and writes it to `bench/results/<hardware>.csv`.

Without that flag, this directory is not collected.
"""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from cpuinfo import get_cpu_info

from bench.harness import DEVICE, format_markdown, measure_matrix_peak, wait_for_idle_threads, write_results
from hrvrl_fast.ops.devices import get_native_dtype

RESULTS_DIRECTORY = Path(__file__).parent / "results"
_ROWS, _COSTS = pytest.StashKey[list](), pytest.StashKey[list]()


def pytest_ignore_collect(config):
    return None if config.getoption("benchmark_only") else True


@pytest.fixture
def record_rows(request, benchmark):
    """Return a function that adds a list of `ResultRow` to the table and to pytest-benchmark's JSON output."""

    def record_rows(rows):
        benchmark.extra_info["rows"] = [asdict(row) for row in rows]
        request.config.stash.setdefault(_ROWS, []).extend(rows)

    return record_rows


@pytest.fixture
def run_benchmark(benchmark, record_rows):
    """Return a function that runs a `Benchmark`.

    pytest-benchmark times the first implementation. The others run between its rounds.
    """

    def run_benchmark(comparison):
        ours, *others = comparison.implementations
        for implementation in comparison.implementations:
            implementation.warm_up()

        def run_others():
            for implementation in others:
                wait_for_idle_threads()
                implementation.run_once()
            wait_for_idle_threads()

        benchmark.pedantic(ours.run_once, setup=run_others, rounds=comparison.rounds)
        record_rows(comparison.get_rows())

    return run_benchmark


@pytest.fixture
def record_cost(request, benchmark):
    """Return a function that calls `measure` once, and records its result beside the `limit`, both in `unit`."""

    def record_cost(measure, limit, unit):
        benchmark.extra_info.update(measured=float(benchmark.pedantic(measure)), limit=limit, unit=unit)
        request.config.stash.setdefault(_COSTS, []).append((request.node.name, benchmark.extra_info))

    return record_cost


def describe_hardware():
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    brand = get_cpu_info().get("brand_raw", "cpu").split("@")[0].replace("(R)", "").replace("(TM)", "").strip()
    return f"{brand}, {torch.get_num_threads()} threads"


def pytest_terminal_summary(terminalreporter, config):
    for name, cost in config.stash.get(_COSTS, ()):
        outcome = "met" if cost["measured"] <= cost["limit"] else "MISSED"
        terminalreporter.write_line("{}: {measured:.3g} {unit}; limit {limit:g} {}".format(name, outcome, **cost))
    if rows := config.stash.get(_ROWS, None):
        dtype, hardware = get_native_dtype(torch.device(DEVICE)), describe_hardware()
        peak_gflops = measure_matrix_peak(dtype)
        terminalreporter.section(f"{hardware}; matrix peak {peak_gflops:.0f} GFLOPS in {dtype}")
        terminalreporter.write_line(format_markdown(rows, peak_gflops))
        terminalreporter.write_line(f"Wrote {write_results(RESULTS_DIRECTORY, hardware, rows, peak_gflops)}")
