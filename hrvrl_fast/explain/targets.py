"""The quantity that an explanation attributes: the referral score, a probability or a predicted value.

The Grad-CAM of a function g of the logits z is sum_k dg/dz_k M_k, where M_k is the signed map of logit k. For the
referral score, g is its log-odds, logsumexp(z_referable / T) - logsumexp(z_other / T). Up to the factor 1 / T, its
gradient is the softmax within the referable classes, and minus the softmax within the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.spec import ClassifierSpec, TaskKind
from hrvrl_fast.stats.calibration import softmax
from hrvrl_fast.stats.referral import get_referable_mask
from hrvrl_fast.stats.thresholds import get_thresholds
from hrvrl_fast.tables.labels import find_class_indices

OutcomeKind = Literal["referral", "class", "label", "value"]

REFERRAL, PREDICTED = "referral", "predicted"  # the keywords of `--class`
TASK_OUTCOMES: dict[TaskKind, OutcomeKind] = {"classification": "class", "multilabel": "label", "regression": "value"}
MIN_THRESHOLD_FRACTION = 0.5  # a score of at most this fraction of its threshold has no evidence


@dataclass(frozen=True)
class Target:
    """The referral score of `classifier` if `index` is None, or else its output at `index`."""

    classifier: ClassifierSpec
    index: int | None

    @classmethod
    def from_names(cls, classifier: ClassifierSpec, outcome: str, name: str) -> "Target":
        """Return the target of `classifier` that has this `outcome` and `name`."""
        return cls(classifier, None if outcome == REFERRAL else classifier.classes.index(name))

    @property
    def outcome(self) -> OutcomeKind:
        return "referral" if self.index is None else TASK_OUTCOMES[self.classifier.task]

    @property
    def name(self) -> str:
        return REFERRAL if self.index is None else self.classifier.classes[self.index]

    @property
    def display_name(self) -> str:
        return REFERRAL if self.index is None else self.classifier.get_display_name(self.name)

    @cached_property
    def threshold(self) -> float | None:
        """The decision threshold of the referral score or of a label."""
        if self.index is None:
            assert self.classifier.referral is not None
            return self.classifier.referral.threshold
        return get_thresholds(self.classifier)[self.index] if self.outcome == "label" else None

    @cached_property
    def members(self) -> np.ndarray:
        """The boolean mask [K] of the outputs whose sum is the score."""
        classes, referral = self.classifier.classes, self.classifier.referral
        if referral and self.index is None:
            return get_referable_mask(classes, referral.classes)
        return np.arange(len(classes)) == self.index

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the scores [...] of `outputs` [..., K], as `compute_outputs` gives them."""
        return outputs[..., self.members].sum(-1)

    def reaches_threshold(self, score: float) -> bool:
        """Return whether this target has a threshold, and `score` is at least that."""
        return self.threshold is not None and score >= self.threshold

    def compute_strength(self, score: float) -> float:
        """Return the position of the probability `score` on the colour scale, from 0 to 1.

        Without a threshold it is `score`. Otherwise the threshold is at 0.5, and the scale starts at
        `MIN_THRESHOLD_FRACTION` of it.
        """
        if (threshold := self.threshold) is None:
            return score
        return float(np.interp(score, [MIN_THRESHOLD_FRACTION * threshold, threshold, 1], [0, 0.5, 1]))


def combine_maps(targets: Sequence[Target], logits: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return the signed Grad-CAMs [B, S, h, w] of `targets`, which are B referral scores or B single outputs.

    `maps` [B, S, K, h, w] are the signed maps of `logits` [B, S, K]. Rectified maps give an approximation of the
    referral score's, which lacks each class's negative part.
    """
    if (referral := targets[0]).index is not None:
        return maps[np.arange(len(maps)), :, np.array([target.index for target in targets])]
    gradients = np.empty(logits.shape, np.float32)
    for sign, classes in (1, referral.members), (-1, ~referral.members):
        gradients[..., classes] = sign * softmax(logits[..., classes], referral.classifier.temperature)
    return np.einsum("bsk,bskhw->bshw", gradients, maps)


def resolve_target(classifier: ClassifierSpec, class_name: str | None) -> Target | None:
    """Return the target that `class_name` selects, or None if it is each photograph's prediction.

    The default is the referral score if `classifier` has one. A class's name has priority over a keyword, and a keyword
    over a display name.

    Raises:
        HrvrlError: If `class_name` is no keyword, class or display name, or `classifier` has no referral score.
    """
    if class_name is None:
        return Target(classifier, None) if classifier.referral else None
    name, keywords = str(class_name), [PREDICTED, *([REFERRAL] if classifier.referral else [])]
    if (index := find_class_indices([name], classifier.classes).item()) >= 0:
        return Target(classifier, index)
    if (keyword := name.strip().casefold()) in keywords:
        return Target(classifier, None) if keyword == REFERRAL else None
    if (index := find_class_indices([name], classifier.display_names).item()) >= 0:
        return Target(classifier, index)
    problem = "the model has no referral threshold" if keyword == REFERRAL else f"there is no class {name!r}"
    raise HrvrlError(
        f"{problem}; choose from {format_names(classifier.classes)}, or {' or '.join(map(repr, keywords))}"
    )


def find_predicted_index(classifier: ClassifierSpec, outputs: np.ndarray) -> int:
    """Return the index in `outputs` [K] of the likeliest class, or of the label highest relative to its threshold."""
    if classifier.task != "multilabel":
        return int(outputs.argmax())
    pairs = zip(outputs, get_thresholds(classifier), strict=True)
    return int(np.argmax([np.interp(score, [0, threshold, 1], [0, 0.5, 1]) for score, threshold in pairs]))
