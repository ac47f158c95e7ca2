"""Every metric of a classifier, with its 95% bootstrap interval."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from hrvrl_fast.stats import intervals
from hrvrl_fast.stats.bootstrap import LANES, Metrics, Ranking, run_resamples, sum_weighted_bins
from hrvrl_fast.stats.intervals import TAIL, Estimate, Patients, create_estimate

BIN_COUNT = 10  # of equal width, for the calibration error
MACRO_METRICS = ("auroc", "aupr", "sensitivity", "specificity", "precision", "f1")
OVERALL = (
    *("auroc_macro", "auroc_micro", "aupr_macro", "aupr_micro", "accuracy", "sensitivity_macro", "specificity_macro"),
    *("precision_macro", "f1_macro", "kappa_quadratic", "calibration_error"),
)
REFERRAL = ("auroc_referral", "sensitivity_referral", "specificity_referral")
PER_CLASS = ("auroc", "aupr", "accuracy", "sensitivity", "specificity", "precision", "f1", "kappa", "calibration_error")


def bin_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the calibration bin index of each probability."""
    return np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(np.int16)


class Scorer(ABC):
    """Computes the metrics of one model on the resamples of its rows, whose patients are `groups` [n]."""

    overall_metrics: tuple[str, ...]
    class_metrics: tuple[str, ...] = ()
    groups: np.ndarray

    @abstractmethod
    def compute_metrics(self, weights: np.ndarray) -> Metrics:
        """Return overall metrics as [lanes], and `class_<metric>` as [K, lanes]. NaN where undefined."""

    def get_denominator_rows(self, metric: str, class_index: int | None) -> np.ndarray | None:
        """Return the mask of the rows in the denominator of `metric`, or None if it is not a proportion."""
        return None


class ReferralScorer:
    """The referral metrics of one model: the AUROC of its `scores` [n], and its decisions `referred` [n], if any."""

    def __init__(
        self, scores: np.ndarray, positive: np.ndarray, referred: np.ndarray | None, groups: np.ndarray
    ) -> None:
        self.scores, self.positive, self.referred, self.groups = scores, positive, referred, groups
        self.ranking = Ranking(scores, positive, groups)

    def compute_metrics(self, weights: np.ndarray) -> Metrics:
        """Return those of the `REFERRAL` metrics that are known, as [lanes]."""
        metrics = {"auroc_referral": self.ranking.compute_areas(weights)[0]}
        if self.referred is not None:
            bins = (2 * self.positive + self.referred).astype(np.int16)
            tn, fp, fn, tp = sum_weighted_bins(weights, self.groups, bins, np.ones(len(bins)), 4)
            metrics |= {"sensitivity_referral": tp / (tp + fn), "specificity_referral": tn / (tn + fp)}
        return metrics


class ClassificationScorer(Scorer):
    """One model's probabilities [n, K], sorted once so that scoring a resample needs no sort.

    `referable` [K] is the mask of the referable classes, and `referred` [n] holds the referral decisions.
    """

    overall_metrics, class_metrics = ("auroc_referral", *OVERALL), PER_CLASS

    def __init__(
        self,
        targets: np.ndarray,
        probabilities: np.ndarray,
        groups: np.ndarray,
        referable: np.ndarray | None = None,
        referred: np.ndarray | None = None,
    ) -> None:
        probabilities = np.asarray(probabilities, np.float64)
        self.class_count = probabilities.shape[1]
        self.targets, self.predicted = np.asarray(targets), probabilities.argmax(1)
        self.confidences = probabilities.max(1)
        self.groups = groups.astype(np.uint32)
        truth = self.targets[:, None] == np.arange(self.class_count)
        self.micro = Ranking(probabilities.ravel(), truth.ravel(), np.repeat(self.groups, self.class_count))
        self.rankings = [Ranking(*column, self.groups) for column in zip(probabilities.T, truth.T, strict=True)]
        self.referral = None
        if referable is not None:
            scores = probabilities[:, referable].sum(1)
            self.referral = ReferralScorer(scores, referable[self.targets], referred, self.groups)
        self.confusion_bins = (self.targets * self.class_count + self.predicted).astype(np.int16)
        # The confidence and the outcome of each row: for each class, and last for the predicted class.
        confidences = [
            *zip(probabilities.T, truth.T, strict=True),
            (self.confidences, self.predicted == self.targets),
        ]
        self.residuals = [(bin_probabilities(confidence), outcome - confidence) for confidence, outcome in confidences]

    def compute_metrics(self, weights: np.ndarray) -> Metrics:
        confusion = sum_weighted_bins(
            weights, self.groups, self.confusion_bins, np.ones(len(self.confusion_bins)), self.class_count**2
        )
        gaps = np.stack([sum_weighted_bins(weights, self.groups, *residual, BIN_COUNT) for residual in self.residuals])
        gaps /= confusion.sum(0)
        with np.errstate(invalid="ignore"):
            overall, per_class = compute_decision_metrics(confusion.reshape(self.class_count, self.class_count, -1))
            overall["auroc_micro"], overall["aupr_micro"] = self.micro.compute_areas(weights)
            per_class["auroc"], per_class["aupr"] = np.stack(
                [ranking.compute_areas(weights) for ranking in self.rankings], 1
            )
            overall |= {name: np.full(LANES, np.nan) for name in REFERRAL}
            overall |= self.referral.compute_metrics(weights) if self.referral else {}
            errors = np.abs(gaps).sum(1)
            per_class["calibration_error"], overall["calibration_error"] = errors[:-1], errors[-1]
            present = ~np.isnan(per_class["sensitivity"])
            for name in MACRO_METRICS:  # over the classes that occur; one that is never predicted counts as precision 0
                values = np.nan_to_num(per_class[name]) if name == "precision" else per_class[name]
                overall[f"{name}_macro"] = values.sum(0, where=present) / present.sum(0)
        return {**overall, **{f"class_{name}": values for name, values in per_class.items()}, "gaps": gaps}

    def get_denominator_rows(self, metric: str, class_index: int | None) -> np.ndarray | None:
        if metric == "accuracy":
            return np.ones(len(self.targets), bool)
        if metric == "precision":
            return self.predicted == class_index
        if metric in ("sensitivity", "specificity"):
            return (self.targets == class_index) == (metric == "sensitivity")
        return None


