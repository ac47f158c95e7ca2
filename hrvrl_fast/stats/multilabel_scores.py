"""The metrics of a multilabel model. Each label is scored on the rows in which it is known."""

import numpy as np

from hrvrl_fast.stats.bootstrap import Metrics, Ranking, sum_weighted_bins
from hrvrl_fast.stats.scores import MACRO_METRICS, Scorer, compute_decision_metrics


class MultilabelScorer(Scorer):
    """The `probabilities` and `decisions` [n, K] of one model, against `targets` [n, K] of 0, 1 or NaN."""

    overall_metrics = ("auroc_micro", "aupr_micro", "f1_micro", *(f"{name}_macro" for name in MACRO_METRICS))
    class_metrics = (*MACRO_METRICS, "accuracy", "kappa")

    def __init__(
        self, targets: np.ndarray, probabilities: np.ndarray, decisions: np.ndarray, groups: np.ndarray
    ) -> None:
        self.known, self.positive, self.decisions = ~np.isnan(targets), targets == 1, decisions
        self.probabilities, self.groups = probabilities, groups.astype(np.uint32)
        rows, labels = np.nonzero(self.known)
        self.cell_groups = self.groups[rows]
        self.micro = Ranking(probabilities[self.known], self.positive[self.known], self.cell_groups)
        self.rankings = [
            Ranking(scores[known], positive[known], self.groups[known])
            for scores, positive, known in zip(probabilities.T, self.positive.T, self.known.T, strict=True)
        ]
        outcomes = (2 * self.positive + decisions)[self.known]
        self.confusion_bins = (outcomes * len(self.rankings) + labels).astype(np.int16)  # in [true, predicted, label]

    def compute_metrics(self, weights: np.ndarray) -> Metrics:
        label_count, ones = len(self.rankings), np.ones(len(self.confusion_bins))
        counts = sum_weighted_bins(weights, self.cell_groups, self.confusion_bins, ones, 4 * label_count)
        with np.errstate(invalid="ignore"):
            binary = compute_decision_metrics(counts.reshape(2, 2, -1))[1]
            per_label = {name: values[1].reshape(label_count, -1) for name, values in binary.items()}
            areas = np.stack([ranking.compute_areas(weights) for ranking in self.rankings], 1)
            per_label["auroc"], per_label["aupr"] = areas
            overall = {"f1_micro": compute_decision_metrics(counts.reshape(2, 2, label_count, -1).sum(2))[1]["f1"][1]}
            overall["auroc_micro"], overall["aupr_micro"] = self.micro.compute_areas(weights)
            present = ~np.isnan(per_label["auroc"])  # the labels with positive and negative cases
            for name in MACRO_METRICS:  # a label that is never predicted counts as precision 0
                overall[f"{name}_macro"] = np.nan_to_num(per_label[name]).sum(0, where=present) / present.sum(0)
        return overall | {f"class_{name}": values for name, values in per_label.items()}

    def get_denominator_rows(self, metric: str, class_index: int | None) -> np.ndarray | None:
        masks = {"sensitivity": self.positive, "specificity": ~self.positive, "precision": self.decisions}
        mask = self.known if metric == "accuracy" else masks.get(metric)
        return None if mask is None else (mask & self.known)[:, class_index]
