"""Time a process against its lower bound: importing torch, plus the networks and decoding alone for each photograph.

The speed of a shared machine changes within seconds. The process is therefore paused every few seconds, and the
components of its lower bound are timed during those pauses, each on all cores.

A JPEG has two lower bounds. Half size is the smallest decoding that keeps probabilities within tolerance. Quarter size
has enough pixels, but exceeds the tolerance.
"""

import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines import open_engine, open_segmenter
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.runtime.threads import get_worker_count, map_parallel

REDUCTIONS = {"PNG": [1], "JPEG": [2, 4]}


def time_call(call: Callable[[], object], run_count: int = 1) -> float:
    """Return the minimum seconds of `call` over `run_count` runs."""
    times = []
    for _ in range(run_count):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def time_torch_import() -> float:
    return time_call(partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True))


@dataclass(frozen=True)
class Component:
    call: Callable[[], object]
    items: int

    def time_item(self) -> float:
        """Return the seconds per item, after one call that warms the caches."""
        self.call()
        return time_call(self.call) / self.items


def select_decoder(sources: list[Path], factor: int) -> Component:
    """Return the fastest of OpenCV, Pillow and simplejpeg at decoding `sources` at 1 / `factor` of their size."""

    def decode_with_opencv(path: Path) -> None:
        cv2.imread(path, {1: cv2.IMREAD_COLOR, 2: cv2.IMREAD_REDUCED_COLOR_2, 4: cv2.IMREAD_REDUCED_COLOR_4}[factor])

    def decode_with_pillow(path: Path) -> None:
        with Image.open(path) as image:
            image.draft(None, (image.width // factor, image.height // factor))
            image.load()

    def decode_with_simplejpeg(path: Path) -> None:
        data = path.read_bytes()
        simplejpeg.decode_jpeg(data, min_height=simplejpeg.decode_jpeg_header(data)[0] // factor, min_width=1)

    def decode_on_all_cores(decode: Callable[[Path], None]) -> None:
        list(map_parallel(lambda paths: list(map(decode, paths)), [sources] * get_worker_count()))

    decoders = [decode_with_opencv, decode_with_pillow] + [decode_with_simplejpeg] * (sources[0].suffix == ".jpg")
    components = [Component(partial(decode_on_all_cores, each), len(sources) * get_worker_count()) for each in decoders]
    return components[np.median([[component.time_item() for component in components] for _ in range(7)], 0).argmin()]


class LowerBounds:
    def __init__(self, model: str, av_model: str, sources: dict[str, list[Path]]) -> None:
        """`sources` holds the photographs of each kind in `REDUCTIONS`."""
        engine, segmenter = open_engine(model), open_segmenter(av_model)
        self._components = {}
        for name, network, side in (
            ("classifier", engine, engine.spec.input_size),
            ("segmenter", segmenter, segmenter.spec.segmenter.fundus_width),
        ):
            batch = load_framed(sources["JPEG"][0], "disc", side).pixels[None].repeat(network.batch_size, 0)
            run_batch = partial(network.run, batch, plan=network.plan_job(JobSize(10**6)))
            run_batch()
            self._components[name] = Component(run_batch, len(batch))
        for kind, factors in REDUCTIONS.items():
            self._components |= {f"{kind} / {factor}": select_decoder(sources[kind], factor) for factor in factors}
        self.history: dict[str, list[float]] = defaultdict(list)

    def time_command(
        self, command: list[str], kind: str, passes: dict[str, int], count: int
    ) -> tuple[float, np.ndarray]:
        """Return the run time of `command` in seconds, and a lower bound for each of `REDUCTIONS[kind]`."""
        decoders = [f"{kind} / {factor}" for factor in REDUCTIONS[kind]]
        samples: dict[str, list[float]] = {name: [] for name in [*decoders, *passes]}

        def sample_components() -> None:
            for name, times in samples.items():
                times.append(self._components[name].time_item())
            time.sleep(0.05)  # until OpenMP's threads have stopped spinning

        before, elapsed = time_torch_import(), _time_with_pauses(command, sample_components)
        durations = {
            name: statistics.harmonic_mean(times) for name, times in samples.items()
        }  # the time at the mean speed
        durations["import torch"] = (before + time_torch_import()) / 2
        for name, value in durations.items():
            self.history[name].append(value)
        networks = sum(durations[name] * passes[name] for name in passes)
        return elapsed, durations["import torch"] + count * (
            np.array([durations[name] for name in decoders]) + networks
        )


def _time_with_pauses(command: list[str], pause: Callable[[], None]) -> float:
    """Return the run time of `command`, which runs for twice the duration of `pause` between calls of `pause`."""
    time_slice, started = 2 * time_call(pause), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    if process.wait(time_slice):
                        raise subprocess.CalledProcessError(process.returncode, command)
                    return time.perf_counter() - started
                process.send_signal(signal.SIGSTOP)
                started += time_call(pause)
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
