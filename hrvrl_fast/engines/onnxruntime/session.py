"""Running a graph on ONNX Runtime's CPU provider, one input at a time, whose activations then stay in the cache.

Many inputs run concurrently on a single-threaded session, one on each core, which needs no synchronisation within an
operator. A few inputs run in turn on a second session whose operators use every core, for the lowest latency.
"""

import importlib
import itertools
import os
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from hrvrl_fast.engines.exported.directory import ONNXRUNTIME, BuildInfo
from hrvrl_fast.engines.exported.session import Arrays, GraphSession
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import WHOLE, mask_subsets
from hrvrl_fast.runtime.fork import create_lock
from hrvrl_fast.runtime.threads import get_worker_count, map_parallel

ERROR_SEVERITY = 3  # of ONNX Runtime's log

_open_sessions: "weakref.WeakSet[OnnxSession]" = weakref.WeakSet()


def load_onnxruntime() -> Any:
    """Import and return `onnxruntime` with its telemetry disabled. Raises `HrvrlError` if it is not installed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library initialises
    try:
        onnxruntime = importlib.import_module(ONNXRUNTIME)
    except ImportError as error:
        raise HrvrlError(f"onnxruntime cannot be imported ({error}); run `pip install onnxruntime`") from error
    onnxruntime.disable_telemetry_events()  # for a program that imported it earlier
    return onnxruntime


def load_session(build: BuildInfo, graph: bytes, device: str = "auto", needs_masking: bool = False) -> "OnnxSession":
    """Load the serialized `graph`. Raises `HrvrlError` if `device` is not the CPU, or the graph cannot be loaded."""
    if device not in ("auto", "cpu"):
        raise HrvrlError(f"an exported directory runs on auto or cpu, not {device!r}; for a GPU, use `build-trt`")
    return OnnxSession(graph, build.precision)


class OnnxSession(GraphSession):
    """The serialized ONNX `graph`, whose matrix products are in `precision`. It remains usable after a fork."""

    device_name = "cpu"

    def __init__(self, graph: bytes, precision: str) -> None:
        self._runtime, self._graph, self._lock = load_onnxruntime(), graph, create_lock()
        self._sessions: dict[int, Any] = {}  # by thread count
        self._is_closed, self.batch_sizes, self.capacity = False, [1], get_worker_count()
        self.description = f"cpu, {precision}, {ONNXRUNTIME} {self._runtime.__version__}"
        _open_sessions.add(self)
        session = self._get_session(self.capacity)
        self.input_shapes, self.output_shapes = (
            {tensor.name: tuple(tensor.shape[1:]) for tensor in tensors}
            for tensors in (session.get_inputs(), session.get_outputs())
        )

    def _get_session(self, thread_count: int) -> Any:
        if session := self._sessions.get(thread_count):
            return session
        options = self._runtime.SessionOptions()
        options.log_severity_level = ERROR_SEVERITY
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_ENABLE_ALL  # blocked convolutions
        options.add_free_dimension_override_by_name("batch", 1)  # static shapes fold, and MatMul and Add fuse into Gemm
        options.intra_op_num_threads = thread_count  # the default counts all of the machine's cores, and pins to them
        options.add_session_config_entry("session.force_spinning_stop", "1")  # spin only between a run's operators
        try:
            session = self._runtime.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exception types have no other common base
            cause, version = " ".join(str(error).split()), self._runtime.__version__
            raise HrvrlError(f"onnxruntime {version} could not load the graph ({cause}); upgrade it") from error
        self._sessions[thread_count] = session
        return session

    def _fill_results(
        self, results: Arrays, inputs: Sequence[np.ndarray], regions: np.ndarray | None, subsets: Sequence[int]
    ) -> None:
        def run_input(index: tuple[int, int]) -> None:
            rows, subset = slice(index[0], index[0] + 1), subsets[index[1]]
            photo, *others = (values[rows] for values in inputs)
            if subset != WHOLE:
                photo = mask_subsets(photo, None if regions is None else regions[rows], [subset])[0]
            outputs = session.run(list(results), dict(zip(self.input_shapes, (photo, *others), strict=True)))
            for target, output in zip(results.values(), outputs, strict=True):
                target[index] = output[0]

        indices = list(itertools.product(range(len(inputs[0])), range(len(subsets))))
        is_concurrent = 2 * len(indices) > self.capacity > 1
        with self._lock:  # one call already uses every core
            if self._is_closed:
                raise HrvrlError("this engine is closed; open it again")
            session = self._get_session(1 if is_concurrent else self.capacity)
            deque((map_parallel if is_concurrent else map)(run_input, indices), maxlen=0)  # type: ignore[operator]

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._graph = True, b""
            self._sessions.clear()


def _stop_thread_pools() -> None:
    """A forked child would wait for ever for a session's threads. Each process makes a new session when needed."""
    for session in _open_sessions:
        session._sessions.pop(session.capacity, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_thread_pools)
