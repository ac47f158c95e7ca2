"""A test double of pycuda, cuda-bindings and TensorRT. It verifies the runner's logic, and nothing about a real GPU.

"Device" memory is host memory, and an "engine" is its ONNX graph under ONNX Runtime. It enforces the documented rules
that the runner relies on: a current context in the calling thread, pinned buffers for asynchronous copies, shapes
within the profile, large enough buffers, and one run before a capture. A CUDA graph keeps the shapes and addresses of
its capture. Streams run as late as they may, so a missing wait gives a wrong result.
"""

import ctypes
import itertools
import threading
import weakref
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import numpy as np

from tests.engines.tensorrt.fake_cuda import create_bindings_members, create_pycuda_members
from tests.engines.tensorrt.fake_tensorrt import create_tensorrt_members


class FakeGpu:
    """A simulated GPU. Tests inject faults through its attributes, and read its records."""

    def __init__(self):
        self.name, self.graphs, self.execution_lock = "Test double", {}, threading.Lock()
        self.capability, self.version, self.has_driver, self.free_bytes = (8, 9), "11.0.0", True, 2**32
        self.corrupt_output = lambda name, values, details: values  # returns the output `name` of an execution
        self.failing_calls = set()  # names of the calls that report failure
        self.executions, self.operations, self.deserialized_caches = [], [], []
        self.device_memory, self.pinned_memory = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.streams, self.unsafe_free_count = weakref.WeakValueDictionary(), 0
        self.thread_state, self.handles = threading.local(), itertools.count(1)

    @property
    def context_depth(self):
        return getattr(self.thread_state, "context_depth", 0)

    def change_context_depth(self, step):
        self.thread_state.context_depth = self.context_depth + step

    def require_context(self):
        assert self.context_depth > 0, "no context is current in this thread"

    def record_free(self):
        self.unsafe_free_count += self.context_depth == 0

    def view_memory(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert size <= self.device_memory[int(address)].bytes.nbytes, "the device buffer is too small"
        return np.frombuffer((ctypes.c_uint8 * size).from_address(int(address)), dtype).reshape(shape)

    def create_modules(self, package="tensorrt"):
        """Return entries for `sys.modules`."""
        driver = _create_module("pycuda.driver", create_pycuda_members(self))
        trt = _create_module(package, create_tensorrt_members(self, package == "tensorrt_rtx"))
        return {"tensorrt": None, "tensorrt_rtx": None} | {
            "pycuda": _create_module("pycuda", {"driver": driver}),
            "pycuda.driver": driver,
            "cuda.bindings.driver": _create_module("cuda.bindings.driver", create_bindings_members(self)),
            package: trt,
        }


def _create_module(name, members):
    module = module_from_spec(ModuleSpec(name, None))
    vars(module).update(members)
    return module
