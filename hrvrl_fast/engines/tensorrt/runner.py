"""The device resources of one loaded plan, and the enqueueing of its inference.

There is one execution context for each slot and batch size. Its shapes and addresses never change, so it can be
captured as a CUDA graph once, and TensorRT-RTX never replaces its kernels. All contexts run on one stream, so they
never run concurrently and can share one buffer for their activations.
"""

import hashlib
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from hrvrl_fast.engines.exported.directory import REBUILD_HINT, RTX
from hrvrl_fast.engines.exported.session import PHOTOS, Shapes
from hrvrl_fast.engines.tensorrt.batching import get_batch_sizes
from hrvrl_fast.engines.tensorrt.caches import read_cache, write_cache
from hrvrl_fast.engines.tensorrt.cuda_graphs import CudaGraph
from hrvrl_fast.engines.tensorrt.masking import MaskKernel
from hrvrl_fast.engines.tensorrt.packages import Gpu, Library
from hrvrl_fast.engines.tensorrt.slots import NON_BLOCKING, Slot
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.progress import log

SLOT_COUNT = 2


class Runner:
    """Call `load_plan` first and `release_resources` last. The other methods need the CUDA context to be current."""

    def __init__(self) -> None:
        self.enqueue_lock = threading.Lock()
        self.graphs: dict[tuple[int, int], CudaGraph] = {}  # by slot index and batch size

    def load_plan(self, plan: bytes, library: Library, cuda: Any, kernel: MaskKernel | None) -> None:
        """Deserialize `plan`, allocate its buffers with the pycuda driver `cuda`, and prepare every context."""
        self.library, trt = library, library.trt
        self.runtime = library.create_with_logger(trt.Runtime)
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        library.check_result(self.engine, "could not load the engine", f"update the driver, or {REBUILD_HINT}")
        self.inputs: Shapes = {}
        self.outputs: Shapes = {}
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            shapes = self.inputs if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else self.outputs
            shapes[name] = tuple(self.engine.get_tensor_shape(name))[1:]
        profiles = range(self.engine.num_optimization_profiles)
        self.profile_capacities = [self.engine.get_tensor_profile_shape(PHOTOS, index)[2][0] for index in profiles]
        self.batch_sizes = get_batch_sizes(self.profile_capacities[-1])
        self.compute_stream = cuda.Stream(NON_BLOCKING)
        self.slots = [Slot(cuda, self.inputs, self.outputs, self.batch_sizes[-1], kernel) for _ in range(SLOT_COUNT)]
        self.activations = cuda.mem_alloc(max(self.engine.device_memory_size_v2, 1))

        if library.package == RTX:
            self._prepare_rtx_contexts(f"{hashlib.sha256(plan).hexdigest()}.kernels")
        else:
            self._create_contexts(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            self._capture_graphs()

    def _prepare_rtx_contexts(self, cache_name: str) -> None:
        """TensorRT-RTX compiles the kernels that the runtime cache lacks, and captures its own CUDA graphs."""
        trt = self.library.trt
        self.config = self.engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # The default, LAZY, runs fallback kernels at first and would replace them after the self-check.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.runtime_cache = self.config.create_runtime_cache()
        if content := read_cache(cache_name):
            self.runtime_cache.deserialize(content)
        self.config.set_runtime_cache(self.runtime_cache)
        self._create_contexts(self.config)
        self.graph_status = "CUDA graphs requested"  # it falls back to plain execution without telling the caller
        if content := self.runtime_cache.serialize():
            write_cache(cache_name, bytes(content))

    def _create_contexts(self, config: Any) -> None:
        """Each context runs once, on arbitrary pixels, since TensorRT defers work to the first run of a new shape."""
        self.contexts: dict[tuple[int, int], Any] = {}  # by slot index and batch size
        for slot_index, slot in enumerate(self.slots):
            for batch_size in self.batch_sizes:
                context = self._check_result(self.engine.create_execution_context(config))
                self.contexts[slot_index, batch_size] = context
                profile = next(index for index, size in enumerate(self.profile_capacities) if batch_size <= size)
                try:
                    context.set_optimization_profile_async(profile, self.compute_stream.handle)
                except RuntimeError:  # unlike the other bindings, this one raises instead of returning False
                    self._check_result(False)
                for name, shape in self.inputs.items():
                    self._check_result(context.set_input_shape(name, (batch_size, *shape)))
                context.set_device_memory(int(self.activations), self.engine.device_memory_size_v2)
                for name, buffer in (slot.inputs | slot.outputs).items():
                    self._check_result(context.set_tensor_address(name, int(buffer.device)))
                self._execute_context(context)
                self.compute_stream.synchronize()

    def _capture_graphs(self) -> None:
        try:
            for key, context in self.contexts.items():
                enqueue_work = partial(self._execute_context, context)
                self.graphs[key] = CudaGraph.capture_stream(self.compute_stream.handle, enqueue_work)
            self.graph_status = "CUDA graphs on"
        except HrvrlError as error:  # a context stays usable after a failed capture
            log.info("CUDA graphs are off, so small batches are slower: %s", error)
            self._destroy_graphs()
            self.graph_status = "CUDA graphs off"

    def _destroy_graphs(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].destroy_graph()

    def _check_result(self, result: Any) -> Any:
        return self.library.check_result(result, "could not run the engine", "free GPU memory, or lower --batch-size")

    def _execute_context(self, context: Any) -> None:
        self._check_result(context.execute_async_v3(self.compute_stream.handle))

    def enqueue_inference(self, slot_index: int, input_count: int, output_names: Iterable[str]) -> None:
        """Enqueue the inference of the first `input_count` inputs in a slot, and the download of `output_names`.

        The rest of the batch holds stale pixels. No operation mixes inputs, so they have no effect.
        """
        slot, key = self.slots[slot_index], (slot_index, next(size for size in self.batch_sizes if input_count <= size))
        with self.enqueue_lock:
            self.compute_stream.wait_for_event(slot.inputs_ready)
            if self.graphs:
                self.graphs[key].launch_graph()
            else:
                self._execute_context(self.contexts[key])
            slot.outputs_ready.record(self.compute_stream)
        slot.download_outputs(input_count, output_names)

    def release_resources(self, gpu: Gpu) -> None:
        with gpu.activate_context():  # pycuda frees memory in any thread, but only while its context is current
            self._destroy_graphs()
            while vars(self):  # in reverse order of creation: the contexts, their memory, the engine, the runtime
                vars(self).popitem()