def compute_decision_metrics(confusion: np.ndarray) -> tuple[Metrics, Metrics]:
    """Return the overall and the one-vs-rest metrics of the counts [true, predicted, lanes]."""
    correct, actual, predicted = np.einsum("kkl->kl", confusion), confusion.sum(1), confusion.sum(0)
    total = actual.sum(0)
    errors = actual + predicted - 2 * correct
    distances = np.subtract.outer(np.arange(len(correct)), np.arange(len(correct))) ** 2.0
    expected_disagreement = (actual * (distances @ predicted)).sum(0) / total
    overall = {
        "accuracy": correct.sum(0) / total,
        "kappa_quadratic": 1 - np.einsum("ij,ijl->l", distances, confusion) / expected_disagreement,
    }
    per_class = {
        "accuracy": 1 - errors / total,
        "sensitivity": correct / actual,
        "specificity": 1 - (predicted - correct) / (total - actual),
        "precision": correct / predicted,
        "f1": 2 * correct / (actual + predicted),
        "kappa": 1 - errors * total / (actual * (total - predicted) + predicted * (total - actual)),
    }
    return overall, per_class


def estimate_percentiles(values: np.ndarray) -> Estimate:
    """Return the sample's value, and the percentiles of the resamples in which the metric is defined."""
    ordered = np.sort(values[1:][~np.isnan(values[1:])])
    if np.isnan(values[0]) or not len(ordered):
        return create_estimate(values[0])
    ranks = np.array([TAIL, 1 - TAIL]) * (len(ordered) + 1) - 1
    return create_estimate(values[0], *np.interp(ranks, np.arange(len(ordered)), ordered))


@dataclass(frozen=True)
class Bootstrap:
    """A model's metrics on the sample and on its resamples. With one seed, two models share their resamples."""

    scorer: Scorer
    metrics: Metrics

    @classmethod
    def from_sample(
        cls,
        targets: np.ndarray,
        probabilities: np.ndarray,
        patients: Patients = None,
        seed: int = 0,
        referable: np.ndarray | None = None,
        referred: np.ndarray | None = None,
    ) -> "Bootstrap":
        """Score `probabilities` [n, K] against the class indices `targets` [n], resampling whole `patients`.

        `referable` and `referred` are as for `ClassificationScorer`.
        """
        groups = intervals.factorize_patients(patients, len(targets))
        return cls.from_scorer(ClassificationScorer(targets, probabilities, groups, referable, referred), seed)

    @classmethod
    def from_scorer(cls, scorer: Scorer, seed: int = 0) -> "Bootstrap":
        """Run `scorer` on the sample, and on resamples of its patients."""
        metrics = run_resamples(scorer.compute_metrics, int(scorer.groups.max()) + 1, seed)
        if scorer.groups.max() == 0:  # one patient gives no estimate of the variance
            for values in metrics.values():
                values[..., 1:] = np.nan
        return cls(scorer, metrics)

    def summarize_overall(self) -> dict[str, Estimate]:
        """Return each overall metric as `{"value", "low", "high"}`, with None where it is undefined."""
        return {name: self._estimate_metric(name, None) for name in self.scorer.overall_metrics}

    def summarize_class(self, class_index: int) -> dict[str, Estimate]:
        """Return the one-vs-rest metrics of the class at `class_index`."""
        return {name: self._estimate_metric(name, class_index) for name in self.scorer.class_metrics}

    def estimate_difference(self, other: "Bootstrap") -> dict[str, Estimate]:
        """Return the paired differences from `other`, a model on the same rows and seed."""
        names = dict.fromkeys([*(name for name in REFERRAL if name in self.metrics), *self.scorer.overall_metrics])
        return {name: estimate_percentiles(self.metrics[name] - other.metrics[name]) for name in names}

    def _estimate_metric(self, metric: str, class_index: int | None) -> Estimate:
        estimate = estimate_percentiles(
            self.metrics[metric] if class_index is None else self.metrics[f"class_{metric}"][class_index]
        )
        value = estimate["value"]
        if value is None or estimate["low"] is None:
            return estimate
        if metric == "calibration_error":
            # Noise only adds to a sum of absolute gaps, so its low percentile is too high. By the triangle
            # inequality the true error is at least the sample's less the summed noise of the gaps.
            gaps = self.metrics["gaps"][-1 if class_index is None else class_index]
            noise = np.quantile(np.abs(gaps[:, 1:] - gaps[:, :1]).sum(0), 1 - TAIL)
            return {**estimate, "low": max(value - float(noise), 0.0)}
        if value in (0, 1) and (rows := self.scorer.get_denominator_rows(metric, class_index)) is not None:
            # Every resample of 5 successes in 5 scores 1. The exact interval has this closed form there.
            bound = TAIL ** (1 / intervals.compute_effective_count(self.scorer.groups[rows]))
            return create_estimate(value, value * bound, 1 - (1 - value) * bound)
        return estimate
