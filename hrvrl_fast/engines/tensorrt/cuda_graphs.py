"""CUDA graphs by stream capture. pycuda does not wrap this part of the driver API, so it uses NVIDIA's cuda-bindings.

Each function there returns a tuple that starts with a `CUresult`, which is 0 on success.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hrvrl_fast.engines.tensorrt.packages import load_cuda_bindings
from hrvrl_fast.errors import HrvrlError


@dataclass(frozen=True)
class CudaGraph:
    """An executable graph and its stream. Every method needs the stream's CUDA context to be current."""

    driver: Any  # the module cuda.bindings.driver
    stream: Any
    executable: Any

    @classmethod
    def capture_stream(cls, stream_handle: int, enqueue_work: Callable[[], None]) -> "CudaGraph":
        """Record, without running it, what `enqueue_work` enqueues on the stream `stream_handle`.

        Raises:
            HrvrlError: If cuda-bindings is missing, `enqueue_work` raises it, or the capture fails. The stream is then
                out of capture mode and usable.
        """
        driver = load_cuda_bindings()
        # In thread-local mode, the CUDA calls of other threads neither fail nor invalidate this capture.
        stream, mode = driver.CUstream(stream_handle), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _check_status(*driver.cuStreamBeginCapture(stream, mode))
        with ExitStack() as cleanup:
            try:
                enqueue_work()
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
                if not status:
                    cleanup.callback(driver.cuGraphDestroy, graph)  # the executable graph does not need it
            _check_status(status)
            status, executable = driver.cuGraphInstantiate(graph, 0)
            _check_status(status)
        return cls(driver, stream, executable)

    def launch_graph(self) -> None:
        _check_status(*self.driver.cuGraphLaunch(self.executable, self.stream))

    def destroy_graph(self) -> None:
        self.driver.cuGraphExecDestroy(self.executable)


def _check_status(status: Any) -> None:
    if status:
        raise HrvrlError(f"a CUDA graph failed ({status.name})")
