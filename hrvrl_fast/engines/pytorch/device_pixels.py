"""A model's inputs that are resampled on the device, and reach the host only if they are read.

A loading worker uploads a photograph's crop. The first engine that receives one of its squares resamples all of them,
for the whole batch, and the crop is freed.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.data.crops import CropLayout
from hrvrl_fast.engines.base import Images
from hrvrl_fast.engines.pytorch.gpu_transfer import get_copy_stream, join_uploads, start_upload, upload_pixels
from hrvrl_fast.engines.pytorch.resampling import resample_crops
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.fork import create_lock

MIN_GPU_MEMORY = 7e9  # bytes. The crops of two batches take about 2 GB, and resampling them 1 GB.
MAX_RESIDENT_PHOTO_COUNT = 512  # more than the batches in flight


class _Crop(NamedTuple):
    tensor: Tensor
    layout: CropLayout
    squares: list["DevicePixels"]


class DevicePixels:
    """RGB uint8 [size, size, 3] in `store`. `np.asarray` downloads them, and a pickle or a copy is an array."""

    __slots__ = ("__weakref__", "array", "crop", "event", "shape", "store", "tensor")
    dtype = np.dtype(np.uint8)

    def __init__(self, store: "CropStore", crop: _Crop, size: int) -> None:
        self.store, self.shape = store, (size, size, 3)
        self.crop: _Crop | None = crop  # until it is resampled
        self.tensor: Tensor | None = None  # from then until it is evicted
        self.event: Any = None  # on a GPU, the end of the resampling
        self.array: np.ndarray | None = None  # once it is read or evicted

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        resample_pending([self])
        return np.array(self.download_pixels(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (np.asarray(self),)

    def download_pixels(self) -> np.ndarray:
        """Return the resampled pixels. The copy stream does not wait for the batches that were submitted since."""
        tensor = self.tensor  # read first, because another thread may evict it
        if self.array is None:
            assert tensor is not None
            if tensor.is_cuda:
                self.event.synchronize()
                with torch.cuda.stream(get_copy_stream(tensor.device)):
                    self.array = tensor.cpu().numpy()
            else:
                self.array = tensor.numpy().copy()
        return self.array


class CropStore:
    """Uploads crops to `device` and resamples them.

    Results that a caller keeps would fill the device's memory, so older squares that are still in use are downloaded.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._lock = device, create_lock()
        self._resident: deque[list[weakref.ref[DevicePixels]]] = deque()  # for each photograph, oldest first

    def upload_crop(self, pixels: np.ndarray, layout: CropLayout) -> list[DevicePixels] | None:
        """Start the upload of `pixels`, and return the squares of `layout`.

        Returns None if the device fails or is out of memory, which must not make the photograph unreadable. A lasting
        failure recurs when the batch is submitted.
        """
        try:
            crop = _Crop(self._start_upload(pixels), layout, [])
        except RuntimeError:
            return None
        crop.squares.extend([DevicePixels(self, crop, frame.size) for frame, _ in layout.frames])
        return crop.squares

    def resample_squares(self, squares: Sequence[DevicePixels]) -> None:
        """Enqueue the resampling of the crops of `squares`, which have the same framings."""
        with self._lock, torch.inference_mode():
            if not (crops := list({id(square.crop): square.crop for square in squares if square.crop}.values())):
                return
            self._evict_squares(MAX_RESIDENT_PHOTO_COUNT)
            tensors, layouts, targets = zip(*crops, strict=True)
            join_uploads(tensors)
            outputs = self._resample_crops(tensors, layouts)
            event = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            for photo_squares, *photo_outputs in zip(targets, *outputs, strict=True):
                for square, output in zip(photo_squares, photo_outputs, strict=True):
                    square.tensor, square.event, square.crop = output, event, None
                self._resident.append(list(map(weakref.ref, photo_squares)))

    def evict_squares(self) -> None:
        """Download every resampled square that is still in use, and free its device memory."""
        with self._lock:
            self._evict_squares(0)

    def _start_upload(self, pixels: np.ndarray) -> Tensor:
        on_gpu = self.device.type == "cuda"
        staged = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=on_gpu)
        np.copyto(staged.numpy(), pixels)
        return start_upload(staged, self.device) if on_gpu else staged

    def _evict_squares(self, remaining_photo_count: int) -> None:
        while len(self._resident) > remaining_photo_count:
            for reference in self._resident.popleft():
                if (square := reference()) is not None:
                    square.download_pixels()
                    square.tensor = None

    def _resample_crops(self, tensors: Sequence[Tensor], layouts: Sequence[CropLayout]) -> list[list[Tensor]]:
        with suppress(torch.OutOfMemoryError):
            return resample_crops(tensors, layouts)
        try:
            return resample_crops(tensors, layouts, max_chunk_pixels=0)
        except torch.OutOfMemoryError as error:
            raise HrvrlError(f"{self.device} is out of memory for even one photograph; use --device cpu") from error


def create_crop_store(device: torch.device) -> CropStore | None:
    """Return a store for `device` if it is a GPU with enough memory. Otherwise the loading workers resample."""
    is_suitable = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= MIN_GPU_MEMORY
    return CropStore(device) if is_suitable else None


def resample_pending(images: Images | Sequence[DevicePixels]) -> None:
    """Enqueue the resampling of the `DevicePixels` among `images`, which one job loaded, as one batch."""
    if pending := [image for image in images if isinstance(image, DevicePixels) and image.crop]:
        pending[0].store.resample_squares(pending)


def gather_pixels(images: Images, device: torch.device) -> Tensor:
    """Stack `images` on `device`, uploading those that are not there. Call `resample_pending` first."""
    tensors = [
        image.tensor if isinstance(image, DevicePixels) and image.store.device == device else None for image in images
    ]
    if all(tensor is None for tensor in tensors):
        return upload_pixels(images, device)
    pairs = zip(tensors, images, strict=True)
    return torch.stack([upload_pixels([image], device)[0] if tensor is None else tensor for tensor, image in pairs])
