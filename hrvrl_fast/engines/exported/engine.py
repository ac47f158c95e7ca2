"""The engine interface for an engine directory, on any runtime."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hrvrl_fast.data.tiling import segment_by_patches
from hrvrl_fast.engines.base import Engine, Images, Scores, SegmenterEngine
from hrvrl_fast.engines.exported.checks import Checks
from hrvrl_fast.engines.exported.directory import (
    SEGMENTER_DIRECTORY,
    BuildInfo,
    is_engine_directory,
    read_engine,
    read_manifest,
)
from hrvrl_fast.engines.exported.session import GraphSession
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan, Precision
from hrvrl_fast.spec import STRIDE, ModelSpec

# Takes the build record, the graph or plan, the requested device, and whether the inputs will be masked.
SessionLoader = Callable[[BuildInfo, bytes, str, bool], GraphSession]

EXECUTIONS_PER_BATCH = 7  # so that a batch of explanations, 7 subsets each, divides evenly among the executions


def _open_verified_session(
    directory: Path, spec: ModelSpec, load_session: SessionLoader, device: str, precision: Precision
) -> GraphSession:
    files = read_engine(directory)
    build, checks = files.build, Checks.from_bytes(files.checks)
    try:
        if precision not in ("auto", build.precision):
            raise HrvrlError(f"built in {build.precision}, not {precision}; omit --precision, or {build.rebuild_hint}")
        session = load_session(build, files.program, device, checks.has_subsets)
        try:
            checks.verify_session(session, spec, build, all_inputs=session.device_name != "cpu")
        except BaseException:
            session.close()
            raise
    except HrvrlError as error:
        raise HrvrlError(f"{directory}: {error}") from error
    return session


class ExportedEngine(Engine):
    """The encoder or classifier in `directory`. `precision` must be "auto" or the precision of the build."""

    def __init__(self, directory: Path, load_session: SessionLoader, device: str, precision: Precision) -> None:
        self.spec = ModelSpec.read(directory)
        self._session = _open_verified_session(directory, self.spec, load_session, device, precision)
        self.device_name, self.batch_size = self._session.device_name, EXECUTIONS_PER_BATCH * self._session.capacity

    def run(
        self,
        photos: np.ndarray,
        regions: np.ndarray | None = None,
        subsets: Sequence[int] = (WHOLE,),
        plan: ExecutionPlan | None = None,
    ) -> Scores:
        maps_name = "signed_maps" if "signed_maps" in self._session.output_shapes else "maps"  # of format version 1
        names = ("logits", "embedding", maps_name) if self.spec.classifier else ("embedding",)
        outputs = self._session.run_batch([np.asarray(photos)], regions, subsets, names)
        if self.spec.classifier:
            return Scores(*outputs.values())
        logits, map_size = outputs["embedding"][..., :0], self.spec.input_size // STRIDE
        return Scores(logits, outputs["embedding"], logits.reshape(*logits.shape, map_size, map_size))

    def describe(self) -> str:
        return self._session.description

    def close(self) -> None:
        self._session.close()


class ExportedSegmenter(SegmenterEngine):
    """The segmenter in `directory`. Raises `HrvrlError` if the directory was written without one."""

    def __init__(self, directory: Path, load_session: SessionLoader, device: str) -> None:
        if not is_engine_directory(subdirectory := directory / SEGMENTER_DIRECTORY):
            fix = f"{read_manifest(directory).build.rebuild_hint} and --segmenter MODEL"
            raise HrvrlError(f"{directory}: has no artery/vein segmenter; {fix}")
        self.spec = ModelSpec.read(subdirectory)
        self._session = _open_verified_session(subdirectory, self.spec, load_session, device, "auto")
        self.device_name, self.batch_size = self._session.device_name, self._session.capacity * self._session.slot_count

    def _predict_vessels(self, *inputs: np.ndarray) -> np.ndarray:
        return self._session.run_batch(inputs, output_names=["vessels"])["vessels"][:, 0]

    def run(self, photos: Images, plan: ExecutionPlan | None = None) -> list[np.ndarray]:
        assert self.spec.segmenter is not None
        if self.spec.segmenter.context:
            return segment_by_patches(np.asarray(photos), self._predict_vessels)
        return list(self._predict_vessels(np.asarray(photos)))

    def close(self) -> None:
        self._session.close()
