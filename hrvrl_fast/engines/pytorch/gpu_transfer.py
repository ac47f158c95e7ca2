"""Asynchronous copies between the host and a GPU, through pinned memory. On a CPU they are no-ops."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


@functools.cache
def get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_upload(staged: Tensor, device: torch.device) -> Tensor:
    """Enqueue the copy of the pinned tensor `staged` on the copy stream. Its user must call `join_uploads` first."""
    # PyTorch pools pinned buffers, and reuses one only after the copy that reads it has finished.
    with torch.cuda.stream(get_copy_stream(device)):
        return staged.to(device, non_blocking=True)


def join_uploads(tensors: Sequence[Tensor]) -> None:
    """Make the current stream, but not the host, wait for `tensors` from `start_upload`."""
    if (device := tensors[0].device).type == "cuda":
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(get_copy_stream(device))
        for tensor in tensors:
            tensor.record_stream(compute_stream)  # otherwise the next copy could reuse its memory while kernels read it


def upload_pixels(images: np.ndarray | Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack uint8 `images` into a tensor that the current stream may use, without waiting for the copy or the GPU."""
    if device.type != "cuda":
        return torch.from_numpy(np.require(images, requirements=["C", "W"]))
    staged = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=True)
    for row, image in zip(staged, images, strict=True):
        row.copy_(torch.from_numpy(np.require(image, requirements=["C", "W"])))  # on all cores, unlike NumPy
    join_uploads([tensor := start_upload(staged, device)])
    return tensor


def upload_table(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy the small float64 array `values` on the current stream. A copy from pageable memory could wait for it."""
    staged = torch.empty(values.shape, dtype=torch.float64, pin_memory=device.type == "cuda")
    np.copyto(staged.numpy(), values)
    return staged.to(device, non_blocking=True)


class DeviceArray:
    """A `tensor` whose download has been enqueued. `np.asarray` waits for that download, but not for later work."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._host, self._event = tensor, tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._event is None:
            return np.array(self._host.numpy(), dtype, copy=copy)
        self._event.synchronize()
        return np.array(self._host.numpy(), dtype)  # a copy, so that a caller's results hold no pinned memory
