"""The batch pipeline: any iterable of photographs to one result for each, in order, bad photographs included.

load on worker threads  ->  quality gate  ->  the method's networks  ->  results
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hrvrl_fast.data.crops import CropUploader
from hrvrl_fast.data.decoding import Source, open_image
from hrvrl_fast.data.loading import Framed, load_framings
from hrvrl_fast.errors import HrvrlError, UngradableError
from hrvrl_fast.inference.inputs import Inputs
from hrvrl_fast.inference.quality import QualityGate
from hrvrl_fast.inference.results import Result, Status
from hrvrl_fast.runtime.batching import DynamicBatcher
from hrvrl_fast.runtime.plan import ExecutionPlan
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.runtime.redaction import redact_message, redact_path
from hrvrl_fast.runtime.threads import map_in_batches
from hrvrl_fast.spec import Framing

MAX_MERGED_BATCH_COUNT = 4  # bounds the delay of results while most photographs are refused


@dataclass(slots=True)
class LoadedPhoto:
    """One photograph in the pipeline. It reaches the next stage only while `status` is "ok"."""

    path: Path | None
    status: Status = "ok"
    reason: str = ""
    framed: list[Framed] = field(default_factory=list)  # in each of `Method.framings`
    regions: np.ndarray | None = None  # from `Method.read_regions`
    gate_pixels: Any = None
    eye: Literal["left", "right"] | None = None
    quality_score: float | None = None
    start_time: float = field(default_factory=time.perf_counter)
    load_seconds: float = 0.0

    def reject(self, status: Status, reason: str) -> None:
        self.status, self.reason, self.framed, self.regions = status, reason, [], None


@dataclass(frozen=True)
class Method[Output: Result]:
    """What one call of `predict`, `embed`, `explain` or `segment` computes.

    Attributes:
        name: The name of the method, for the log.
        plan: The plan of the call.
        framings: The (framing, size) of each network's input.
        submit_batch: Starts the device's work on usable photographs. Iterating its result waits for that work.
        create_failure: Returns the result of a photograph with this status and reason.
        read_regions: Returns the region bits from a photograph's source, its mask and its first framing.
        arguments: Whatever else `submit_batch` depends on. Only calls with equal `arguments` share a batch.
    """

    name: str
    plan: ExecutionPlan
    framings: Sequence[tuple[Framing, int]]
    submit_batch: Callable[[list[LoadedPhoto]], Iterable[Output]]
    create_failure: Callable[[Status, str], Output]
    read_regions: Callable[[Source, Source | None, Framed], np.ndarray] | None = None
    arguments: Hashable = ()


@dataclass(frozen=True)
class Pipeline[Output: Result]:
    """One call of `method` on `inputs`. `check_open` raises `HrvrlError` if the engines cannot be used any more."""

    inputs: Inputs
    method: Method[Output]
    check_open: Callable[[], object]
    upload_crop: CropUploader | None
    gate: QualityGate | None
    gate_plan: ExecutionPlan | None
    model_name: str
    model_hash: str

    def run(self, batcher: DynamicBatcher) -> Generator[Output, None, None]:
        """Yield the results. A single photograph shares a batch with those of concurrent calls, through `batcher`."""
        self.check_open()
        if self.inputs.count != 1:
            yield from self._run_batches()
            return
        method = self.method
        key = method.name, method.plan, method.arguments, self.inputs.is_warm_up
        for photo in map(self._load_photo, self.inputs.pairs):
            if photo.status == "ok":
                yield batcher.run_request(self._run_batch, photo, key, method.plan.batch_size)
            else:
                yield from self._run_batch([photo])

    def _run_batch(self, photos: list[LoadedPhoto]) -> list[Output]:
        return list(self._submit_batch(self._filter_batch(photos)))

    def _run_batches(self) -> Iterator[Output]:
        """A GPU gets the next batch before the host waits for the previous one, unless the source is live."""
        plan, is_live, pending = self.method.plan, self.inputs.count is None, deque[Iterator[Output]]()
        loaded = map_in_batches(self._load_photo, self.inputs.pairs, plan.batch_size, plan.worker_count, is_live)
        with closing(loaded):
            batches = map(self._filter_batch, loaded)
            for batch in batches if is_live or plan.device != "cpu" else _merge_batches(batches, plan.batch_size):
                pending.append(self._submit_batch(batch))
                if is_live or plan.device == "cpu" or len(pending) > 1:
                    yield from pending.popleft()
        yield from chain.from_iterable(pending)

    def _load_photo(self, pair: tuple[Source, Source | None]) -> LoadedPhoto:
        (source, mask), method, gate = pair, self.method, self.gate
        photo = LoadedPhoto(_get_path(source))
        try:
            image = open_image(source)
            photo.eye = image.eye
            photo.framed = load_framings(
                image,
                [*method.framings, gate.framing] if gate else method.framings,
                gate is not None,
                method.plan.compiled_loading,
                modalities=gate.modalities if gate and not self.inputs.is_warm_up else None,
                upload_crop=self.upload_crop,
            )
            if gate:
                photo.gate_pixels = photo.framed.pop().pixels
            if method.read_regions:
                photo.regions = method.read_regions(source, mask, photo.framed[0])
        except HrvrlError as error:
            photo.reject("ungradable" if isinstance(error, UngradableError) else "unreadable", str(error))
        except Exception as error:  # otherwise one malformed file would stop every attempt at a job
            photo.reject("unreadable", f"could not be processed ({error!r})")
        photo.load_seconds = time.perf_counter() - photo.start_time
        return photo

    def _submit_gate(self, photos: list[LoadedPhoto]) -> Callable[[], None]:
        """Start the quality network. The returned function waits for it, and rejects the refused photographs."""
        if self.gate is None or self.gate_plan is None or not (usable := _select_usable(photos)):
            return lambda: None
        self.check_open()
        wait_for_assessments = self.gate.submit([photo.gate_pixels for photo in usable], self.gate_plan)

        def apply_assessments() -> None:
            for photo, assessment in zip(usable, wait_for_assessments(), strict=True):
                photo.quality_score = assessment.score
                if assessment.reason and not self.inputs.is_warm_up:
                    photo.reject("ungradable", assessment.reason)

        return apply_assessments

    def _filter_batch(self, photos: list[LoadedPhoto]) -> list[LoadedPhoto]:
        """On a CPU, apply the gate first, so that no other network runs on a refused photograph."""
        if self.method.plan.device == "cpu":
            self._submit_gate(photos)()
        return photos

    def _submit_batch(self, photos: list[LoadedPhoto]) -> Iterator[Output]:
        """Start a batch from `_filter_batch`. On a GPU the gate is enqueued first, so one wait covers all networks."""
        method, usable = self.method, _select_usable(photos)
        apply_gate = self._submit_gate([] if method.plan.device == "cpu" else photos)
        pending = method.submit_batch(usable) if usable else ()

        def merge_results() -> Iterator[Output]:
            outputs = dict(zip(map(id, usable), pending, strict=True))
            apply_gate()
            for photo in photos:
                is_ok = photo.status == "ok"
                if log.isEnabledFor(logging.DEBUG):
                    self._log_photo(photo, len(usable))
                yield replace(
                    outputs.pop(id(photo)) if is_ok else method.create_failure(photo.status, photo.reason),
                    path=photo.path,
                    plan=method.plan,
                    eye=photo.eye,
                    quality_score=photo.quality_score,
                    model_name=self.model_name,
                    model_hash=self.model_hash,
                )

        return merge_results()

    def _log_photo(self, photo: LoadedPhoto, batch_size: int) -> None:
        log.debug(
            "%s image=%r status=%s reason=%r quality_score=%s batch_size=%d load_ms=%.1f total_ms=%.1f",
            self.method.name,
            photo.path and redact_path(photo.path),
            photo.status,
            redact_message(photo.reason, [photo.path.parent] if photo.path else []),
            None if photo.quality_score is None else round(photo.quality_score, 3),
            batch_size,
            1e3 * photo.load_seconds,
            1e3 * (time.perf_counter() - photo.start_time),
        )


def _get_path(source: Source) -> Path | None:
    if isinstance(source, Path):  # a copy would be parsed again, under the GIL
        return source
    return Path(source) if isinstance(source, str | os.PathLike) else None


def _select_usable(photos: list[LoadedPhoto]) -> list[LoadedPhoto]:
    return [photo for photo in photos if photo.status == "ok"]


def _merge_batches(batches: Iterable[list[LoadedPhoto]], batch_size: int) -> Iterator[list[LoadedPhoto]]:
    """Join `batches` until `batch_size` photographs are usable: int8 is calibrated only on a full batch."""
    merged: list[LoadedPhoto] = []
    for batch in batches:
        merged += batch
        if len(_select_usable(merged)) >= batch_size or len(merged) >= MAX_MERGED_BATCH_COUNT * batch_size:
            yield merged
            merged = []
    if merged:
        yield merged
