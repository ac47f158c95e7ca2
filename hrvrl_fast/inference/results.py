"""The results of `Screener` and `Segmenter`: one for each photograph, usable or not."""

import math
import os
from dataclasses import dataclass, field, fields
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hrvrl_fast.data.framing import Frame
from hrvrl_fast.data.masks import paint_av, restore_labels
from hrvrl_fast.runtime.plan import ExecutionPlan
from hrvrl_fast.runtime.redaction import redact_message, redact_path
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.stats.referral import compute_referral_scores, decide_referral
from hrvrl_fast.stats.thresholds import decide_labels

Status = Literal["ok", "ungradable", "unreadable"]


@dataclass(frozen=True, eq=False)
class Result:
    """Unless `status` is "ok", `reason` says why, and the output fields are None or empty."""

    status: Status = "ok"
    reason: str = ""
    path: Path | None = None  # None for a photograph in memory
    plan: ExecutionPlan | None = field(default=None, repr=False)  # of the job that produced it
    eye: Literal["left", "right"] | None = None  # a DICOM file's laterality
    quality_score: float | None = None  # from 0 to 1, also if refused; None if the quality network did not run
    model_name: str = ""
    model_hash: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON values, without images and maps. `image` replaces `path`.

        An absolute path is reduced to its last component, in `image` and in `reason`.
        """
        values = {item.name: _convert_to_json(getattr(self, item.name)) for item in fields(self) if item.repr}
        image = self.path and os.fsencode(redact_path(self.path)).decode(errors="backslashreplace")
        values["reason"] = redact_message(self.reason, [self.path.parent] if self.path else [])
        del values["path"]
        return {"image": image, **values}


def _convert_to_json(value: Any) -> Any:
    """Convert tuples to lists, NumPy scalars to Python's, and NaN and infinities, which JSON lacks, to None."""
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, eq=False)
class Prediction(Result):
    """The output of a classification, multilabel or regression model.

    Attributes:
        prediction: The likeliest class, the labels that reach their thresholds, or the value in the target's units.
        probabilities: The calibrated probability of each class or label, by name. Empty for regression.
        refer: None if the model has no referral threshold; True for a photograph that was not graded.
        referral_score: The summed probability of `referable_classes`.
        referral_threshold: The `referral_score` from which `refer` is True.
        referable_classes: Empty if the model has no referral threshold.
        prediction_name: The display name of the likeliest class.
        target_name: What a regression model predicts.
    """

    prediction: str | tuple[str, ...] | float | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    refer: bool | None = None
    referral_score: float | None = None
    referral_threshold: float | None = None
    referable_classes: tuple[str, ...] = ()
    prediction_name: str | None = None
    target_name: str | None = None

    @property
    def outputs(self) -> list[float]:
        """The probabilities in the order of the model's classes, or the one value of a regression model."""
        return [self.prediction] if isinstance(self.prediction, float) else list(self.probabilities.values())


def get_ungraded_fields(classifier: ClassifierSpec) -> dict[str, Any]:
    """Return the fields of a `Prediction` of `classifier` for a photograph that was not graded."""
    if referral := classifier.referral:
        return {"refer": True, "referral_threshold": referral.threshold, "referable_classes": referral.classes}
    return {"target_name": classifier.classes[0]} if classifier.task == "regression" else {}


def create_predictions(classifier: ClassifierSpec, outputs: np.ndarray) -> list[Prediction]:
    """Return a prediction for each row of `outputs` [B, K], which are those of `compute_outputs`."""
    classes, rows, constants = classifier.classes, outputs.tolist(), get_ungraded_fields(classifier)
    columns: dict[str, list[Any]] = {}
    if classifier.task == "regression":
        columns["prediction"] = [value for (value,) in rows]
    else:
        columns["probabilities"] = [dict(zip(classes, row, strict=True)) for row in rows]
    if classifier.task == "multilabel":
        columns["prediction"] = [tuple(compress(classes, row)) for row in decide_labels(classifier, outputs).tolist()]
    elif classifier.task == "classification":
        columns["prediction"] = [classes[index] for index in outputs.argmax(1).tolist()]
        columns["prediction_name"] = list(map(classifier.get_display_name, columns["prediction"]))
    if referral := classifier.referral:
        columns["referral_score"] = compute_referral_scores(outputs, classes, referral.classes).tolist()
        columns["refer"] = decide_referral(outputs, classes, referral).tolist()
    return [
        Prediction(**constants | dict(zip(columns, values, strict=True)))
        for values in zip(*columns.values(), strict=True)
    ]


def create_prediction(classifier: ClassifierSpec, logits: np.ndarray) -> Prediction:
    """Return the prediction for one photograph's `logits` [K]."""
    return create_predictions(classifier, compute_outputs(classifier, logits[None]))[0]


@dataclass(frozen=True, eq=False)
class Embedding(Result):
    """`embedding` is the mean of the encoder's last feature map."""

    embedding: np.ndarray | None = field(default=None, repr=False)  # float32 [D]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"embedding": None if self.embedding is None else self.embedding.tolist()}


@dataclass(frozen=True, eq=False)
class Segmentation(Result):
    """The segmenter's output on its square input. `labels` and `mask` are computed on each access."""

    photo: np.ndarray | None = field(default=None, repr=False)  # RGB uint8 [S, S, 3]
    probabilities: np.ndarray | None = field(default=None, repr=False)  # float32 [3, S, S]: artery, vein, vessel
    frame: Frame | None = field(default=None, repr=False)

    @property
    def labels(self) -> np.ndarray | None:
        """Uint8 [H, W]: 1 artery, 2 vein, 3 crossing, 0 neither."""
        if self.probabilities is None or self.frame is None:
            return None
        return restore_labels(self.probabilities, self.frame, compiled=bool(self.plan and self.plan.compiled_loading))

    @property
    def mask(self) -> np.ndarray | None:
        """RGB uint8 [H, W, 3]: red artery, blue vein, green crossing."""
        return None if (labels := self.labels) is None else paint_av(labels)
