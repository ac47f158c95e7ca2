"""The artery/vein segmenter on PyTorch."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.data.tiling import segment_by_patches
from hrvrl_fast.engines.base import Images, SegmenterEngine
from hrvrl_fast.engines.pytorch.backends import EagerBackend, require_pixels
from hrvrl_fast.engines.pytorch.device_pixels import CropStore, create_crop_store, gather_pixels, resample_pending
from hrvrl_fast.engines.pytorch.gpu_transfer import DeviceArray, upload_pixels
from hrvrl_fast.engines.pytorch.regions import RegionConverter
from hrvrl_fast.engines.pytorch.selection import has_cpu_kernels
from hrvrl_fast.engines.tolerance import find_violation
from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.devices import choose_device, get_native_dtype
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.runtime.fork import create_lock
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize
from hrvrl_fast.runtime.progress import log

if TYPE_CHECKING:
    from hrvrl_fast.engines.pytorch.cpu_segmenter import CpuSegmenter

MIN_CPU_BATCH_SIZE = 8
GPU_BATCH_PIXELS = 18 * 768**2


class TorchSegmenter(SegmenterEngine):
    """Runs the segmenter of `network` in the 16-bit type of `device`, or in fp32 if it has none."""

    _crop_store: CropStore | None = None

    def __init__(self, network: Network, device: str | torch.device = "auto") -> None:
        self.device = choose_device(str(device))
        self.network = network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        assert network.segmenter is not None
        self.spec, self.device_name, self._segmenter = network.spec, str(self.device), network.segmenter
        self._eager = EagerBackend(self.network.encoder, get_native_dtype(self.device))
        self.batch_size = max(MIN_CPU_BATCH_SIZE, torch.get_num_threads())
        self._chunk_size = 1  # of the eager backend: one photograph fills a CPU's cache
        if self.device.type == "cuda":
            self.batch_size = self._chunk_size = max(GPU_BATCH_PIXELS // self.input_size**2, 1)
        self._lock = create_lock()
        if not (self.spec.segmenter and self.spec.segmenter.context):  # patches are cut on the host
            self._crop_store = create_crop_store(self.device)
            self.upload_crop = self._crop_store.upload_crop if self._crop_store else None
        self._gpu_encoders: dict[str, Any] = {}  # by `plan.backend`
        self._get_converter = cache(partial(RegionConverter, self.input_size, device=self.device))

    def run(self, photos: Images, plan: ExecutionPlan | None = None) -> list[np.ndarray]:
        assert self.spec.segmenter is not None
        require_pixels(photos)
        plan = plan or self.plan_job(JobSize(len(photos)))
        with self._lock:
            resample_pending(photos)
            fused = None if plan.backend == "reference" else self._fused_segmenter
            if self.spec.segmenter.context:
                return segment_by_patches(np.asarray(photos), partial(self._segment_arrays, fused or self._eager))
            if fused:
                return fused(np.asarray(photos))
            encoder = self._select_gpu_encoder(plan, photos)
            return [planes for chunk in self._split_batch(photos) for planes in self._segment_arrays(encoder, chunk)]

    def submit_regions(self, photos: Images, size: int, plan: ExecutionPlan) -> DeviceArray | None:
        assert self.spec.segmenter is not None
        if self.device.type == "cpu" or self.spec.segmenter.context:
            return None
        require_pixels(photos)
        with self._lock, torch.inference_mode():
            resample_pending(photos)
            convert_to_bits, encoder = self._get_converter(size), self._select_gpu_encoder(plan, photos)
            chunks = (gather_pixels(chunk, self.device) for chunk in self._split_batch(photos))
            bits = [convert_to_bits(self._segment_tensor(encoder, chunk), chunk) for chunk in chunks]
            return DeviceArray(torch.cat(bits))

    def _split_batch(self, photos: Images) -> list[Images]:
        return [photos[start : start + self._chunk_size] for start in range(0, len(photos), self._chunk_size)]

    def close(self) -> None:
        with self._lock:
            vars(self).pop("_fused_segmenter", None)
            self._gpu_encoders.clear()
            if self._crop_store:
                self._crop_store.evict_squares()

    @cached_property
    def _fused_segmenter(self) -> "CpuSegmenter | None":
        if not has_cpu_kernels(self.device, self._eager.precision):
            return None
        from hrvrl_fast.engines.pytorch.cpu import CpuBackend
        from hrvrl_fast.engines.pytorch.cpu_segmenter import CpuSegmenter

        return CpuSegmenter(CpuBackend(self._eager.folded, self._eager.precision), self._eager.folded, self._segmenter)

    def _select_gpu_encoder(self, plan: ExecutionPlan, photos: Images) -> Any:
        """Return the fp16 kernels if `plan` has them and the first of `photos` is within tolerance, else eager."""
        if self.device.type != "cuda" or plan.backend == "reference" or self._segmenter.context_encoder is not None:
            return self._eager
        if plan.backend not in self._gpu_encoders:
            from hrvrl_fast.engines.pytorch.gpu import create_gpu_backend

            shape = self._chunk_size, self.input_size, self.input_size
            encoder = create_gpu_backend(
                self.network.encoder, "fp16", self.device, shape, replace(plan, cuda_graphs=False)
            )
            actual, expected = (
                {"vessels": self._segment_arrays(backend, photos[:1])}
                for backend in (encoder, EagerBackend(self.network.encoder, torch.float32))
            )
            if violation := find_violation(actual, expected, self.spec, "fp16", "photographs"):
                log.info("Segmenting in eager PyTorch, since in fp16 %s", violation)
            self._gpu_encoders[plan.backend] = self._eager if violation else encoder
        return self._gpu_encoders[plan.backend]

    def _segment_arrays(self, encoder: Any, photos: Images, contexts: np.ndarray | None = None) -> np.ndarray:
        context_pixels = None if contexts is None else upload_pixels(contexts, self.device)
        return self._segment_tensor(encoder, gather_pixels(photos, self.device), context_pixels).cpu().numpy()

    @torch.inference_mode()
    def _segment_tensor(self, encoder: Any, pixels: Tensor, contexts: Tensor | None = None) -> Tensor:
        """Run the decoder in eager PyTorch on the maps of `encoder`: a backend, or a `CpuSegmenter`."""
        dtype, normalize_pixels = (
            getattr(encoder, "dtype", self._eager.dtype),
            partial(region_mask, backend="reference"),
        )
        if encoder is self._eager or self.device.type == "cuda":
            pyramid = encoder.compute_pyramid(self._segmenter.preprocess_pixels(normalize_pixels(pixels)))
        else:
            pyramids = [encoder.compute_pyramid(patch, torch.get_num_threads()) for patch in pixels.numpy()]
            pyramid = [torch.from_numpy(np.concatenate(maps)) for maps in zip(*pyramids, strict=True)]
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return self._segmenter.compute_probabilities(
                pyramid, None if contexts is None else normalize_pixels(contexts)
            )
