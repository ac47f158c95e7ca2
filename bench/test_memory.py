"""Peak memory of complete commands on 100 files and on many, of which one in twenty is invalid."""

import csv
import os
import subprocess
import sys
import time
from collections import Counter

import cv2
import numpy as np
import pytest

from bench.harness import ResultRow
from bench.network_benchmarks import get_our_model
from tools.synthetic import draw_fundus, save_image

SIDE = 256  # of the network's input; the memory per row does not depend on it
MAX_MEMORY_GROWTH = 1.15

# The child reports its own peak, because the peak from `wait4` includes this process's at the fork.
MEASURING_SCRIPT = """
import atexit, re
from hrvrl_fast.__main__ import run
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
run()
"""


def write_files(directory, count):
    """Write `photos/` and `av/` as hard links to 19 originals, and return each photograph's expected status."""
    samples = [draw_fundus(seed, 400, 360, seed % 5) for seed in range(19)]
    valid_paths = [save_image(directory / f"{seed}.jpg", photo) for seed, (photo, _) in enumerate(samples)]
    masks = [save_image(directory / f"{seed}.png", mask) for seed, (_, mask) in enumerate(samples)]
    jpeg_bytes = valid_paths[0].read_bytes()
    blank, noise = np.zeros((360, 400, 3), np.uint8), np.random.default_rng(0).integers(0, 256, (360, 400, 3), np.uint8)
    invalid = [
        ("unreadable", content)
        for content in (b"", b"text", jpeg_bytes[: len(jpeg_bytes) // 2], bytes(99) + jpeg_bytes[99:])
    ]
    invalid += [("ungradable", cv2.imencode(".jpg", image)[1].tobytes()) for image in (blank, noise)]
    statuses = []
    for name in ("photos", "av"):
        (directory / name).mkdir()
    for index in range(count):
        path, sample_index = directory / "photos" / f"{index:05}.jpg", index % 20
        os.link(masks[sample_index - 1], directory / "av" / f"{index:05}.png")
        status, content = ("ok", None) if sample_index else invalid[index // 20 % len(invalid)]
        if content is None:
            os.link(valid_paths[sample_index - 1], path)
        else:
            path.write_bytes(content)
        statuses.append(status)
    return statuses


def measure_command(command, directory, count):
    """Run `command` on `count` files, and return its seconds and peak megabytes."""
    expected = write_files(directory, count)
    table = directory / "out" / ("explanations.csv" if command == "explain" else "predictions.csv")
    options = ["-o", table.parent, "--av", directory / "av"] if command == "explain" else ["-o", table]
    started = time.perf_counter()
    arguments = [
        sys.executable,
        "-c",
        MEASURING_SCRIPT,
        command,
        directory / "photos",
        "-m",
        get_our_model("atto", SIDE),
        *options,
    ]
    peak = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1]
    seconds = time.perf_counter() - started
    with table.open(newline="") as file:
        actual = [row["status"] for row in csv.DictReader(file)]
    assert actual == expected, Counter(actual)
    return seconds, int(peak) * 1024 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("command", "large_count"), [("predict", 10_000), ("explain", 1_000)])
def test_memory_is_independent_of_file_count(benchmark, record_rows, tmp_path, command, large_count):
    first_call_seconds, _ = measure_command(command, tmp_path / "warm-up", 100)
    runs = {100: measure_command(command, tmp_path / "few", 100)}
    runs[large_count] = benchmark.pedantic(measure_command, (command, tmp_path / "many", large_count), rounds=1)
    rows = [
        ResultRow(
            job=f"{command} command, atto, {SIDE} px, start-up included",
            name=f"{count:,} files",
            ms_per_item=1e3 * seconds / count,
            ratio=seconds / count / (runs[100][0] / 100),
            peak_mb=peak,
            first_call_s=first_call_seconds,
        )
        for count, (seconds, peak) in runs.items()
    ]
    record_rows(rows)
    assert runs[large_count][1] <= MAX_MEMORY_GROWTH * runs[100][1]
