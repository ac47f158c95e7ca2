"""Running a plan with pycuda, double-buffered.

A call is split into chunks, and each chunk takes one of two slots. A slot has pinned buffers and a stream for its
copies and masking, and all inference shares a third stream. One chunk's copies thus overlap another chunk's inference,
whether that chunk belongs to the same call or to a call from another thread:

    slot 0    upload, mask ..................... download, upload, mask ...
    compute                chunk 0 ............. chunk 1 ................ chunk 2
    slot 1                 upload, mask ................................. download, upload, mask ...
"""

import threading
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hrvrl_fast.engines.exported.directory import REBUILD_HINT, RTX, BuildInfo
from hrvrl_fast.engines.exported.session import Arrays, GraphSession
from hrvrl_fast.engines.tensorrt.batching import Chunk, split_into_chunks
from hrvrl_fast.engines.tensorrt.masking import MaskKernel
from hrvrl_fast.engines.tensorrt.packages import Gpu, Library, find_gpu, load_library
from hrvrl_fast.engines.tensorrt.runner import SLOT_COUNT, Runner
from hrvrl_fast.errors import HrvrlError


def load_session(build: BuildInfo, plan: bytes, device: str, needs_masking: bool) -> "Session":
    """Load `plan` on `device`. Raises `HrvrlError` if the installed package or the GPU does not match `build`."""
    library, gpu = load_library(build.package, build.version), find_gpu(device)
    if gpu.target != build.target:
        raise HrvrlError(f"built for {build.target}, but {gpu.name} is {gpu.target}; {REBUILD_HINT} on it")
    if build.gpu not in (None, gpu.name):  # its kernels were chosen for that model's multiprocessors and caches
        fix = f"{REBUILD_HINT} on it, or with --package {RTX} for every {gpu.target} GPU"
        raise HrvrlError(f"built for the GPU model {build.gpu}, but this one is {gpu.name}; {fix}")
    return Session(build, plan, library, gpu, needs_masking)


class Session(GraphSession):
    """The serialized engine `plan` of `build`, loaded by `library` on `gpu`.

    With `needs_masking`, it loads the CUDA masking kernel if that can run. Otherwise the host does any masking.
    """

    device_name, slot_count = "cuda", SLOT_COUNT

    def __init__(self, build: BuildInfo, plan: bytes, library: Library, gpu: Gpu, needs_masking: bool) -> None:
        self._gpu, self._runner = gpu, Runner()
        self._finalizer = weakref.finalize(self, self._runner.release_resources, gpu)
        with gpu.activate_context():
            kernel = _load_mask_kernel() if needs_masking else None
            try:
                self._runner.load_plan(plan, library, gpu.cuda, kernel)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # their locals would outlive the current context
                self._finalizer()
                raise
        runtime, masking_device = f"{build.package} {build.version}", "GPU" if kernel else "host"
        details = f"{self._runner.graph_status}, masking on the {masking_device}"
        self.description = f"{gpu.name}, {build.precision}, {runtime}, {details}"
        self.input_shapes, self.output_shapes = self._runner.inputs, self._runner.outputs
        self.batch_sizes, self.capacity = self._runner.batch_sizes, self._runner.batch_sizes[-1]
        # First in, first out, so that consecutive calls use different slots. The self-check relies on that.
        self._free_slots, self._condition, self._is_closed = deque(range(SLOT_COUNT)), threading.Condition(), False

    def _fill_results(
        self, results: Arrays, inputs: Sequence[np.ndarray], regions: np.ndarray | None, subsets: Sequence[int]
    ) -> None:
        runner, pending = self._runner, deque[tuple[int, Chunk]]()  # the slots that this call holds, oldest first

        def collect_oldest_chunk() -> None:
            slot_index, chunk = pending[0]
            runner.slots[slot_index].collect_results(results, chunk)
            self._release_slot(pending.popleft()[0])

        with self._gpu.activate_context():
            try:
                for chunk in split_into_chunks(len(inputs[0]), len(subsets), self.capacity):
                    # A call that waited while it held a slot could deadlock with another such call.
                    while (slot_index := self._acquire_slot(should_wait=not pending)) is None:
                        collect_oldest_chunk()
                    pending.append((slot_index, chunk))
                    chunk_inputs, chunk_subsets = [values[chunk[0]] for values in inputs], subsets[chunk[1]]
                    chunk_regions = None if regions is None else regions[chunk[0]]
                    runner.slots[slot_index].upload_inputs(chunk_inputs, chunk_regions, chunk_subsets)
                    runner.enqueue_inference(slot_index, len(chunk_inputs[0]) * len(chunk_subsets), results)
                while pending:
                    collect_oldest_chunk()
            finally:
                for slot_index, _ in pending:  # after an error, no work may stay in flight on a free slot's buffers
                    with suppress(self._gpu.cuda.Error):
                        runner.compute_stream.synchronize()
                        runner.slots[slot_index].stream.synchronize()
                    self._release_slot(slot_index)

    def _acquire_slot(self, should_wait: bool) -> int | None:
        """Return the index of a free slot, or None if there is none and `should_wait` is false."""
        with self._condition:
            self._condition.wait_for(lambda: self._free_slots or self._is_closed or not should_wait)
            if self._is_closed:
                raise HrvrlError("this engine is closed; open it again")
            return self._free_slots.popleft() if self._free_slots else None

    def _release_slot(self, slot_index: int) -> None:
        with self._condition:
            self._free_slots.append(slot_index)
            self._condition.notify_all()

    def close(self) -> None:
        """Wait for the chunks in flight, and free the device's memory. A call with chunks left raises `HrvrlError`."""
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: len(self._free_slots) == SLOT_COUNT)
            self._finalizer()


def _load_mask_kernel() -> MaskKernel | None:
    with suppress(HrvrlError):  # `doctor` reports the cause
        kernel = MaskKernel()
        kernel.check_device()
        return kernel
    return None
