"""An engine's self-check: synthetic inputs and their fp32 outputs, which are stored beside its graph or plan."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hrvrl_fast.engines.exported.directory import ONNXRUNTIME, BuildInfo
from hrvrl_fast.engines.exported.session import Arrays, GraphSession
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.engines.tolerance import find_violation
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, BACKGROUND, VEIN, WHOLE, compute_region_bits, mask_subsets
from hrvrl_fast.spec import ModelSpec

CHECKED_SUBSETS: tuple[int, ...] = (WHOLE, ARTERY, VEIN, BACKGROUND)
CHECKED_PIXELS = np.s_[..., ::5, ::5]  # of a segmenter's output; an odd stride covers every phase of its pixel shuffle


class ToleranceError(HrvrlError):
    """An engine runs, but its outputs differ from its model's by more than the tolerance."""


@dataclass(frozen=True)
class Checks:
    """The content of `checks.npz`."""

    photos: np.ndarray  # [B, H, W, 3], passed to every input of the graph
    regions: np.ndarray  # [B, H, W]
    subsets: np.ndarray  # [S]
    outputs: Arrays  # [B, S, ...]

    @classmethod
    def from_reference(cls, size: int, subsets: Sequence[int], reference: Callable[[np.ndarray], Arrays]) -> "Checks":
        """Draw two phantoms of `size` pixels, and store the fp32 outputs of `reference` for each of `subsets`."""
        photos, labels = zip(*(draw_phantom(seed, size) for seed in range(2)), strict=True)
        pixels, regions = np.stack(photos), np.stack([compute_region_bits(plane) for plane in labels])
        rows = [_subsample_outputs(reference(masked)) for masked in mask_subsets(pixels, regions, subsets)]
        return cls(pixels, regions, np.array(subsets), {name: np.stack([r[name] for r in rows]) for name in rows[0]})

    @property
    def has_subsets(self) -> bool:
        """Whether the model runs on masked photographs."""
        return len(self.subsets) > 1

    def to_bytes(self) -> bytes:
        arrays = {"photos": self.photos, "regions": self.regions, "subsets": self.subsets, **self.outputs}
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Checks":
        arrays = dict(np.load(io.BytesIO(content)))
        return cls(arrays.pop("photos"), arrays.pop("regions"), arrays.pop("subsets"), arrays)

    def verify_session(self, session: GraphSession, spec: ModelSpec, build: BuildInfo, all_inputs: bool = True) -> None:
        """Run every batch size in every slot, which covers all contexts and CUDA graphs.

        With `all_inputs`, then run each stored photograph in each subset, which also covers the masking.

        Raises:
            ToleranceError: If an output of `session` exceeds the tolerance of `build.precision` for the model `spec`.
        """
        subsets, input_count, names = self.subsets.tolist(), len(session.input_shapes), list(self.outputs)
        masked = np.concatenate(mask_subsets(self.photos, self.regions, subsets))
        expected = {name: np.concatenate(values) for name, values in self.outputs.items()}

        def verify_outputs(outputs: Arrays, rows: np.ndarray) -> None:
            actual = {name: np.concatenate(values) for name, values in _subsample_outputs(outputs).items()}
            selected = {name: values[rows] for name, values in expected.items()}
            if violation := find_violation(actual, selected, spec, build.precision, "drawings"):
                raise ToleranceError(_describe_violation(violation, build))

        for batch_size in session.batch_sizes:
            rows = np.arange(batch_size) % len(masked)
            for _ in range(session.slot_count):
                verify_outputs(session.run_batch([masked[rows]] * input_count, output_names=names), rows)
        if all_inputs:
            outputs = session.run_batch([self.photos] * input_count, self.regions, subsets, names)
            verify_outputs(outputs, np.arange(len(masked)))


def _subsample_outputs(outputs: Arrays) -> Arrays:
    return {name: values[CHECKED_PIXELS] if name == "vessels" else values for name, values in outputs.items()}


def _describe_violation(violation: str, build: BuildInfo) -> str:
    noun, verb = ("graph", "export") if build.package == ONNXRUNTIME else ("engine", "rebuild")
    fix = f"another version of {build.package}" if build.precision == "fp32" else "--precision fp32"
    return f"the {build.precision} {noun} disagrees with its model: {violation}; {verb} it with {fix}"
