"""The interface of every engine. Inputs and outputs are NumPy arrays, and calls are thread-safe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hrvrl_fast.data.crops import CropUploader
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize, Precision, create_plan
from hrvrl_fast.spec import ModelSpec

Images = np.ndarray | Sequence[np.ndarray]  # a batch, stacked or not; a list may hold the lazy arrays of `upload_crop`


@dataclass(frozen=True)
class Scores:
    """Float32 outputs for B photographs in S subsets. A model with no classifier has K = 0."""

    logits: np.ndarray  # [B, S, K], before the temperature
    embedding: np.ndarray  # [B, S, D], the mean of the last feature map
    maps: np.ndarray  # [B, S, K, h, w], each output's Grad-CAM before its ReLU, unscaled; rectified in format version 1


class BaseEngine(ABC):
    spec: ModelSpec
    device_name: str = "cuda"
    precision: Precision = "auto"  # as requested
    batch_size: int = 1  # network inputs (photographs x subsets) that saturate the device; `run` takes any number
    sample_size: int = 1  # photographs that the first batch should hold, for the tolerance check
    upload_crop: CropUploader | None = None  # for `load_framings`, if the engine resamples on its device

    @property
    def input_size(self) -> int:
        return self.spec.input_size

    def plan_job(self, job: JobSize) -> ExecutionPlan:
        """Return the plan to pass to each `run` of `job`."""
        batch_size = max(self.batch_size // job.subset_count, self.sample_size)
        return create_plan(job, self.spec.size, self.input_size, self.device_name, self.precision, batch_size)

    def close(self) -> None:  # noqa: B027
        """Release the device's memory."""


class Engine(BaseEngine):
    """Runs an encoder, and its classifier if it has one."""

    @abstractmethod
    def run(
        self,
        photos: np.ndarray,
        regions: np.ndarray | None = None,
        subsets: Sequence[int] = (WHOLE,),
        plan: ExecutionPlan | None = None,
    ) -> Scores:
        """Score framed `photos` (uint8 [B, H, W, 3]) in each of `subsets` of their `regions` (uint8 [B, H, W]).

        Without a `plan`, this call is planned as a job of its own.
        """

    def submit(self, photos: Images, regions: Any, subsets: Sequence[int], plan: ExecutionPlan) -> Callable[[], Scores]:
        """Start `run`, and return the function that waits for its scores, so that the next batch can overlap it.

        `regions` may also be what `SegmenterEngine.submit_regions` returned.
        """
        return lambda: self.run(np.asarray(photos), None if regions is None else np.asarray(regions), subsets, plan)

    @abstractmethod
    def describe(self) -> str:
        """Return the device, precision and backend of the latest call."""


class SegmenterEngine(BaseEngine):
    """Runs an artery/vein segmenter."""

    @property
    def input_size(self) -> int:
        assert self.spec.segmenter is not None
        return self.spec.segmenter.fundus_width

    @abstractmethod
    def run(self, photos: Images, plan: ExecutionPlan | None = None) -> list[np.ndarray]:
        """Return the probabilities of artery, vein and vessel (float32 [3, H, W]) for each of `photos`.

        `photos` is uint8 [B, H, W, 3] in the `disc` framing at `input_size`. `plan` is as for `Engine.run`.
        """

    def submit_regions(self, photos: Images, size: int, plan: ExecutionPlan) -> Any:
        """Start computing the region bits of `photos` in the `disc` framing at `size`, and keep them on the device.

        Returns an object that `np.asarray` converts to uint8 [B, size, size], or None if the host must compute them.
        """
        return None
