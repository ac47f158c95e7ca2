"""PyTorch, ONNX Runtime and TensorRT behind one interface. Each library is imported only when a model needs it."""

import gc
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from hrvrl_fast.engines.base import Engine, Scores, SegmenterEngine
from hrvrl_fast.engines.exported.directory import ONNXRUNTIME, get_weights_hash, is_engine_directory, read_manifest
from hrvrl_fast.engines.exported.engine import ExportedEngine, ExportedSegmenter
from hrvrl_fast.engines.onnxruntime.session import load_session
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.plan import Precision
from hrvrl_fast.spec import INT8_FILE, ModelSpec, locate_model, require_segmenter

__all__ = ["Engine", "Scores", "SegmenterEngine", "get_weights_hash", "has_segmenter", "open_engine", "open_segmenter"]


def has_segmenter(model: str | Path) -> bool:
    """Return whether `model`, which may be an engine directory, includes an artery/vein segmenter."""
    return ModelSpec.read(locate_model(model)).segmenter is not None


def _import_torch(model: str | Path) -> None:
    """Import torch with the garbage collector disabled, which would otherwise scan its many objects repeatedly."""
    if find_spec("torch") is None:
        fix = "on a full installation, convert it to a directory with `hrvrl-fast export` or `hrvrl-fast build-trt`"
        raise HrvrlError(f"{model}: needs PyTorch, which is not installed; {fix}")
    if gc.isenabled() and "torch" not in sys.modules:
        gc.disable()
        try:
            import_module("torch")
        finally:
            if not gc.get_freeze_count():  # objects that the calling program froze must stay frozen
                gc.freeze()
                gc.unfreeze()  # moves them to the oldest generation without a scan
            gc.enable()


def open_engine(model: str | Path, device: str = "auto", precision: Precision = "auto") -> Engine:
    """Open `model` on the engine that its directory needs. Raises `HrvrlError` for a bad argument."""
    if is_engine_directory(directory := locate_model(model)):
        if read_manifest(directory).build.package == ONNXRUNTIME:
            return ExportedEngine(directory, load_session, device, precision)
        from hrvrl_fast.engines.tensorrt.engine import TensorRtEngine

        return TensorRtEngine(directory, device, precision)
    _import_torch(model)
    from hrvrl_fast.engines.pytorch.engine import TorchEngine
    from hrvrl_fast.models.serialization import load_model

    return TorchEngine(load_model(directory), device, precision, directory.absolute() / INT8_FILE)


def open_segmenter(model: str | Path, device: str = "auto") -> SegmenterEngine:
    """Open the segmenter of `model`. Raises `HrvrlError` if it has none."""
    if is_engine_directory(directory := locate_model(model)):
        if read_manifest(directory).build.package == ONNXRUNTIME:
            return ExportedSegmenter(directory, load_session, device)
        from hrvrl_fast.engines.tensorrt.engine import TensorRtSegmenter

        return TensorRtSegmenter(directory, device)
    _import_torch(model)
    from hrvrl_fast.engines.pytorch.segmenter import TorchSegmenter
    from hrvrl_fast.models.serialization import load_model

    require_segmenter(ModelSpec.read(directory), directory)
    return TorchSegmenter(load_model(directory), device)
