"""Writing an engine directory: export, compile, verify and write each of its models. This needs PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hrvrl_fast.data.gate import QUALITY_DIRECTORY, QUALITY_MODEL
from hrvrl_fast.engines.exported.checks import CHECKED_SUBSETS, Checks, ToleranceError
from hrvrl_fast.engines.exported.directory import (
    SEGMENTER_DIRECTORY,
    BuildInfo,
    EngineFiles,
    get_weights_hash,
    locate_weights,
    write_engine,
)
from hrvrl_fast.engines.exported.session import GraphSession
from hrvrl_fast.engines.pytorch.regions import RegionConverter
from hrvrl_fast.models import export
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.devices import DTYPES, choose_device
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import BUNDLED_DIRECTORY, DEFAULT_SEGMENTER, ModelSpec, require_segmenter

if TYPE_CHECKING:
    from onnx import ModelProto

# `calibrate` changes the temperature without a rebuild, and the host rectifies the maps.
HOST_OUTPUTS = ("probabilities", "prediction", "maps")


class Compiler(ABC):
    """Turns ONNX graphs into the programs of one runtime."""

    computes_region_bits = False  # whether the segmenter's graph also converts its probabilities to region bits

    @abstractmethod
    def compile_graph(self, graph: "ModelProto", part: str, precision: str) -> tuple[BuildInfo, bytes]:
        """Return the build record and the program of `graph`, which is the `part` of a model in `precision`."""

    @abstractmethod
    def open_sessions(self, build: BuildInfo, program: bytes, needs_masking: bool) -> Iterator[GraphSession]:
        """Yield the sessions of `program` that must pass the self-check; none if this machine cannot run it."""


@dataclass(frozen=True)
class Sources:
    """The model directories that an engine directory is made from."""

    model: Path
    segmenter: Path | None

    @classmethod
    def locate_models(cls, model: str | Path, segmenter: str | Path | None) -> "Sources":
        """The segmenter of `model` replaces the default `segmenter`. Raises `HrvrlError` if either is invalid."""
        directory = locate_weights(model)
        if segmenter is None:
            return cls(directory, None)
        has_own = ModelSpec.read(directory).segmenter and segmenter == DEFAULT_SEGMENTER
        source = directory if has_own else locate_weights(segmenter)
        require_segmenter(ModelSpec.read(source), segmenter)
        return cls(directory, source)


def write_engine_directory(sources: Sources, output: Path, compiler: Compiler, precision: str) -> BuildInfo:
    """Write the model, the segmenter and the quality model to `output`, and return the model's build record.

    Raises:
        HrvrlError: If an export or a build fails, or a model exceeds the tolerance of `precision`. The `precision`
            "auto" is fp16, or fp32 for a model that fails in fp16.
    """
    network = load_model(sources.model)
    spec = replace(network.spec, segmenter=ModelSpec.read(sources.segmenter).segmenter if sources.segmenter else None)
    files = _compile_part(network, "classifier" if spec.classifier else "encoder", compiler, precision)
    _write_model(output, files, spec, sources.model)
    if sources.segmenter:
        network = load_model(sources.segmenter)
        assert network.spec.segmenter is not None
        # Region bits are resampled between two `disc` framings of a whole photograph.
        has_bits = spec.classifier and spec.framing == "disc" and not network.spec.segmenter.context
        region_size = spec.input_size if compiler.computes_region_bits and has_bits else None
        segmenter_files = _compile_part(network, "segmenter", compiler, precision, (WHOLE,), region_size)
        _write_model(output / SEGMENTER_DIRECTORY, segmenter_files, network.spec, sources.segmenter)
    network = load_model(quality_source := BUNDLED_DIRECTORY / QUALITY_MODEL)
    quality_precision = "fp32" if precision == "fp32" else "auto"
    quality_files = _compile_part(network, "classifier", compiler, quality_precision, (WHOLE,), title="quality model")
    _write_model(output / QUALITY_DIRECTORY, quality_files, network.spec, quality_source)
    return files.build


def verify_graph(graph: "ModelProto", network: Network, part: str, compiler: Compiler, precision: str) -> None:
    """Raise `ToleranceError` unless `graph`, which is the `part` of `network` in `precision`, passes the self-check."""
    checks = _compute_checks(export.GRAPH_TYPES[part](network), (WHOLE,) if part == "segmenter" else CHECKED_SUBSETS)
    spec = replace(network.spec, classifier=None) if part == "encoder" else network.spec
    _compile_and_verify(graph, part, compiler, precision, checks, spec)


def _write_model(directory: Path, files: EngineFiles, spec: ModelSpec, source: Path) -> None:
    write_engine(directory, files, get_weights_hash(source))
    spec.write(directory)


def _compute_checks(reference: export.EncoderGraph, subsets: Sequence[int]) -> Checks:
    checks = Checks.from_reference(reference.input_size, subsets, reference.eval().compute_outputs)
    return replace(checks, outputs={name: item for name, item in checks.outputs.items() if name not in HOST_OUTPUTS})


def _compile_and_verify(
    graph: "ModelProto", part: str, compiler: Compiler, precision: str, checks: Checks, spec: ModelSpec
) -> EngineFiles:
    build, program = compiler.compile_graph(graph, part, precision)
    for session in compiler.open_sessions(build, program, checks.has_subsets):
        with closing(session):
            checks.verify_session(session, spec, build)
    return EngineFiles(build, program, checks.to_bytes())


def _compile_part(
    network: Network,
    part: str,
    compiler: Compiler,
    precision: str,
    subsets: Sequence[int] = CHECKED_SUBSETS,
    region_size: int | None = None,
    title: str | None = None,
) -> EngineFiles:
    """`subsets` are those of the self-check, and `region_size` is the side of a segmenter's output of region bits."""

    def get_options(precision: str) -> dict[str, RegionConverter]:
        if region_size is None or network.spec.segmenter is None:
            return {}
        dtype = DTYPES["fp32" if precision == "fp32" else "fp16"]  # bf16 cannot count to 255 in steps below 1
        source_size = network.spec.segmenter.fundus_width
        return {"convert_to_bits": RegionConverter(source_size, region_size, choose_device("cpu"), dtype)}

    def compile_with(precision: str) -> EngineFiles:
        log.info("Exporting the %s in %s", title or part, precision)
        graph = export.remove_outputs(
            export.export_graph(network, part, precision, **get_options(precision)), HOST_OUTPUTS
        )
        try:
            return _compile_and_verify(graph, part, compiler, precision, checks, network.spec)
        except ToleranceError as error:
            raise ToleranceError(f"{title or part}: {error}") from error

    checks = _compute_checks(export.GRAPH_TYPES[part](network, **get_options("fp32")), subsets)
    if precision != "auto":
        return compile_with(precision)
    try:
        return compile_with("fp16")
    except ToleranceError:
        log.warning("In fp16 the %s disagrees with its model, so it is built in fp32.", title or part)
        return compile_with("fp32")
