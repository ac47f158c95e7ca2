"""What `Screener` and `Segmenter` share: an open engine and quality gate, job planning, warm-up and closing."""

import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from hrvrl_fast.data.decoding import Source
from hrvrl_fast.engines.base import BaseEngine
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.inputs import Inputs, WarmUpPhotos
from hrvrl_fast.inference.model_identity import compute_model_hash, get_model_name
from hrvrl_fast.inference.pipeline import Method, Pipeline
from hrvrl_fast.inference.quality import QualityGate
from hrvrl_fast.inference.results import Result
from hrvrl_fast.runtime.batching import DynamicBatcher
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize
from hrvrl_fast.spec import locate_model

PHANTOM_SIZE = 768


class Session[EngineType: BaseEngine]:
    def __init__(self, engine: EngineType, model: str | Path, device: str, gate: bool) -> None:
        self._engine, self._batcher, self._process_id = engine, DynamicBatcher(), os.getpid()
        self._is_service = self._is_closed = False
        try:
            directory = locate_model(model)
            self.model_name, self.model_hash = get_model_name(directory), compute_model_hash(directory, engine)
            self._gate = QualityGate(model, device, engine.precision) if gate else None
        except BaseException:
            engine.close()
            raise

    def plan_job(self, photo_count: int | None, subset_count: int = 1) -> ExecutionPlan:
        """Plan a job of `photo_count` photographs (None if unbounded). After `warm_up`, every job is unbounded."""
        return self._engine.plan_job(JobSize(None if self._is_service else photo_count, subset_count))

    def _start_service(self, photos: Sequence[Source] | None, drawing_count: int) -> WarmUpPhotos:
        """Make all later jobs unbounded, and return `photos`, or `drawing_count` drawings, to warm up on."""
        self._is_service = True
        if find_spec("pydicom"):  # the GPU check runs without it
            import_module("hrvrl_fast.data.dicom")  # otherwise the first DICOM request waits for pydicom
        drawings = (draw_phantom(seed, PHANTOM_SIZE)[0] for seed in range(drawing_count))
        return WarmUpPhotos(drawings if photos is None else photos)

    def _run_method[Output: Result](self, inputs: Inputs, method: Method[Output]) -> Iterator[Output]:
        gate_plan = self._gate.plan_job(None if self._is_service else inputs.count) if self._gate else None
        pipeline = Pipeline(
            inputs,
            method,
            self._get_engine,
            self._engine.upload_crop,
            self._gate,
            gate_plan,
            self.model_name,
            self.model_hash,
        )
        return pipeline.run(self._batcher)

    def _get_engine(self) -> EngineType:
        if self._is_closed:
            raise HrvrlError(f"this {type(self).__name__} is closed")
        if self._engine.device_name != "cpu" and os.getpid() != self._process_id:
            raise HrvrlError(
                f"CUDA does not survive a fork; create the {type(self).__name__} in each worker process and none "
                'before the fork, or use the "spawn" start method'
            )
        return self._engine

    def close(self) -> None:
        """Release the device's memory. Later calls raise `HrvrlError`."""
        self._is_closed = True
        self._engine.close()
        if self._gate:
            self._gate.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
