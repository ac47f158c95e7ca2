"""The engines of a `build-trt` directory, whose batches run on worker threads and so overlap."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.engines.base import Images, Scores
from hrvrl_fast.engines.exported.engine import ExportedEngine, ExportedSegmenter
from hrvrl_fast.engines.exported.session import REGION_BITS
from hrvrl_fast.engines.tensorrt.runner import SLOT_COUNT
from hrvrl_fast.engines.tensorrt.session import load_session
from hrvrl_fast.runtime.plan import ExecutionPlan, Precision


class PendingRegions(Sequence[np.ndarray]):
    """The region bits [count, size, size] that `future` computes. Reading them waits for it."""

    def __init__(self, future: Future[np.ndarray], count: int) -> None:
        self._future, self._count = future, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._future.result()[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._future.result(), dtype, copy=copy)


class TensorRtEngine(ExportedEngine):
    def __init__(self, directory: Path, device: str = "auto", precision: Precision = "auto") -> None:
        super().__init__(directory, load_session, device, precision)
        self._pool = ThreadPoolExecutor(SLOT_COUNT, "hrvrl-tensorrt")

    def submit(self, photos: Images, regions: Any, subsets: Sequence[int], plan: ExecutionPlan) -> Callable[[], Scores]:
        """Run on a worker thread, so that this batch's copies overlap the inference of the batch before it."""
        return self._pool.submit(super().submit(photos, regions, subsets, plan)).result


class TensorRtSegmenter(ExportedSegmenter):
    def __init__(self, directory: Path, device: str = "auto") -> None:
        super().__init__(directory, load_session, device)
        self._pool = ThreadPoolExecutor(SLOT_COUNT, "hrvrl-tensorrt")

    def submit_regions(self, photos: Images, size: int, plan: ExecutionPlan) -> PendingRegions | None:
        """Download only the region bits, if the plan was built with an output of them at `size`."""
        if self._session.output_shapes.get(REGION_BITS) != (size, size):
            return None

        def compute_regions() -> np.ndarray:
            return self._session.run_batch([np.asarray(photos)], output_names=[REGION_BITS])[REGION_BITS][:, 0]

        return PendingRegions(self._pool.submit(compute_regions), len(photos))
