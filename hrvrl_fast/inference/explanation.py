"""`Explanation`, and its construction from an engine's scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hrvrl_fast.data.loading import Framed
from hrvrl_fast.engines.base import Images
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.explain.deletion import erase_by_maps, generate_random_map
from hrvrl_fast.explain.maps import REGION_SUBSETS, View, scale_signed_maps, weigh_signed_maps
from hrvrl_fast.explain.shapley import SUBSETS, compute_positive_shares, compute_shapley_values, get_equivalent_subsets
from hrvrl_fast.explain.targets import OutcomeKind, Target, combine_maps, find_predicted_index, resolve_target
from hrvrl_fast.inference.results import Prediction, create_predictions
from hrvrl_fast.regions import REGIONS, WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.outputs import compute_outputs


@dataclass(frozen=True, eq=False)
class Explanation(Prediction):
    """The attribution of a score to the regions and to positions. Maps are float32 [S, S] on `view.photo`.

    A notebook displays it as a picture.

    Attributes:
        outcome: What the score is: the referral score, the probability of a class or a label, or a predicted value.
        explained_class: "referral", or the name of that class, label or regression target.
        subset_scores: f(0) ... f(7), the score for each subset of the regions.
        shapley: The signed effect of each region. The three sum to f(7) - f(0).
        shares: The positive effects (for regression, the absolute effects), summing to 1. All 0 without evidence.
        has_evidence: False if no region raises the score, or if the score is at most half of its threshold.
        strength: The position of the picture's peak on the colour scale, from 0 to 1. A threshold is at 0.5.
    """

    outcome: OutcomeKind | None = None
    explained_class: str | None = None
    subset_scores: tuple[float, ...] = ()
    shapley: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    has_evidence: bool = False
    strength: float | None = None
    view: View | None = field(default=None, repr=False)
    target: Target | None = field(default=None, repr=False)

    @property
    def heatmap(self) -> np.ndarray | None:
        """The regions' maps, fused by their shares. Its peak is `strength` for a score with a threshold, or else 1."""
        return self.view.heatmap if self.view else None

    @property
    def region_maps(self) -> dict[str, np.ndarray]:
        """The Grad-CAM of each region shown alone, from 0 to 1."""
        return self.view.region_maps if self.view else {}

    @property
    def whole_map(self) -> np.ndarray | None:
        """The ordinary Grad-CAM of the whole photograph, from 0 to 1."""
        return self.view.whole_map if self.view else None

    @property
    def signed_map(self) -> np.ndarray | None:
        """The share-weighted mean of the regions' Grad-CAMs before the ReLU, unscaled. None except for regression."""
        return self.view.signed_map if self.view and self.outcome == "value" else None

    def to_png(self) -> bytes:
        """Return a PNG file of the photograph and its maps, with a caption and the colour scale.

        Raises:
            HrvrlError: If this result is not `ok`.
        """
        if self.view is None or self.target is None or self.strength is None:
            raise HrvrlError(f"no picture for a photograph that is {self.status}: {self.reason}")
        from hrvrl_fast.reports.explanation_figure import render_explanation_figure  # imports matplotlib

        return render_explanation_figure(
            self.view, self.target, self.outputs, list(self.shapley.values()), self.strength
        )

    def _repr_png_(self) -> bytes | None:
        """IPython's display hook. None selects the text representation."""
        return self.to_png() if self.view else None


