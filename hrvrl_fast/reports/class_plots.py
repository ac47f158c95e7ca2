"""The plots of classes and labels: ROC and precision-recall curves, the confusion matrix and reliability."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hrvrl_fast.reports import summary
from hrvrl_fast.reports.plots import (
    COLOURS,
    DIAGONAL_STYLE,
    FIGURE_SIZE,
    UNIT_SQUARE,
    create_plot,
    escape_label,
    get_colour,
)
from hrvrl_fast.stats.intervals import compute_effective_count, compute_exact_interval
from hrvrl_fast.stats.multilabel_scores import MultilabelScorer
from hrvrl_fast.stats.scores import ClassificationScorer, bin_probabilities

REFERRAL_STYLE: dict[str, Any] = {"color": "#1c2430", "linewidth": 2.4}
MAX_CURVE_POINTS = 2000
MAX_ANNOTATED_CLASSES = 12  # above it, the confusion matrix shows no counts

RankingScorer = ClassificationScorer | MultilabelScorer


def plot_classes(result: summary.Result, scorer: RankingScorer) -> dict[str, Figure]:
    """Return the plots of `result`, whose scored rows are those of `scorer`, by caption."""
    markers = " A dot marks each label's threshold." if isinstance(scorer, MultilabelScorer) else ""
    figures = {
        f"ROC curves, with their areas.{markers}": _plot_roc(result, scorer),
        "Precision against recall, with average precisions.": _plot_precision_recall(result, scorer),
    }
    if isinstance(scorer, ClassificationScorer):
        unit = summary.UNITS[result["level"]]
        figures["Confusion matrix, shaded by the fraction of each true class."] = _plot_confusion_matrix(result)
        figures[f"Reliability, with 95% intervals. Bars: the fraction of {unit}."] = _plot_reliability(scorer)
    return figures


def _iterate_curves(
    result: summary.Result, scorer: RankingScorer, metric: str
) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, Any]]]:
    """Yield false and true positives, and a line style, for each class that has a curve and for the micro average."""
    classes = zip(result["per_class"].items(), scorer.rankings, strict=True)
    lines: list[tuple[Any, ...]] = [
        (ranking, name, values[metric], {"color": get_colour(k)}) for k, ((name, values), ranking) in enumerate(classes)
    ]
    if len(lines) > len(COLOURS):  # too many to tell apart
        lines = [(ranking, "", area, {"color": get_colour(0), "alpha": 0.3}) for ranking, _, area, _ in lines]
    if isinstance(scorer, ClassificationScorer) and scorer.referral and metric == "auroc":
        lines.insert(0, (scorer.referral.ranking, "referable", result["auroc_referral"], REFERRAL_STYLE))
    lines.append((scorer.micro, "micro average", result[f"{metric}_micro"], {"color": "#444444", "linestyle": "--"}))
    for ranking, name, area, style in lines:
        if area["value"] is not None:
            fp, tp = ranking.compute_curve()
            points = np.linspace(0, len(tp) - 1, min(len(tp), MAX_CURVE_POINTS)).round().astype(int)
            label = f"{escape_label(name)}: {area['value']:.3f}" if name else None
            yield fp[points], tp[points], {"linewidth": 1.4, "label": label, **style}


def _plot_roc(result: summary.Result, scorer: RankingScorer) -> Figure:
    figure, axes = create_plot("1 - specificity", "Sensitivity", *FIGURE_SIZE)
    axes.plot([0, 1], [0, 1], **DIAGONAL_STYLE)
    for fp, tp, style in _iterate_curves(result, scorer, "auroc"):
        axes.plot(np.append(0, fp / fp[-1]), np.append(0, tp / tp[-1]), **style)
    for index, values in enumerate(result["per_class"].values()):
        if isinstance(scorer, MultilabelScorer) and values["auroc"]["value"] is not None:
            color = get_colour(index if len(scorer.rankings) <= len(COLOURS) else 0)
            axes.plot(1 - values["specificity"]["value"], values["sensitivity"]["value"], "o", color=color)
    axes.set(**UNIT_SQUARE)
    axes.legend(loc="lower right", fontsize=9)
    return figure


def _plot_precision_recall(result: summary.Result, scorer: RankingScorer) -> Figure:
    figure, axes = create_plot("Recall", "Precision", *FIGURE_SIZE)
    for fp, tp, style in _iterate_curves(result, scorer, "aupr"):
        precision = tp / (tp + fp)
        axes.step(np.append(0, tp / tp[-1]), np.append(precision[0], precision), where="pre", **style)
    axes.set(**UNIT_SQUARE)
    axes.legend(loc="lower left", fontsize=9)
    return figure


def _plot_confusion_matrix(result: summary.Result) -> Figure:
    counts = np.array(result["confusion"])
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure, axes = create_plot("Predicted class", "True class", *FIGURE_SIZE)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.grid(False)
    ticks = range(0, len(counts), -(-len(counts) // 20))
    names = [escape_label(result["classes"][index]) for index in ticks]
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if max(map(len, names)) * len(names) > 30 else {}
    axes.set_xticks(ticks, names, fontsize=9, **rotation)
    axes.set_yticks(ticks, names, fontsize=9)
    if len(counts) <= MAX_ANNOTATED_CLASSES:
        size = min(10, 250 / len(counts) / len(f"{counts.max():,}"))
        for (row, column), count in np.ndenumerate(counts):
            text_color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=text_color, fontsize=size)
    return figure


def _plot_reliability(scorer: ClassificationScorer) -> Figure:
    confidence, correct = scorer.confidences, scorer.predicted == scorer.targets
    bins = bin_probabilities(confidence)
    members = [bins == index for index in np.unique(bins)]
    expected, observed = (np.array([values[rows].mean() for rows in members]) for values in (confidence, correct))
    counts = np.array([compute_effective_count(scorer.groups[rows]) for rows in members])
    low, high = compute_exact_interval(observed, counts)
    figure, axes = create_plot("Probability of the predicted class", "Accuracy", *FIGURE_SIZE)
    axes.bar(expected, [rows.mean() for rows in members], width=0.04, color="#dde2e8")
    axes.plot([0, 1], [0, 1], **DIAGONAL_STYLE)
    axes.errorbar(expected, observed, [observed - low, high - observed], fmt="o-", color=get_colour(0), elinewidth=0.8)
    axes.set(**UNIT_SQUARE)
    return figure
