"""The members of the doubles of `tensorrt` and `tensorrt_rtx`. A plan is a pickle that holds its ONNX graph."""

import enum
import functools
import pickle
from types import SimpleNamespace

import numpy as np
import onnxruntime

Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO")
AllocationStrategy = enum.Enum("AllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED")
Specialization = enum.Enum("Specialization", "LAZY EAGER NONE")
GraphStrategy = enum.Enum("GraphStrategy", "DISABLED WHOLE_GRAPH_CAPTURE")

LAZY_RUN_COUNT = 10  # runs of a shape on fallback kernels, while lazy specialisation compiles in the background


@functools.lru_cache(8)
def _create_session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options)


@functools.lru_cache(64)  # padding and the self-check repeat the same few inputs
def _run_sample(session, *samples):
    inputs = zip(session.get_inputs(), samples, strict=True)
    return session.run(None, {t.name: np.frombuffer(data, np.uint8).reshape(1, *t.shape[1:]) for t, data in inputs})


def _run_graph(session, inputs):
    rows = [_run_sample(session, *map(np.ndarray.tobytes, samples)) for samples in zip(*inputs.values(), strict=True)]
    return map(np.concatenate, zip(*rows, strict=True))


def create_tensorrt_members(gpu, is_rtx):
    def should_fail(call, logger):
        gpu.require_context()
        if call in gpu.failing_calls:
            logger.log(Severity.ERROR, f"{call}:\ninjected failure")
        return call in gpu.failing_calls

    class Cache:
        """Implements both ITimingCache and IRuntimeCache."""

        def serialize(self):
            return b"cached"

        def deserialize(self, content):
            gpu.deserialized_caches.append(content)
            return content in (b"", b"cached")

    class IBuilderConfig:
        def __init__(self):
            self._profiles, self._cleared = [], []

        def clear_flag(self, flag):
            self._cleared.append(flag)

        def add_optimization_profile(self, profile):
            self._profiles.append(profile.shapes)

        def set_compute_capability(self, capability, index):
            return index < self.num_compute_capabilities

        def create_timing_cache(self, content):
            return cache if (cache := Cache()).deserialize(content) else None

        def set_timing_cache(self, cache, ignore_mismatch):
            return True

    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse(self, graph):
            inputs = _create_session(graph).get_inputs()
            vars(self._network).update(graph=graph, num_inputs=len(inputs), get_input=inputs.__getitem__)
            return True

    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags):
            assert flags == 1, "not strongly typed"
            return SimpleNamespace()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            shapes = {}
            return SimpleNamespace(shapes=shapes, set_shape=lambda name, *sizes: shapes.update({name: sizes}))

        def build_serialized_network(self, network, config):
            assert config._cleared == ["TF32"]
            precision = _create_session(network.graph).get_modelmeta().custom_metadata_map["precision"]
            plan = {"graph": network.graph, "profiles": config._profiles, "precision": precision}
            plan["gpu"] = None if is_rtx else gpu.name
            return None if should_fail("build", self._logger) else pickle.dumps(plan)

    class Runtime:
        def __init__(self, logger):
            self._logger = logger

        def deserialize_cuda_engine(self, plan):
            plan = pickle.loads(plan)
            self._logger.log(Severity.INFO, "Loaded engine")
            if plan.get("gpu") not in (None, gpu.name):
                self._logger.log(Severity.WARNING, "The plan comes from a different model of device")
            return None if should_fail("deserialize", self._logger) else ICudaEngine(plan, self._logger)

    class ICudaEngine:
        def __init__(self, plan, logger):
            self._plan, self._logger, self._session = plan, logger, _create_session(plan["graph"])
            self._inputs = {tensor.name: tensor.shape[1:] for tensor in self._session.get_inputs()}
            self._outputs = {tensor.name: tensor.shape[1:] for tensor in self._session.get_outputs()}
            self._shapes = self._inputs | self._outputs

        device_memory_size_v2 = 4096
        num_io_tensors = property(lambda self: len(self._shapes))
        num_optimization_profiles = property(lambda self: len(self._plan["profiles"]))

        def get_tensor_name(self, index):
            return list(self._shapes)[index]

        def get_tensor_mode(self, name):
            return "INPUT" if name in self._inputs else "OUTPUT"

        def get_tensor_shape(self, name):
            return (-1, *self._shapes[name])

        def get_tensor_profile_shape(self, name, profile):
            return self._plan["profiles"][profile][name]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, config):
            config = config if isinstance(config, IRuntimeConfig) else IRuntimeConfig(config)
            return None if should_fail("context", self._logger) else IExecutionContext(self, config)

    class IRuntimeConfig:
        cuda_graph_strategy, dynamic_shapes_kernel_specialization_strategy = GraphStrategy.DISABLED, Specialization.LAZY

        def __init__(self, strategy=AllocationStrategy.STATIC):
            self.strategy = strategy

        def set_execution_context_allocation_strategy(self, strategy):
            self.strategy = strategy

        def create_runtime_cache(self):
            return Cache()

        def set_runtime_cache(self, cache):
            return True

    class IExecutionContext:
        def __init__(self, engine, config):
            self._engine, self._config, self._profile, self._shapes, self._addresses = engine, config, 0, {}, {}
            self._activations, self._run_count = None, 0  # runs since the shapes changed

        def set_optimization_profile_async(self, profile, stream_handle):
            if should_fail("profile", self._engine._logger) or stream_handle not in gpu.streams:
                raise RuntimeError("Error in set optimization profile async.")
            self._profile, self._shapes = profile, {}
            return True

        def set_input_shape(self, name, shape):
            min_shape, _, max_shape = self._engine.get_tensor_profile_shape(name, self._profile)
            self._shapes[name], self._run_count = shape, 0
            return min_shape <= shape <= max_shape and shape[1:] == max_shape[1:]

        def set_device_memory(self, memory, size):
            assert size >= self._engine.device_memory_size_v2
            self._activations = memory

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return type(address) is int

        def execute_async_v3(self, stream_handle):
            engine, config, stream = self._engine, self._config, gpu.streams[stream_handle]
            is_capturing, batch_size = stream.captured_tasks is not None, self._shapes["photos"][0]
            assert self._run_count or not is_capturing, "the first run of a shape cannot be captured"
            if should_fail("capture" if is_capturing else "execute", engine._logger):
                return False
            if config.strategy == AllocationStrategy.USER_MANAGED:
                gpu.view_memory(self._activations, engine.device_memory_size_v2, np.uint8)
            addresses, shapes = dict(self._addresses), dict(self._shapes)
            is_lazy = is_rtx and config.dynamic_shapes_kernel_specialization_strategy == Specialization.LAZY
            details = {
                "precision": engine._plan["precision"],
                "batch_size": batch_size,
                "kernels": "fallback" if is_lazy and self._run_count < LAZY_RUN_COUNT else "specialized",
                "is_replay": config.cuda_graph_strategy == GraphStrategy.WHOLE_GRAPH_CAPTURE and self._run_count > 0,
                "output_address": addresses[next(iter(engine._outputs))],
            }
            profile = self._profile

            def run_inference(is_replay=details["is_replay"]):
                inputs = {name: gpu.view_memory(addresses[name], shape, np.uint8) for name, shape in shapes.items()}
                for name, values in zip(engine._outputs, _run_graph(engine._session, inputs), strict=True):
                    output = gpu.view_memory(addresses[name], values.shape, values.dtype)
                    output[...] = gpu.corrupt_output(name, values, details | {"is_replay": is_replay})
                gpu.executions.append((profile, batch_size))
                gpu.operations.append("replayed" if is_replay else "executed")

            self._run_count += 1
            stream.enqueue_task(run_inference)
            return True

    classes = Builder, IBuilderConfig, OnnxParser, Runtime, ICudaEngine, IRuntimeConfig, IExecutionContext
    rtx_members = {
        "ComputeCapability": enum.Enum("ComputeCapability", "SM80 SM89"),
        "CudaGraphStrategy": GraphStrategy,
        "DynamicShapesKernelSpecializationStrategy": Specialization,
    }
    return {
        **{item.__name__: item for item in classes},
        **(rtx_members if is_rtx else {}),
        "__version__": gpu.version,
        "ILogger": type("ILogger", (), {"Severity": Severity}),
        "NetworkDefinitionCreationFlag": SimpleNamespace(STRONGLY_TYPED=0),
        "BuilderFlag": SimpleNamespace(TF32="TF32"),
        "TensorIOMode": SimpleNamespace(INPUT="INPUT"),
        "ExecutionContextAllocationStrategy": AllocationStrategy,
    }