class Explainer:
    """Builds the explanations of the target that `class_name` selects, as for `resolve_target`.

    Raises:
        HrvrlError: If `classifier` has no such target.
    """

    def __init__(self, classifier: ClassifierSpec, class_name: str | None) -> None:
        self._classifier, self._target = classifier, resolve_target(classifier, class_name)
        self._output_targets = [Target(classifier, index) for index in range(len(classifier.classes))]

    def create_explanations(
        self, batch: Sequence[Framed], regions: np.ndarray, logits: np.ndarray, maps: np.ndarray
    ) -> list[Explanation]:
        """Explain the photographs of `batch`. No result keeps a reference to an array of the whole batch.

        Args:
            batch: B framed photographs.
            regions: Their region bits, uint8 [B, S, S].
            logits: The logits [B, 8, K] of all subsets.
            maps: The signed maps [B, 7, K, h, w] of the nonempty subsets.
        """
        classifier, outputs = self._classifier, compute_outputs(self._classifier, logits)
        targets = [
            self._target or self._output_targets[find_predicted_index(classifier, row)] for row in outputs[:, WHOLE]
        ]
        present = np.bitwise_or.reduce(regions.reshape(len(batch), -1), axis=1, keepdims=True)
        equivalents = np.arange(len(batch))[:, None], get_equivalent_subsets(present)
        scores = outputs.sum(-1, where=np.array([target.members for target in targets])[:, None])[equivalents]
        effects = compute_shapley_values(scores)
        all_shares = compute_positive_shares(np.abs(effects) if classifier.task == "regression" else effects)
        all_maps = np.zeros((len(batch), len(SUBSETS), *maps.shape[-2:]), np.float32)
        all_maps[:, 1:] = combine_maps(targets, logits[:, 1:], maps)
        all_maps = all_maps[equivalents]
        has_peaks = ((all_maps[:, REGION_SUBSETS].max((2, 3)) > 0) & (all_shares > 0)).any(1).tolist()

        results = []
        for index, prediction in enumerate(create_predictions(classifier, outputs[:, WHOLE])):
            target, framed, subset_scores = targets[index], batch[index], scores[index].tolist()
            coarse, shares = all_maps[index].copy(), all_shares[index].copy()
            strength = _compute_strength(target, subset_scores[WHOLE], coarse, shares, has_peaks[index])
            if not strength:
                shares[:] = 0
            share_values, peak = shares.tolist(), 1.0 if target.threshold is None else strength
            results.append(
                Explanation(
                    **vars(prediction),
                    outcome=target.outcome,
                    explained_class=target.name,
                    subset_scores=tuple(subset_scores),
                    shapley=dict(zip(REGIONS, effects[index].tolist(), strict=True)),
                    shares=dict(zip(REGIONS, share_values, strict=True)),
                    has_evidence=any(share_values),
                    strength=strength,
                    view=View(framed.pixels, framed.frame, regions[index].copy(), coarse, shares, peak),
                    target=target,
                )
            )
        return results


def _compute_strength(target: Target, score: float, coarse: np.ndarray, shares: np.ndarray, has_peak: bool) -> float:
    """Return `Explanation.strength`. `has_peak` is whether a region with a share has a positive map in `coarse`."""
    if target.outcome == "value":
        fused = scale_signed_maps(weigh_signed_maps(coarse, shares).sum(0), target.classifier.target_deviation)
        return float(np.abs(fused).max())
    # A positive decision without shares is pictured with the map of the whole photograph.
    is_pictured = has_peak or (target.reaches_threshold(score) and not shares.any())
    return target.compute_strength(score) if is_pictured else 0.0


def compute_deletion_curves(
    classifier: ClassifierSpec, explanation: Explanation, compute_logits: Callable[[Images, ExecutionPlan], np.ndarray]
) -> np.ndarray:
    """Implement `Screener.deletion_curves`. `compute_logits` returns the logits [B, K] of B framed photographs."""
    view, target, plan = explanation.view, explanation.target, explanation.plan
    if view is None or target is None or plan is None:
        raise HrvrlError(f"no deletion curve for a photograph that is {explanation.status}")
    maps = [view.heatmap, generate_random_map(view.photo)]
    logits = compute_logits(erase_by_maps(view.photo, maps, view.frame.compute_fundus_mask()), plan)
    scores = target.compute_scores(compute_outputs(classifier, logits))
    return np.array([[explanation.subset_scores[WHOLE], *row, scores[-1]] for row in scores[:-1].reshape(2, -1)])
