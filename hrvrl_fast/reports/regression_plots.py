"""The plots of a regression model: predictions against labels, and the Bland-Altman plot."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrvrl_fast.reports.plots import DIAGONAL_STYLE, FIGURE_SIZE, create_plot, escape_label, get_colour
from hrvrl_fast.reports.summary import Result, get_decimals
from hrvrl_fast.stats.regression_scores import RegressionScorer

MAX_SCATTER_POINTS = 5000  # more are drawn as a density


def plot_regression(result: Result, scorer: RegressionScorer) -> dict[str, Figure]:
    """Return the plots of `result`, whose scored rows are those of `scorer`, by caption."""
    bland_altman = "Bland-Altman plot: the bias (solid) and the limits of agreement (dashed), with 95% intervals."
    return {
        "Predictions against labels. On the dotted line they are equal.": _plot_predictions(result, scorer),
        bland_altman: _plot_bland_altman(result, scorer),
    }


def _draw_points(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    if len(x) > MAX_SCATTER_POINTS:
        axes.hexbin(x, y, gridsize=50, mincnt=1, bins="log", cmap="viridis_r", linewidths=0)
    else:
        axes.scatter(x, y, s=12, color=get_colour(0), alpha=0.7 if len(x) < 200 else 0.35, linewidths=0)


def _plot_predictions(result: Result, scorer: RegressionScorer) -> Figure:
    figure, axes = create_plot(f"Label: {escape_label(result['classes'][0])}", "Prediction", *FIGURE_SIZE)
    _draw_points(axes, scorer.targets, scorer.predictions)
    values = np.append(scorer.targets, scorer.predictions)
    limits = [values.min(), values.max()]
    (diagonal,) = axes.plot(limits, limits, **DIAGONAL_STYLE)
    diagonal.set_color("#444444")
    return figure


def _plot_bland_altman(result: Result, scorer: RegressionScorer) -> Figure:
    figure, axes = create_plot("Mean of prediction and label", "Prediction minus label", *FIGURE_SIZE)
    _draw_points(axes, (scorer.predictions + scorer.targets) / 2, scorer.predictions - scorer.targets)
    color = get_colour(1)
    for metric in ("agreement_low", "bias", "agreement_high"):
        if (value := result[metric]["value"]) is None:
            continue
        axes.axhline(value, color=color, linewidth=1.2, linestyle="-" if metric == "bias" else "--")
        if result[metric]["low"] is not None:
            axes.axhspan(result[metric]["low"], result[metric]["high"], color=color, alpha=0.15, linewidth=0)
        text = f" {value:+.{get_decimals(result, metric)}f}"
        axes.text(1, value, text, transform=axes.get_yaxis_transform(), va="center", color=color, fontsize=9)
    return figure
