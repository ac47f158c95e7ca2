"""Time each bulk command and `Screener` method as a process, against a lower bound: `python -m bench.commands`."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import click
import numpy as np

from bench.lower_bounds import LowerBounds, time_call, time_torch_import
from hrvrl_fast.data.loading import load_framed
from tools.synthetic import draw_fundus, save_image

WARM_UP_COUNT = 100  # enough photographs for a job to compile every kernel that a larger job uses
SCREENER_SCRIPT = (
    "import sys, pathlib; from hrvrl_fast import Screener;"
    "method, directory, model, segmenter = sys.argv[1:];"
    "screener = Screener(model, segmenter=segmenter);"
    "assert all(r.ok for r in getattr(screener, method)(sorted(pathlib.Path(directory).iterdir())))"
)
# Each job's output name, and its forward passes of each network per photograph.
JOBS = {
    "predict": ("out.csv", {"classifier": 1}),
    "embed": ("out.npz", {"classifier": 1}),
    "segment": ("out", {"segmenter": 1}),
    "explain": ("out", {"classifier": 7, "segmenter": 1}),
    "Screener.predict": ("", {"classifier": 1}),
    "Screener.embed": ("", {"classifier": 1}),
    "Screener.explain": ("", {"classifier": 7, "segmenter": 1}),
}


def run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)


@contextmanager
def create_arguments(job: str, model: str, segmenter: str, photos: Path) -> Iterator[list[str]]:
    """Yield the interpreter's arguments for `job`, with an output path in a temporary directory."""
    with tempfile.TemporaryDirectory() as scratch:
        if job.startswith("Screener."):
            yield ["-c", SCREENER_SCRIPT, job.removeprefix("Screener."), str(photos), model, segmenter]
        else:
            models = {"segment": [segmenter], "explain": [model, "--segmenter", segmenter]}.get(job, [model])
            yield ["-m", "hrvrl_fast", job, str(photos), "-m", *models, "-o", f"{scratch}/{JOBS[job][0]}"]


def run_job(job: str, model: str, segmenter: str, photos: Path, cold: bool = False) -> None:
    """Run `job` on `photos`. With `cold`, the Numba cache is empty."""
    with create_arguments(job, model, segmenter, photos) as arguments, tempfile.TemporaryDirectory() as empty_cache:
        run_python(*arguments, **({"NUMBA_CACHE_DIR": empty_cache} if cold else {}))


@click.command()
@click.option("--count", default=2000, show_default=True, help="Photographs in a bulk job; 0 for none.")
@click.option("--model", default="dr-atto", show_default=True, help="The classifier.")
@click.option("--segmenter", default="av-atto", show_default=True)
@click.option(
    "--jpegs", type=click.Path(exists=True, path_type=Path), help="Full-size .jpg files, instead of synthetic ones."
)
@click.option("--job", "jobs", type=click.Choice(list(JOBS)), multiple=True, help="Time only these jobs.")
@click.option("--small-jobs/--no-small-jobs", default=True, help="Time small jobs too, cold and warm.")
@click.option(
    "--tries", "run_count", default=1, show_default=True, help="Runs of each bulk job; the median run is reported."
)
def main(
    count: int, model: str, segmenter: str, jpegs: Path | None, jobs: tuple[str, ...], small_jobs: bool, run_count: int
) -> None:
    """Time the jobs on 512 px PNGs and on 12-megapixel JPEGs."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        synthetic = (save_image(scratch / f"{seed}.jpg", draw_fundus(seed, 4288, 2848, seed)[0]) for seed in range(5))
        large = [Path(shutil.copy(path, scratch)) for path in sorted(jpegs.glob("*.jpg"))] if jpegs else list(synthetic)
        small = [save_image(scratch / f"{path.stem}.png", load_framed(path, "disc", 512).pixels) for path in large]
        kinds = {"PNG": small, "JPEG": large}

        @cache
        def create_input_directory(kind: str, size: int) -> Path:
            (path := scratch / f"{kind}-{size}").mkdir()
            for index, source in enumerate(np.resize(kinds[kind], size)):
                (path / f"{index:05}{source.suffix}").hardlink_to(source)  # symbolic links would be deduplicated
            return path

        lower_bounds = LowerBounds(model, segmenter, kinds)
        print("| Job | Input | Photographs | Cold, s | Warm, s | Bound, s | Overhead | Overhead, 1/4 decoding |")
        print("|---|---|--:|--:|--:|--:|--:|--:|")
        for job in jobs or JOBS:
            run_case = partial(run_job, job, model, segmenter)
            run_case(create_input_directory("PNG", WARM_UP_COUNT))  # populates the default Numba cache
            for kind, size, repeats in [("JPEG", 1, 4), ("PNG", WARM_UP_COUNT, 1)] * small_jobs:
                cold = time_call(partial(run_case, create_input_directory(kind, size), True))
                pairs = [
                    (time_call(partial(run_case, create_input_directory(kind, size))), time_torch_import())
                    for _ in range(repeats)
                ]
                warm, bound = np.median(pairs, 0)
                print_row(job, kind, size, f"{cold:.1f}", f"{warm:.1f}", f"{bound:.1f}" * (size == 1), "", "")
            for kind in kinds if count else ():
                runs = []
                for _ in range(run_count):
                    with create_arguments(job, model, segmenter, create_input_directory(kind, count)) as arguments:
                        runs.append(lower_bounds.time_command([sys.executable, *arguments], kind, JOBS[job][1], count))
                warm, bound = sorted(runs, key=lambda run: run[0] / run[1][0])[len(runs) // 2]
                overheads = (f"{warm / each - 1:.0%}" for each in bound[[0, -1]])
                print_row(job, kind, count, "", f"{warm:.1f}", f"{bound[0]:.1f}", *overheads)
    lower_bounds.history["--help"] = [time_call(partial(run_python, "-m", "hrvrl_fast", "--help"), 3)]
    print("; ".join(f"{name} {1e3 * statistics.median(times):,.1f} ms" for name, times in lower_bounds.history.items()))


def print_row(*values: object) -> None:
    print(f"| {' | '.join(map(str, values))} |", flush=True)


if __name__ == "__main__":
    main()
