"""The `build-trt` job."""

from dataclasses import dataclass
from pathlib import Path

from hrvrl_fast.engines.exported.compilation import Sources, write_engine_directory
from hrvrl_fast.engines.exported.directory import BuildInfo
from hrvrl_fast.engines.tensorrt.builder import choose_toolchain
from hrvrl_fast.engines.tensorrt.compiler import TensorRtCompiler
from hrvrl_fast.runtime.files import require_empty_directory, write_atomically
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import DEFAULT_SEGMENTER


@dataclass(frozen=True)
class BuildSettings:
    """The options of `hrvrl-fast build-trt`."""

    target: str | None = None  # a compute capability such as sm_89; None for that of `device`
    package: str = "auto"  # "tensorrt" for the local GPU if it is installed, otherwise "tensorrt-rtx"
    precision: str = "auto"  # fp16, or fp32 if fp16 fails the self-check
    batch_size: int = 28  # the most network inputs in one execution; an explanation has 7
    device: str = "auto"


def build_trt(
    model: str | Path,
    output: str | Path,
    segmenter: str | Path | None = DEFAULT_SEGMENTER,
    settings: BuildSettings | None = None,
) -> BuildInfo:
    """Write a directory of TensorRT engines atomically, and return the build record of the main engine.

    Args:
        model: A model directory, a finished run or a bundled name.
        output: A directory that is missing or empty.
        segmenter: The segmenter to include, or None. If `model` has its own, that replaces the default.
        settings: The build options. None gives the defaults.

    Raises:
        HrvrlError: If an argument is invalid, a package or the GPU is missing, or an engine fails its self-check.
    """
    output, settings = Path(output), settings or BuildSettings()
    require_empty_directory(output)
    sources = Sources.locate_models(model, segmenter)
    toolchain = choose_toolchain(settings.package, settings.target, settings.device)
    compiler = TensorRtCompiler(toolchain, settings.batch_size)
    with write_atomically(output) as temporary:
        build = write_engine_directory(sources, temporary, compiler, settings.precision)
    if not toolchain.gpu:
        log.info("No %s GPU was found here, so the engines will be checked when they are loaded.", toolchain.target)
    return build
