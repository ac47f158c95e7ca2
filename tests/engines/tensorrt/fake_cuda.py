"""The members of the doubles of `pycuda.driver` and `cuda.bindings.driver`."""

import enum
import functools
import weakref
from types import SimpleNamespace

import numpy as np

CUresult = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": 901})


class CudaError(Exception):
    pass


class CudaMemoryError(CudaError):
    pass


def create_pycuda_members(gpu):
    class Allocation:
        def __init__(self, size):
            gpu.require_context()
            if size > gpu.free_bytes:
                raise CudaMemoryError("cuMemAlloc failed: out of memory")
            self.bytes = np.full(size, 0xFF, np.uint8)  # NaN, as floats
            gpu.device_memory[int(self)] = self
            weakref.finalize(self, gpu.record_free)

        def __int__(self):
            return self.bytes.ctypes.data

    class Stream:
        def __init__(self, flags):
            gpu.require_context()
            self.handle, self.tasks, self.completed_count = next(gpu.handles), [], 0
            self.captured_tasks = None  # a list during a capture
            gpu.streams[self.handle] = self

        def enqueue_task(self, task):
            gpu.require_context()
            (self.tasks if self.captured_tasks is None else self.captured_tasks).append(task)

        def run_until(self, task_count):
            while self.completed_count < task_count:
                task, self.tasks[self.completed_count] = self.tasks[self.completed_count], None
                self.completed_count += 1
                task()

        def synchronize(self):
            assert self.captured_tasks is None, "a capturing stream cannot be synchronised"
            with gpu.execution_lock:
                self.run_until(len(self.tasks))

        def wait_for_event(self, event):
            stream, task_count = event.position
            self.enqueue_task(lambda: stream.run_until(task_count))

    class Event:
        def __init__(self, flags):
            gpu.require_context()

        def record(self, stream):
            self.position = stream, len(stream.tasks)

    class Device:
        count = staticmethod(lambda: 1)

        def __init__(self, index):
            self.name, self.compute_capability = lambda: gpu.name, lambda: gpu.capability

        def retain_primary_context(self):
            return SimpleNamespace(push=lambda: gpu.change_context_depth(1), pop=lambda: gpu.change_context_depth(-1))

    def init():
        if not gpu.has_driver:
            raise CudaError("cuInit failed: no CUDA-capable device is detected")

    def pagelocked_empty(shape, dtype):
        gpu.require_context()
        array = np.zeros(shape, dtype)
        gpu.pinned_memory[array.ctypes.data] = array
        return array

    def copy_async(host, address, stream, is_upload):
        assert host.ctypes.data in gpu.pinned_memory and host.flags.c_contiguous, "not pinned memory"
        device = gpu.view_memory(address, host.shape, host.dtype)
        gpu.operations.append("upload" if is_upload else "download")
        stream.enqueue_task(lambda: np.copyto(device, host) if is_upload else np.copyto(host, device))

    return {
        "init": init,
        "Error": CudaError,
        "MemoryError": CudaMemoryError,
        "Device": Device,
        "Stream": Stream,
        "Event": Event,
        "event_flags": SimpleNamespace(DISABLE_TIMING=2),
        "mem_alloc": Allocation,
        "pagelocked_empty": pagelocked_empty,
        "memcpy_htod_async": lambda address, host, stream: copy_async(host, address, stream, True),
        "memcpy_dtoh_async": lambda host, address, stream: copy_async(host, address, stream, False),
    }


def create_bindings_members(gpu):
    """A graph is the list of tasks that its stream captured. Every function returns (status, *outputs)."""

    def return_status(call, *outputs):
        gpu.require_context()
        if call in gpu.failing_calls:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, *(None for _ in outputs)
        return CUresult.CUDA_SUCCESS, *outputs

    def register_graph(call, tasks):
        status, handle = return_status(call, next(gpu.handles))
        if not status:
            gpu.graphs[handle] = tasks
        return status, handle

    def begin_capture(stream, mode):
        if "begin_capture" not in gpu.failing_calls:
            gpu.streams[stream].captured_tasks = []
        return return_status("begin_capture")

    def end_capture(stream):
        tasks, gpu.streams[stream].captured_tasks = gpu.streams[stream].captured_tasks, None
        return register_graph("end_capture", tasks)

    def launch_graph(executable, stream):
        for task in gpu.graphs[executable] * ("launch" not in gpu.failing_calls):
            gpu.streams[stream].enqueue_task(functools.partial(task, is_replay=True))
        return return_status("launch")

    def destroy_graph(graph):
        del gpu.graphs[graph]
        return return_status("destroy")

    return {
        "CUresult": CUresult,
        "CUstream": lambda handle: handle,
        "CUstreamCaptureMode": SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1),
        "cuStreamBeginCapture": begin_capture,
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda graph, flags: register_graph("instantiate", gpu.graphs[graph]),
        "cuGraphLaunch": launch_graph,
        "cuGraphDestroy": destroy_graph,
        "cuGraphExecDestroy": destroy_graph,
    }
