"""An engine directory: the model's `config.json`, the graph or plan, its self-check data and the manifest."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import read_json, write_json
from hrvrl_fast.spec import ENGINE_FILE, TOLERANCES, WEIGHTS_FILE, locate_model

FORMAT_VERSION = 2  # version 1 has only rectified maps, no region bits and no quality model
ONNXRUNTIME, TENSORRT, RTX = "onnxruntime", "tensorrt", "tensorrt-rtx"
PROGRAM_FILES = {ONNXRUNTIME: "model.onnx", TENSORRT: "model.plan", RTX: "model.plan"}  # by package
CHECKS_FILE = "checks.npz"
SEGMENTER_DIRECTORY = "segmenter"  # a subdirectory with the same layout
EXPORT_HINT, REBUILD_HINT = "export it again with `hrvrl-fast export`", "rebuild it with `hrvrl-fast build-trt`"


@dataclass(frozen=True)
class BuildInfo:
    """The runtime's package and version, the `target` ("cpu" or a compute capability) and the precision of a build."""

    package: str
    version: str
    target: str
    precision: str
    gpu: str | None = None  # the GPU model of a `tensorrt` plan; None for the other packages and in older manifests

    @property
    def rebuild_hint(self) -> str:
        return EXPORT_HINT if self.package == ONNXRUNTIME else REBUILD_HINT


@dataclass(frozen=True)
class EngineFiles:
    """The content of an engine directory, without its `config.json` and its subdirectories."""

    build: BuildInfo
    program: bytes  # the ONNX graph or the TensorRT plan
    checks: bytes


@dataclass(frozen=True)
class Manifest:
    """The content of `engine.json`."""

    build: BuildInfo
    sha256: dict[str, str]  # of the graph or plan and then of the self-check data, by file name
    weights_sha256: str  # of the model that it was made from; in format version 1, of the plan


def is_engine_directory(directory: Path) -> bool:
    return (directory / ENGINE_FILE).is_file()


def locate_weights(model: str | Path) -> Path:
    """Like `locate_model`, but raise `HrvrlError` if `model` is an engine directory."""
    if is_engine_directory(directory := locate_model(model)):
        raise HrvrlError(f"{model}: an engine directory holds no weights to convert; give the model that it came from")
    return directory


def write_engine(directory: Path, files: EngineFiles, weights_hash: str) -> None:
    """Write `files` to `directory` with their manifest. `weights_hash` identifies the model that they came from."""
    directory.mkdir(parents=True, exist_ok=True)
    contents = {PROGRAM_FILES[files.build.package]: files.program, CHECKS_FILE: files.checks}
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    manifest = Manifest(files.build, digests, weights_hash)
    write_json(directory / ENGINE_FILE, {"format_version": FORMAT_VERSION, **asdict(manifest)})


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of `directory`. Raises `HrvrlError` if it is damaged or has another format."""
    path = directory / ENGINE_FILE
    try:
        manifest = read_json(path)
        build = BuildInfo(**manifest["build"])
        digests = {name: manifest["sha256"][name] for name in (PROGRAM_FILES[build.package], CHECKS_FILE)}
        if manifest["format_version"] in range(1, FORMAT_VERSION + 1) and build.precision in TOLERANCES:
            return Manifest(build, digests, manifest.get("weights_sha256", digests[PROGRAM_FILES[build.package]]))
    except (HrvrlError, KeyError, TypeError):
        pass
    fix = "write the directory again with `hrvrl-fast export` or `hrvrl-fast build-trt`"
    raise HrvrlError(f"{path}: damaged, or written by another release of hrvrl-fast; {fix}")


def read_engine(directory: Path) -> EngineFiles:
    """Read what `write_engine` wrote to `directory`, and verify the checksums, since a damaged plan can crash TensorRT.

    Raises:
        HrvrlError: If a file is missing or damaged, or the manifest has another format.
    """
    manifest, contents = read_manifest(directory), []
    for name, digest in manifest.sha256.items():
        contents.append(path.read_bytes() if (path := directory / name).is_file() else b"")
        if hashlib.sha256(contents[-1]).hexdigest() != digest:
            raise HrvrlError(f"{path}: missing or damaged; copy the directory again, or {manifest.build.rebuild_hint}")
    return EngineFiles(manifest.build, *contents)


def get_weights_hash(directory: Path, segmenter: bool = False) -> str:
    """Return the SHA-256 digest of the weights of the model in `directory`, or with `segmenter` of its segmenter.

    An engine directory has the digest of the model that it was made from.
    """
    if is_engine_directory(directory):
        return read_manifest(directory / SEGMENTER_DIRECTORY if segmenter else directory).weights_sha256
    with (directory / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
