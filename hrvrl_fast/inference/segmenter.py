"""`Segmenter`: artery/vein masks of photographs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.data.loading import Framed
from hrvrl_fast.data.masks import restore_labels
from hrvrl_fast.engines import SegmenterEngine, open_segmenter
from hrvrl_fast.inference.inputs import Photos, collect_inputs
from hrvrl_fast.inference.pipeline import LoadedPhoto, Method
from hrvrl_fast.inference.results import Segmentation
from hrvrl_fast.inference.session import Session
from hrvrl_fast.regions import compute_region_bits
from hrvrl_fast.runtime.plan import ExecutionPlan
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.spec import DEFAULT_SEGMENTER, Framing


class Segmenter(Session[SegmenterEngine]):
    """A loaded artery/vein segmenter. It treats photographs, streams and threads as `Screener` does.

    Args:
        model: A model directory with a segmenter, a finished `pretrain` run, an engine directory or a bundled name.
        device: "auto", "cpu", "cuda" or "cuda:N".
        gate: Whether the quality gate scores each photograph, and refuses those that cannot be graded.

    Raises:
        HrvrlError: If `model` cannot be opened or has no segmenter, or `device` is unavailable.
    """

    def __init__(self, model: str | Path = DEFAULT_SEGMENTER, device: str = "auto", gate: bool = True) -> None:
        super().__init__(open_segmenter(model, device), model, device, gate)
        self.framing: tuple[Framing, int] = "disc", self._engine.input_size

    def warm_up(self) -> None:
        """Compile every kernel now, and use the compiled kernels for all later calls, however small."""
        for result in self.segment(self._start_service(None, 1)):
            _ = result.labels

    def segment(self, photos: Photos) -> Iterator[Segmentation]:
        """Yield one `Segmentation` for each of `photos`, in order. `photos` is as for `Screener.predict`."""
        inputs = collect_inputs(photos)
        plan = self.plan_job(inputs.count)

        def segment_batch(photos: list[LoadedPhoto]) -> Iterator[Segmentation]:
            batch = [photo.framed[0] for photo in photos]
            for (pixels, frame), probabilities in zip(batch, self.compute_probabilities(batch, plan), strict=True):
                yield Segmentation(photo=np.asarray(pixels), probabilities=probabilities, frame=frame)

        return self._run_method(inputs, Method("segment", plan, [self.framing], segment_batch, Segmentation))

    def compute_probabilities(self, batch: Sequence[Framed], plan: ExecutionPlan) -> list[np.ndarray]:
        """Return float32 [3, S, S] (artery, vein, vessel) for each photograph of `batch`, which is in `framing`."""
        return self._get_engine().run([framed.pixels for framed in batch], plan)

    def submit_regions(self, batch: Sequence[Sequence[Framed]], framing: Framing, plan: ExecutionPlan) -> Any:
        """Start computing region bits [B, S, S] for `Engine.submit`, on the device if the engine can.

        `batch` holds each photograph in the classifier's `framing`, and then in this segmenter's.
        """
        targets, sources = zip(*batch, strict=True)
        if framing == "disc":
            regions = self._get_engine().submit_regions(
                [source.pixels for source in sources], targets[0].frame.size, plan
            )
            if regions is not None:
                return regions

        def compute_regions(item: tuple[np.ndarray, Framed, Framed]) -> np.ndarray:
            probabilities, source, target = item
            return compute_region_bits(restore_labels(probabilities, source.frame, target.frame, plan.compiled_loading))

        items = zip(self.compute_probabilities(sources, plan), sources, targets, strict=True)
        return list(map_parallel(compute_regions, items))
