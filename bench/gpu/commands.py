"""The whole commands, from files to outputs, beside their peers.

A command runs in this process, so its first call includes imports and compilation, and its timed call does not.
"""

import functools
import itertools
import os
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from bench import loader_peers
from bench.gpu.report import GPU, IS_DRY_RUN, SIZE, Report, Workload
from bench.network_benchmarks import SCRATCH_DIRECTORY, get_our_model, get_peer_model
from hrvrl_fast import Screener
from hrvrl_fast.cli import main
from hrvrl_fast.ops import backends
from hrvrl_fast.runtime.environment import get_environment
from hrvrl_fast.training.plan import TrainingPlan
from tools.synthetic import draw_fundus, save_image, write_av_data, write_graded_data

SIDE = 64 if IS_DRY_RUN else 512
EAGER = "the command on eager PyTorch"
_output_numbers = itertools.count()


@functools.cache
def _write_jpegs(count: int, width: int, height: int) -> Path:
    """Return a directory of `count` hard links to two photographs."""
    directory = SCRATCH_DIRECTORY / f"jpegs-{count}-{width}"
    sources = [save_image(directory / f"{seed}.jpg", draw_fundus(seed, width, height, seed)[0]) for seed in range(2)]
    for index in range(2, count):
        (directory / f"{index}.jpg").hardlink_to(sources[index % 2])
    return directory


@contextmanager
def _use_backend(backend: str):
    with (
        mock.patch.dict(os.environ, HRVRL_FAST_BACKEND=backend),
        mock.patch.object(backends, "DEFAULT_BACKEND", backend),
    ):
        get_environment.cache_clear()
        yield
    get_environment.cache_clear()


def _create_command(*arguments: object, suffix: str = "", backend: str = "auto") -> Callable[[], None]:
    def run_command() -> None:
        output = SCRATCH_DIRECTORY / f"output-{next(_output_numbers)}{suffix}"
        with _use_backend(backend):
            main([*map(str, arguments), "-o", str(output), "--device", GPU.type], standalone_mode=False)

    return run_command


def _check_accepted(report: Report, screener: Screener, paths: list[Path]) -> None:
    """A refused photograph takes less time, which would invalidate the timings."""
    report.run_check("refused photographs", lambda: sum(not result.ok for result in screener.predict(paths[:2])), 0)


def time_predict(report: Report) -> None:
    count, peer_count, sides = (2, 2, (320, 240)) if IS_DRY_RUN else (2048, 512, (4288, 2848))
    directory, model = _write_jpegs(count, *sides), get_our_model(SIZE, SIDE)
    paths, screener = sorted(directory.iterdir()), Screener(model, GPU.type)
    screener.warm_up(paths[:8], explain=False)  # autotunes, so that the command finds the results in the cache
    _check_accepted(report, screener, paths)
    peers = loader_peers.create_predict_calls(get_peer_model(SIZE), paths[:peer_count], SIDE, not IS_DRY_RUN)
    workloads = [
        Workload("Screener.predict", lambda: list(screener.predict(paths)), count),
        Workload("the command", _create_command("predict", directory, "-m", model, suffix=".csv"), count),
        *(Workload(name, call, peer_count, None if "nvJPEG" in name else 2) for name, call in peers.items()),
    ]
    report.time_workloads(f"predict, {SIZE}, a JPEG of {sides[0]} x {sides[1]}", workloads)


def time_explain_and_segment(report: Report) -> None:
    """The bundled segmenter finds the vessels."""
    count, sides = (2, (320, 240)) if IS_DRY_RUN else (512, (2048, 1536))
    directory, model = _write_jpegs(count, *sides), get_our_model(SIZE, SIDE)
    paths, screener = sorted(directory.iterdir()), Screener(model, GPU.type)
    if not IS_DRY_RUN:
        screener.warm_up(paths[:8])
    _check_accepted(report, screener, paths)
    workloads = [
        Workload("the command", _create_command("explain", directory, "-m", model), count),
        Workload(EAGER, _create_command("explain", directory, "-m", model, backend="reference"), count),
        Workload("Screener.explain", lambda: [result.shares for result in screener.explain(paths)], count),
    ]
    rows = report.time_workloads(f"explain, {SIZE}, a JPEG of {sides[0]} x {sides[1]}", workloads)
    report.add_note(f"Screener.explain: {1e3 / rows[-1].ms_per_item:,.0f} a second; the target on an H100 is 700")
    workloads = [
        Workload("the command", _create_command("segment", directory), count),
        Workload(EAGER, _create_command("segment", directory, backend="reference"), count),
    ]
    report.time_workloads(f"segment, av-atto, a JPEG of {sides[0]} x {sides[1]}", workloads)


def _compare_training(report: Report, job: str, arguments: tuple) -> None:
    """The peer has the authors' settings: eager fp32. Both include decoding, validation and the report.

    A short run uses only cached autotuning results, so the first call autotunes as an earlier, longer run would have.
    """
    arguments += "--size", SIZE, "--init", "random"
    workloads = [
        Workload("the command with --amp", _create_command(*arguments, *["--amp"] * (not IS_DRY_RUN))),
        Workload(f"{EAGER}, fp32", _create_command(*arguments, "--no-compile", backend="reference")),
    ]
    with mock.patch.object(TrainingPlan, "should_autotune", return_value=True):
        report.time_workloads(job, workloads)


def time_pretrain(report: Report) -> None:
    count, steps = (2, 1) if IS_DRY_RUN else (8, 100)
    directory = write_av_data(SCRATCH_DIRECTORY / "pretrain", count)
    arguments = "pretrain", directory, "--steps", steps, *("--batch-size", 2) * IS_DRY_RUN
    _compare_training(report, f"pretrain, {SIZE}, {count} photographs, {steps} steps in each stage", arguments)


def time_finetune(report: Report) -> None:
    count, epochs = (18, 1) if IS_DRY_RUN else (96, 4)
    photos, labels = write_graded_data(SCRATCH_DIRECTORY / "finetune", count)
    arguments = "finetune", photos, "--labels", labels, "--epochs", epochs, "--input-size", SIDE
    arguments += ("--no-distil", "--region-share", 0) * IS_DRY_RUN
    _compare_training(report, f"finetune, {SIZE}, {count} photographs, {epochs} epochs", arguments)
