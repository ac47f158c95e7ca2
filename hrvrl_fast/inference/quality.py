"""The learned part of the gate: a small classifier whose first class is "good" and whose others are the defects.

`quality_score` is the probability of "good". The model's referral threshold applies to the sum of the other classes.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, get_args

import cv2
import numpy as np

from hrvrl_fast.data.gate import (
    QUALITY_DIRECTORY,
    QUALITY_MODEL,
    describe_modality_mismatch,
    detect_modality,
    is_modality_accepted,
)
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.base import Engine
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize, Precision
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import (
    BUNDLED_DIRECTORY,
    ENGINE_FILE,
    ClassifierSpec,
    Framing,
    Modality,
    ModelSpec,
    locate_model,
)
from hrvrl_fast.stats.calibration import softmax

WIDEFIELD: Modality = "ultra-widefield"
REASONS = {
    "blur": "blurred or hazy: refocus, clean the lens and retake it; a cataract has the same effect",
    "shadow": "a shadow hides the retina: centre the camera on the pupil, let the pupil widen, and retake it",
    "glare": "glare hides the retina: correct the camera's distance and flash, lift the eyelid, and retake it",
    "not-fundus": "not a fundus photograph",
}
CLASSES = ("good", *REASONS, WIDEFIELD)
MIN_MODALITY_FRACTION = 0.05  # of the training photographs; a few stray files do not teach a model their modality
SURVEY_BATCH_SIZE = 32


class Assessment(NamedTuple):
    """The `quality_score` of a photograph, from 0 to 1, and the `reason` for refusing it, or "" to accept it."""

    score: float
    reason: str


@dataclass(frozen=True)
class Survey:
    """The `modalities` of a set of photographs, and the fraction that the gate would refuse for a model of them.

    `refused_fraction` is None if a disc is smaller than the gate's input, because an enlarged disc looks blurred.
    """

    modalities: tuple[Modality, ...]
    refused_fraction: float | None


def locate_quality_model(model: str | Path) -> Path:
    """Return the directory of the quality model for `model`: an engine directory's own, or else the bundled one."""
    directory = locate_model(model)
    has_quality_model = (directory / ENGINE_FILE).is_file() and (directory / QUALITY_DIRECTORY).is_dir()
    return directory / QUALITY_DIRECTORY if has_quality_model else BUNDLED_DIRECTORY / QUALITY_MODEL


class QualityGate:
    """Scores the photographs that go to `model`, on its engine and `device`. Calls are thread-safe.

    `precision` is that of `model`. The gate runs in fp32 if it is "fp32", and otherwise as with "auto".

    Attributes:
        directory: The quality model's directory.
        framing: The (framing, size) of the gate's input, for `load_framings`.
        modalities: What `model` was trained on, for `load_framings`.
        threshold: The lowest `quality_score` that is accepted.
    """

    def __init__(self, model: str | Path, device: str = "auto", precision: Precision = "auto") -> None:
        model_directory, self.directory = locate_model(model), locate_quality_model(model)
        self.modalities = (ModelSpec.read(model_directory).classifier or ClassifierSpec).modalities
        spec = ModelSpec.read(self.directory).classifier
        if not (spec and spec.referral and spec.classes == CLASSES):
            raise HrvrlError(f"{self.directory}: is not a quality model of this release; create the directory again")
        self.framing: tuple[Framing, int] = spec.framing, spec.input_size
        self.threshold, self._temperature = 1 - spec.referral.threshold, spec.temperature
        self._engine = _open_quality_engine(model_directory, self.directory, device, precision)

    def plan_job(self, photo_count: int | None) -> ExecutionPlan:
        """Return the plan to pass to each `submit` of a job of `photo_count` photographs (None if unbounded)."""
        return self._engine.plan_job(JobSize(photo_count, is_auxiliary=True))

    def submit(self, discs: Any, plan: ExecutionPlan) -> Callable[[], list[Assessment]]:
        """Start scoring `discs`, a batch in `framing`, and return the function that waits for the assessments."""
        wait_for_scores = self._engine.submit(discs, None, (WHOLE,), plan)
        return lambda: self.assess_logits(wait_for_scores().logits[:, 0], self.modalities)

    def compute_logits(self, discs: np.ndarray) -> np.ndarray:
        """Return the logits [B, K] of `discs`, uint8 [B, size, size, 3], as a job of its own."""
        return self._engine.run(discs).logits[:, 0]

    def assess_logits(self, logits: np.ndarray, modalities: Collection[str]) -> list[Assessment]:
        """Convert `logits` [B, K] to assessments, for a model that was trained on `modalities`."""
        probabilities = softmax(logits, self._temperature)
        if WIDEFIELD in modalities:
            probabilities[:, 0] += probabilities[:, -1]
            probabilities[:, -1] = 0
        scores, defect_indices = probabilities[:, 0].clip(max=1).tolist(), probabilities[:, 1:].argmax(1).tolist()
        reasons = [*REASONS.values(), describe_modality_mismatch(WIDEFIELD, modalities)]
        return [
            Assessment(score, "" if score >= self.threshold else reasons[index])
            for score, index in zip(scores, defect_indices, strict=True)
        ]

    def warm_up(self) -> None:
        """Compile and tune the engine for an unbounded job."""
        self.submit([np.zeros((self.framing[1], self.framing[1], 3), np.uint8)], self.plan_job(None))()

    def close(self) -> None:
        """Release the device's memory."""
        self._engine.close()


def _open_quality_engine(model_directory: Path, directory: Path, device: str, precision: Precision) -> Engine:
    if not (model_directory / ENGINE_FILE).is_file():
        return open_engine(directory, device, "fp32" if precision == "fp32" else "auto")
    if directory.parent == model_directory:
        return open_engine(directory, device)
    from hrvrl_fast.engines.numpy_engine import NumpyEngine

    log.warning("%s: has no quality model, so the gate runs slowly on the CPU; build it again", model_directory)
    return NumpyEngine(directory)


def survey_photos(discs: Iterable[np.ndarray], device: str = "auto") -> Survey:
    """Find the modalities of `discs`, one or more RGB uint8 squares of any size in the `disc` framing."""
    gate, rule_modalities, batches = QualityGate(BUNDLED_DIRECTORY / QUALITY_MODEL, device, "fp32"), [], []
    size, is_enlarged = gate.framing[1], False
    for batch in batched(discs, SURVEY_BATCH_SIZE):
        is_enlarged |= min(map(len, batch)) < size
        pixels = np.stack([cv2.resize(disc, (size, size), interpolation=cv2.INTER_AREA) for disc in batch])
        rule_modalities += [detect_modality(disc[::4, ::4].reshape(-1, 3).T) for disc in pixels]
        batches.append(gate.compute_logits(pixels))
    gate.close()
    logits = np.concatenate(batches)
    counts = Counter(rule_modalities)
    widefield_indices = np.flatnonzero(logits.argmax(1) == CLASSES.index(WIDEFIELD))
    counts[WIDEFIELD] = len(widefield_indices)  # a grey ultra-widefield photograph has both modalities
    counts["color"] -= sum(rule_modalities[index] == "color" for index in widefield_indices)
    modalities = tuple(name for name in get_args(Modality) if counts[name] >= MIN_MODALITY_FRACTION * len(logits))
    refused = [
        bool(assessment.reason) or not is_modality_accepted(modality, modalities)
        for assessment, modality in zip(gate.assess_logits(logits, modalities), rule_modalities, strict=True)
    ]
    return Survey(modalities, None if is_enlarged else float(np.mean(refused)))
