"""The `export` job."""

import shutil
import tempfile
from pathlib import Path

from hrvrl_fast.data.gate import QUALITY_DIRECTORY
from hrvrl_fast.engines.exported.compilation import Sources, verify_graph, write_engine_directory
from hrvrl_fast.engines.exported.directory import (
    CHECKS_FILE,
    PROGRAM_FILES,
    SEGMENTER_DIRECTORY,
    is_engine_directory,
    locate_weights,
)
from hrvrl_fast.engines.onnxruntime.compiler import OnnxCompiler
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models import export
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.runtime.files import write_atomically
from hrvrl_fast.spec import (
    CONFIG_FILE,
    DEFAULT_SEGMENTER,
    ENGINE_FILE,
    ModelSpec,
    require_classifier,
    require_segmenter,
)

# Every file that an engine directory can hold, the manifest first. A new export leaves none of an earlier one.
ENGINE_FILE_NAMES = [
    prefix + name
    for prefix in ("", f"{SEGMENTER_DIRECTORY}/", f"{QUALITY_DIRECTORY}/")
    for name in (ENGINE_FILE, CONFIG_FILE, CHECKS_FILE, *sorted(set(PROGRAM_FILES.values())))
]


def export_model(
    model: str | Path,
    output: str | Path,
    precision: str = "fp32",
    part: str = "auto",
    overwrite: bool = False,
    segmenter: str | Path | None = DEFAULT_SEGMENTER,
) -> str:
    """Write a model as a directory for ONNX Runtime or as one ONNX file, and return the name of its main part.

    Args:
        model: A model directory, a finished run or a bundled name.
        output: A file that ends in `.onnx`, or else a directory that is missing, empty or an earlier export.
        precision: "fp32", "fp16" or, for a file, "bf16": the type of the convolutions and matrix products.
        part: For a file, "classifier", "segmenter", "encoder", or "auto" for the first of these that the model has.
        overwrite: Whether to replace files that this command did not write for `model`, or that were changed since.
        segmenter: For a directory, the segmenter to include, or None. That of `model` replaces the default.

    Raises:
        HrvrlError: If `output` may not be written, `model` is invalid or lacks `part`, or a graph is out of tolerance.
    """
    if (output := Path(output)).suffix.lower() == ".onnx":
        if segmenter not in (DEFAULT_SEGMENTER, None):
            raise HrvrlError(f"{output}: an .onnx file holds one model; for --segmenter, export to a directory")
        return _export_file(model, output, precision, part, overwrite)
    if part != "auto":
        raise HrvrlError(f"{output}: a directory holds every part; for --part, the output's name must end in .onnx")
    if precision == "bf16":
        raise HrvrlError(f"{output}: ONNX Runtime cannot run bf16 on a CPU; use fp32 or fp16, or export an .onnx file")
    return _export_directory(model, output, precision, overwrite, segmenter)


def _export_file(model: str | Path, output: Path, precision: str, part: str, overwrite: bool) -> str:
    destination = Output.for_file(output, "export", [".onnx"], overwrite=overwrite)
    destination.check([source := locate_weights(model)], [])
    network = load_model(source)
    if part == "auto":
        part = "classifier" if network.spec.classifier else "segmenter" if network.spec.segmenter else "encoder"
    if part != "encoder":
        (require_classifier if part == "classifier" else require_segmenter)(network.spec, model)
    compiler = None if precision == "fp32" else OnnxCompiler()
    graph = export.export_graph(network, part, precision)
    if compiler:
        verify_graph(graph, network, part, compiler, precision)
    with destination.publish_summaries() as directory, write_atomically(directory / output.name) as temporary:
        temporary.write_bytes(graph.SerializeToString())
    return part


def _export_directory(
    model: str | Path, output: Path, precision: str, overwrite: bool, segmenter: str | Path | None
) -> str:
    destination = Output.for_directory(output, "export", ENGINE_FILE_NAMES, overwrite)
    # A `config.json` among other files would replace a model's own, or hide the model of a run.
    if not is_engine_directory(output) and any(output.glob("[!.]*")):
        raise HrvrlError(f"{output}: is not empty and not an earlier export; choose a new directory")
    sources = Sources.locate_models(model, segmenter)
    destination.check([sources.model], [])
    with tempfile.TemporaryDirectory() as temporary:  # so that a refused export creates nothing at `output`
        write_engine_directory(sources, Path(temporary), OnnxCompiler(), precision)
        with destination.publish_summaries() as staging:
            shutil.copytree(temporary, staging, dirs_exist_ok=True)
    return "classifier" if ModelSpec.read(output).classifier else "encoder"
