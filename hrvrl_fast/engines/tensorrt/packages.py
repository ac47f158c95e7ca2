"""Importing TensorRT and pycuda and opening the GPU, with an error that names the fix for each failure."""

import functools
import importlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hrvrl_fast.engines.exported.directory import REBUILD_HINT, RTX, TENSORRT
from hrvrl_fast.engines.tensorrt.masking import MaskKernel
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.runtime.progress import log

PACKAGES = TENSORRT, RTX
MIN_TENSORRT_VERSION = (10, 8)  # Python 3.14 needs 11.1, the first release with bindings for it


@dataclass(frozen=True)
class Library:
    """One of the two TensorRT packages. On failure, both log the cause and then return None or False."""

    package: str
    trt: Any  # the imported module
    logger: Any
    errors: deque[str]  # the latest error messages that `logger` received

    def check_result(self, result: Any, problem: str, fix: str) -> Any:
        """Return the `result` of a successful call, or raise `HrvrlError` with `problem`, the log and `fix`."""
        if result is None or result is False:
            logged = "; ".join(dict.fromkeys(self.errors)) or "no reason given"
            self.errors.clear()
            raise HrvrlError(f"{self.package} {problem} ({' '.join(logged.split())}); {fix}")
        return result

    def create_with_logger(self, constructor: Any) -> Any:
        """Call `constructor`, which is `trt.Builder` or `trt.Runtime`, or raise `HrvrlError`."""
        self.errors.clear()
        try:
            return constructor(self.logger)
        except TypeError:  # pybind11 raises this when a factory function returns a null pointer
            return self.check_result(None, "could not start", "install a driver that supports its CUDA version")


def load_library(package: str, version: str | None = None) -> Library:
    """Import `package`, one of `PACKAGES`. Raises `HrvrlError` if it is missing, too old or not at `version`."""
    install = f"run `pip install {package}=={version}`" if version else f"run `pip install --upgrade {package}`"
    try:
        trt = importlib.import_module(package.replace("-", "_"))
    except (ImportError, OSError) as error:
        raise HrvrlError(f"{package} cannot be imported ({error}); {install}") from error
    installed = trt.__version__
    if version and installed != version:
        raise HrvrlError(f"built with {package} {version}, but {installed} is installed; {REBUILD_HINT}, or {install}")
    if package == TENSORRT and tuple(map(int, installed.split(".")[:2])) < MIN_TENSORRT_VERSION:
        raise HrvrlError(f"tensorrt {installed} is too old; {install}")
    return _create_library(package, trt)


@functools.cache  # TensorRT keeps a pointer to the first logger that it receives
def _create_library(package: str, trt: Any) -> Library:
    errors: deque[str] = deque(maxlen=20)
    shown_warnings: set[str] = set()  # TensorRT repeats a warning for each profile and context

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if severity == trt.ILogger.Severity.WARNING and message not in shown_warnings:
                shown_warnings.add(message)
                log.warning("%s: %s", package, " ".join(message.split()))
            else:
                log.debug("%s: %s", package, message)
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                errors.append(message)

    return Library(package, trt, Logger(), errors)


@dataclass(frozen=True)
class Gpu:
    """A GPU and its primary context, which is shared with PyTorch and every other user of the CUDA runtime."""

    cuda: Any  # the module pycuda.driver
    context: Any
    name: str
    target: str  # the compute capability, such as sm_89

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current in this thread for the block, and convert CUDA errors to `HrvrlError`."""
        try:
            self.context.push()
            try:
                yield
            finally:
                self.context.pop()
        except self.cuda.MemoryError as error:
            raise HrvrlError(f"{self.name} is out of memory; free some, or build with a lower --batch-size") from error
        except self.cuda.Error as error:
            raise HrvrlError(f"{self.name} failed ({error}); check it with nvidia-smi, then try again") from error


def find_gpu(device: str = "auto") -> Gpu:
    """Open `device`: "cuda:N", or "auto" or "cuda" for the local rank's GPU. Raises `HrvrlError` if unavailable."""
    if not re.fullmatch(r"auto|cuda(:\d+)?", device):
        raise HrvrlError(
            f"TensorRT runs on auto, cuda or cuda:N, not {device!r}; for a CPU, use the model directory or `export`"
        )
    return _open_gpu(int(device.partition(":")[2] or get_world().local_rank))


@functools.cache  # never released, because pycuda's detach() leaves a primary context on the driver's stack
def _open_gpu(index: int) -> Gpu:
    no_driver = "no NVIDIA driver or GPU was found ({}); install the driver, or in Docker pass `--gpus all`"
    try:
        cuda = importlib.import_module("pycuda.driver")
    except ImportError as error:
        if "libcuda.so" in str(error):
            raise HrvrlError(no_driver.format(error)) from error
        raise HrvrlError(f"pycuda cannot be imported ({error}); run `pip install pycuda`") from error
    try:
        cuda.init()
        if index >= cuda.Device.count():
            raise HrvrlError(f"cuda:{index} is not among this machine's {cuda.Device.count()} GPUs; change --device")
        device = cuda.Device(index)
        return Gpu(cuda, device.retain_primary_context(), device.name(), "sm_{}{}".format(*device.compute_capability()))
    except cuda.Error as error:
        raise HrvrlError(no_driver.format(error)) from error


def load_cuda_bindings() -> Any:
    """Import and return `cuda.bindings.driver`, which `tensorrt` needs for CUDA graphs, or raise `HrvrlError`."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise HrvrlError(f"cuda-bindings cannot be imported ({error}); run `pip install cuda-bindings`") from error


def describe_packages() -> dict[str, str]:
    """Return the status of each component of a TensorRT deployment, or the reason why it is unavailable."""

    def get_status(check: Callable[[], str | None]) -> str:
        try:
            return check() or "ready"
        except HrvrlError as error:
            return f"off: {error}"

    return {
        TENSORRT: get_status(lambda: load_library(TENSORRT).trt.__version__),
        RTX: get_status(lambda: load_library(RTX).trt.__version__),
        "pycuda": get_status(lambda: "{0.name} ({0.target})".format(find_gpu())),
        "cuda-bindings": get_status(lambda: load_cuda_bindings() and "ready"),
        "CUDA masking kernel": get_status(lambda: MaskKernel().check_device()),
    }
