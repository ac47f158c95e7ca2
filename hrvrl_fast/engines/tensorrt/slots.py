"""The pinned buffers and asynchronous copies that move one chunk to the GPU and back."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hrvrl_fast.engines.exported.session import PHOTOS, Arrays, Shapes, get_output_dtype
from hrvrl_fast.engines.tensorrt.batching import Chunk
from hrvrl_fast.engines.tensorrt.masking import MaskJob, MaskKernel
from hrvrl_fast.regions import WHOLE, mask_subsets

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: no implicit synchronisation with the default stream, which PyTorch uses


class _Buffer:
    """An array in pinned host memory, and a device allocation of the same size."""

    def __init__(self, cuda: Any, shape: tuple[int, ...], dtype: type) -> None:
        self.host = cuda.pagelocked_empty(shape, dtype)
        self.device = cuda.mem_alloc(self.host.nbytes)


class Slot:
    """The buffers, stream and events for one chunk of up to `capacity` inputs. `kernel` masks on the GPU, if given.

    A chunk passes through `upload_inputs`, an inference that waits for `inputs_ready` and then records `outputs_ready`,
    `download_outputs` and `collect_results`. Only the last of these blocks.
    """

    def __init__(self, cuda: Any, inputs: Shapes, outputs: Shapes, capacity: int, kernel: MaskKernel | None) -> None:
        self.cuda, self.kernel = cuda, kernel
        self.stream = cuda.Stream(NON_BLOCKING)
        self.inputs_ready, self.outputs_ready = (cuda.Event(cuda.event_flags.DISABLE_TIMING) for _ in range(2))
        self.inputs = {name: _Buffer(cuda, (capacity, *shape), np.uint8) for name, shape in inputs.items()}
        self.outputs = {
            name: _Buffer(cuda, (capacity, *shape), get_output_dtype(name)) for name, shape in outputs.items()
        }
        if kernel:
            self.unmasked = _Buffer(cuda, (capacity, *inputs[PHOTOS]), np.uint8)
            self.regions = _Buffer(cuda, (capacity, *inputs[PHOTOS][:2]), np.uint8)

    def _upload_array(self, buffer: _Buffer, values: np.ndarray) -> int:
        buffer.host[: len(values)] = values
        self.cuda.memcpy_htod_async(buffer.device, buffer.host[: len(values)], self.stream)
        return int(buffer.device)

    def upload_inputs(self, inputs: Sequence[np.ndarray], regions: np.ndarray | None, subsets: Sequence[int]) -> None:
        photos, target = inputs[0], self.inputs[PHOTOS]
        if tuple(subsets) == (WHOLE,):
            self._upload_array(target, photos)
        elif self.kernel and regions is not None:
            sources = self._upload_array(self.unmasked, photos), self._upload_array(self.regions, regions)
            job = MaskJob.from_addresses(*sources, int(target.device), regions.shape, subsets)
            self.kernel.launch_job(job, self.stream.handle)
        else:
            self._upload_array(target, mask_subsets(photos, regions, subsets).reshape(-1, *photos.shape[1:]))
        for buffer, values in zip(list(self.inputs.values())[1:], inputs[1:], strict=True):
            self._upload_array(buffer, values)
        self.inputs_ready.record(self.stream)

    def download_outputs(self, input_count: int, output_names: Iterable[str]) -> None:
        self.stream.wait_for_event(self.outputs_ready)
        for buffer in (self.outputs[name] for name in output_names):
            self.cuda.memcpy_dtoh_async(buffer.host[:input_count], buffer.device, self.stream)

    def collect_results(self, results: Arrays, chunk: Chunk) -> None:
        """Wait for the download, and copy the outputs into `results[name][chunk]`."""
        self.stream.synchronize()
        for name, values in results.items():
            target, buffer = values[chunk], self.outputs[name]
            target[...] = buffer.host[: len(target) * target.shape[1]].reshape(target.shape)
