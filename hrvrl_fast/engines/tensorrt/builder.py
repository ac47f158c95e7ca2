"""Building a plan (a serialized engine) from an ONNX graph. The graph's own types set the precision."""

from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote_plus

from hrvrl_fast.engines.exported.directory import RTX, TENSORRT
from hrvrl_fast.engines.tensorrt.batching import get_batch_sizes
from hrvrl_fast.engines.tensorrt.caches import read_cache, write_cache
from hrvrl_fast.engines.tensorrt.packages import Gpu, Library, find_gpu, load_library
from hrvrl_fast.errors import HrvrlError


@dataclass(frozen=True)
class Toolchain:
    """The package that builds a plan, and the compute capability that it builds for."""

    library: Library
    target: str
    gpu: Gpu | None  # the local GPU, if its compute capability is `target`

    @property
    def required_gpu(self) -> str | None:
        """The only GPU model that can run the plan. `tensorrt-rtx` plans run on any GPU with their `target`."""
        return self.gpu.name if self.gpu and self.library.package == TENSORRT else None


def choose_toolchain(package: str = "auto", target: str | None = None, device: str = "auto") -> Toolchain:
    """Resolve the options of `jobs.build_trt.BuildSettings` that have these names.

    `tensorrt` times kernels on the local GPU. `tensorrt-rtx` needs no GPU, and compiles kernels when a plan is loaded.

    Raises:
        HrvrlError: If the package is not installed or cannot build for `target`.
    """
    try:
        gpu: Gpu | None = find_gpu(device)
    except HrvrlError as error:
        if target is None or device != "auto":
            raise HrvrlError(f"{error}; or build for another machine's GPU with --target and no --device") from error
        gpu = None
    if gpu is not None:
        target = target or gpu.target
        gpu = gpu if gpu.target == target else None
    assert target is not None
    if package == TENSORRT and gpu is None:
        raise HrvrlError(f"tensorrt builds only for a local GPU that pycuda finds; for {target}, use --package {RTX}")
    if package == "auto":
        package = RTX if gpu is None or (find_spec("tensorrt_rtx") and not find_spec(TENSORRT)) else TENSORRT
    library = load_library(package)
    if package == RTX:
        _get_compute_capability(library, target)  # raises before the slow export
    return Toolchain(library, target, gpu)


def _get_compute_capability(library: Library, target: str) -> Any:
    members = library.trt.ComputeCapability.__members__
    supported = {f"sm_{name[2:]}": value for name, value in members.items() if name.startswith("SM")}
    if target not in supported:
        raise HrvrlError(f"{RTX} builds for {', '.join(supported)}, not {target}; use --package tensorrt on that GPU")
    return supported[target]


def build_plan(graph: bytes, toolchain: Toolchain, batch_size: int) -> bytes:
    """Build the serialized ONNX `graph` for batches of up to `batch_size`. Raises `HrvrlError` if TensorRT fails."""
    with toolchain.gpu.activate_context() if toolchain.gpu else nullcontext():
        return _build_in_context(graph, toolchain, batch_size)


def _build_in_context(graph: bytes, toolchain: Toolchain, batch_size: int) -> bytes:
    """A function of its own, so that its TensorRT objects are destroyed while the CUDA context is still current."""
    library, trt, target = toolchain.library, toolchain.library.trt, toolchain.target
    builder = library.create_with_logger(trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)  # owns the weights, so it must outlive the build
    if not parser.parse(graph):
        errors = "".join(f"\n  {parser.get_error(index)}" for index in range(parser.num_errors))
        raise HrvrlError(f"{library.package} {trt.__version__} could not parse the graph; upgrade it{errors}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would round the head's fp32 inputs to 10 bits
    for size in get_batch_sizes(batch_size):
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(tensor.name, *3 * [(size, *tensor.shape[1:])])  # min = opt = max
        config.add_optimization_profile(profile)
    cache_name, timing_cache = f"{trt.__version__}-{quote_plus(toolchain.required_gpu or target)}.timings", None
    if library.package == RTX:  # it times no kernels, so it has no timing cache
        config.num_compute_capabilities = 1
        is_accepted = config.set_compute_capability(_get_compute_capability(library, target), 0)
        library.check_result(is_accepted, f"rejected the target {target}", "choose another --target")
    else:
        timing_cache = _attach_timing_cache(config, read_cache(cache_name)) or _attach_timing_cache(config, b"")

    library.errors.clear()
    plan = builder.build_serialized_network(network, config)
    library.check_result(plan, "could not build the engine", "try a lower --batch-size or another --precision")
    if timing_cache:
        write_cache(cache_name, bytes(timing_cache.serialize()))
    return bytes(plan)


def _attach_timing_cache(config: Any, content: bytes) -> Any:
    """Return the attached cache, or None if `content` is damaged or does not match the GPU."""
    cache = config.create_timing_cache(content)
    return cache if cache and config.set_timing_cache(cache, ignore_mismatch=False) else None
