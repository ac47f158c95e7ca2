"""The PyTorch engine: the planned backend for the encoder, then the head in fp32."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hrvrl_fast.engines.base import Engine, Images, Scores
from hrvrl_fast.engines.pytorch.backends import EagerBackend, EncoderBackend, require_pixels
from hrvrl_fast.engines.pytorch.device_pixels import create_crop_store, gather_pixels, resample_pending
from hrvrl_fast.engines.pytorch.gpu_transfer import DeviceArray, upload_pixels
from hrvrl_fast.engines.pytorch.selection import BackendSelector, get_sample_size, require_precision
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.devices import choose_device
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.fork import create_lock
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize, Precision

GPU_CHUNK_SIZE = 64  # network inputs


class TorchEngine(Engine):
    """Runs `network` on `device`, with the int8 calibration at `int8_path` if that file exists.

    Raises `HrvrlError` if the device is absent or lacks `precision`.
    """

    def __init__(
        self,
        network: Network,
        device: str | torch.device = "auto",
        precision: Precision = "auto",
        int8_path: Path | None = None,
    ) -> None:
        self.device = choose_device(str(device))
        require_precision(precision, self.device)
        self.network = network.to(self.device).eval()
        self.spec, self.device_name, self.precision = network.spec, str(self.device), precision
        # On a GPU a batch is two chunks, so that the upload of the second overlaps the computation of the first.
        self._chunk_size = GPU_CHUNK_SIZE if self.device.type == "cuda" else max(16, 2 * torch.get_num_threads())
        self.batch_size = self._chunk_size * (2 if self.device.type == "cuda" else 1)
        self.sample_size = get_sample_size(precision)
        self._int8_path = int8_path
        self._selector: BackendSelector | None = None
        self._description = f"fp32, {EagerBackend.name}"
        self._lock = create_lock()
        # The device rounds a few levels differently, which can move a probability by more than fp32's tolerance.
        self._crop_store = None if precision == "fp32" else create_crop_store(self.device)
        self.upload_crop = self._crop_store.upload_crop if self._crop_store else None

    def run(
        self,
        photos: np.ndarray,
        regions: np.ndarray | None = None,
        subsets: Sequence[int] = (WHOLE,),
        plan: ExecutionPlan | None = None,
    ) -> Scores:
        return self.submit(photos, regions, subsets, plan or self.plan_job(JobSize(len(photos), len(subsets))))()

    def submit(self, photos: Images, regions: Any, subsets: Sequence[int], plan: ExecutionPlan) -> Callable[[], Scores]:
        require_pixels(photos, None if isinstance(regions, DeviceArray) else regions)
        with self._lock, torch.inference_mode():
            resample_pending(photos)
            selector = self._selector = self._selector or BackendSelector(
                self.network, self.device, self._chunk_size, self._int8_path
            )
            backend = selector.select_backend(plan, photos, regions, subsets)
            while (outputs := self._enqueue_batch(backend, photos, regions, subsets)) is None:
                if self._chunk_size == 1:
                    raise HrvrlError(f"{self.device} is out of memory for even one photograph; use --device cpu")
                self._chunk_size //= 2

        def wait_for_scores() -> Scores:
            scores = Scores(*[np.asarray(output) for output in outputs[::-1]][::-1])  # one wait: for the last download
            if not selector.spot_check(backend, plan, photos, regions, subsets, scores.embedding):
                return self.submit(photos, regions, subsets, plan)()
            self._description = f"{backend.precision}, {backend.name}"
            return scores

        return wait_for_scores

    def describe(self) -> str:
        return f"{self.device}, {self._description}"

    def close(self) -> None:
        with self._lock:
            self._selector = None
            if self._crop_store:
                self._crop_store.evict_squares()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def _enqueue_batch(
        self, backend: EncoderBackend, photos: Images, regions: Any, subsets: Sequence[int]
    ) -> list[DeviceArray] | None:
        """Enqueue every chunk and the download of its outputs. Returns None if the device is out of memory."""
        photo_count, chunks = max(self._chunk_size // len(subsets), 1), []
        try:
            for rows in (slice(start, start + photo_count) for start in range(0, len(photos), photo_count)):
                pixels, bits = gather_pixels(photos[rows], self.device), None
                if regions is not None:
                    is_on_device = isinstance(regions, DeviceArray)
                    bits = regions.tensor[rows] if is_on_device else upload_pixels(regions[rows], self.device)
                for first in range(0, len(subsets), self._chunk_size):
                    feature_map = backend(pixels, bits, subsets[first : first + self._chunk_size])
                    chunks.append(self.network.compute_scores(feature_map))
            outputs = (torch.cat(parts) for parts in zip(*chunks, strict=True))
            return [DeviceArray(output.unflatten(0, (len(photos), len(subsets)))) for output in outputs]
        except torch.OutOfMemoryError:
            return None
