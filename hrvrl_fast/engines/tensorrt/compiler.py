"""Compiling the graphs of an engine directory into TensorRT plans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hrvrl_fast.engines.exported.compilation import Compiler
from hrvrl_fast.engines.exported.directory import BuildInfo
from hrvrl_fast.engines.tensorrt.builder import Toolchain, build_plan
from hrvrl_fast.engines.tensorrt.session import Session
from hrvrl_fast.runtime.progress import log

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_SEGMENTER_BATCH_PIXELS = 2**22  # 7 photographs of 768 x 768 pixels, or 4 of 1,024 x 1,024


@dataclass(frozen=True)
class TensorRtCompiler(Compiler):
    """Builds with `toolchain` for up to `batch_size` inputs, and verifies each plan if the target GPU is present."""

    toolchain: Toolchain
    batch_size: int
    computes_region_bits = True

    def compile_graph(self, graph: "ModelProto", part: str, precision: str) -> tuple[BuildInfo, bytes]:
        toolchain, library, batch_size = self.toolchain, self.toolchain.library, self.batch_size
        log.info("Building it for %s with %s", toolchain.target, library.package)
        if part == "segmenter":
            pixel_count = math.prod(size.dim_value for size in graph.graph.input[0].type.tensor_type.shape.dim[1:3])
            batch_size = min(MAX_SEGMENTER_BATCH_PIXELS // pixel_count, batch_size) or 1
        build = BuildInfo(library.package, library.trt.__version__, toolchain.target, precision, toolchain.required_gpu)
        return build, build_plan(graph.SerializeToString(), toolchain, batch_size)

    def open_sessions(self, build: BuildInfo, program: bytes, needs_masking: bool) -> Iterator[Session]:
        if self.toolchain.gpu:
            yield Session(build, program, self.toolchain.library, self.toolchain.gpu, needs_masking)
