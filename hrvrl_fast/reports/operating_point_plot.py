"""The plot of `calibrate`: each ROC curve with its operating points."""

from pathlib import Path

from matplotlib.axes import Axes

from hrvrl_fast.reports.operating_points import Curve, OperatingPoints
from hrvrl_fast.reports.plots import DIAGONAL_STYLE, UNIT_SQUARE, create_plots, escape_label, get_colour, save_figure
from hrvrl_fast.stats.operating_points import OperatingPoint

MAX_PLOTS = 16


def save_operating_points(path: Path, points: OperatingPoints) -> None:
    """Write the ROC curves of `points` to `path`. A referral also gets the specificity at each target sensitivity."""
    curves = [curve for curve in points.curves if curve.sample.has_both_outcomes][:MAX_PLOTS]
    has_alternatives = bool(curves[0].by_sensitivity)
    size = (5.0, 4.4) if points.option else (3.4, 3.2)
    figure, plots = create_plots(len(curves) + has_alternatives, *size, columns=4)
    for axes, curve in zip(plots, curves, strict=False):
        _plot_curve(axes, curve)
        axes.set_title("Referral" if points.option else escape_label(curve.name), fontsize=11)
    plots[0].legend(loc="lower right", fontsize=9)
    if has_alternatives:
        _plot_alternatives(plots[1], curves[0])
    save_figure(figure, path)


def _get_position(point: OperatingPoint) -> tuple[float, float]:
    return 1 - (point.specificity["value"] or 0), point.sensitivity["value"] or 0


def _plot_curve(axes: Axes, curve: Curve) -> None:
    sensitivities, specificities = curve.sample.compute_curve()
    axes.plot([0, 1], [0, 1], **DIAGONAL_STYLE)
    axes.plot(1 - specificities, sensitivities, color="#1c2430", linewidth=1.4)
    if positions := list(map(_get_position, [*curve.by_sensitivity.values(), *curve.by_specificity.values()])):
        axes.plot(*zip(*positions, strict=True), "o", color=get_colour(0), markersize=5, label="other targets")
    if curve.before:
        axes.plot(
            *_get_position(curve.before), "s", color=get_colour(2), fillstyle="none", markersize=9, label="before"
        )
    (x, y), chosen, color = _get_position(curve.chosen), curve.chosen, get_colour(1)
    axes.plot([1 - (chosen.specificity[key] or 0) for key in ("low", "high")], [y, y], color=color, linewidth=1)
    axes.plot([x, x], [chosen.sensitivity[key] or 0 for key in ("low", "high")], color=color, linewidth=1)
    axes.plot(x, y, "o", color=color, markersize=7, label="chosen, with 95% intervals")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", **UNIT_SQUARE)


def _plot_alternatives(axes: Axes, curve: Curve) -> None:
    estimates = [point.specificity for point in curve.by_sensitivity.values()]
    values, lows, highs = ([estimate[key] or 0 for estimate in estimates] for key in ("value", "low", "high"))
    targets = [f"{target:g}" for target in curve.by_sensitivity]
    axes.vlines(range(len(targets)), lows, highs, color=get_colour(0), linewidth=1)
    axes.plot(values, "o-", color=get_colour(0))
    for index, value in enumerate(values):
        axes.annotate(f"{value:.2f}", (index, value), (6, 5), textcoords="offset points", fontsize=9)
    axes.axhline(
        curve.chosen.specificity["value"] or 0, color=get_colour(1), linewidth=1, linestyle="--", label="chosen"
    )
    axes.set_xticks(range(len(targets)), targets)
    axes.set(xlabel="Target sensitivity", ylabel="Specificity", xlim=(-0.5, len(targets) - 0.4), ylim=(-0.02, 1.06))
    axes.set_title("Specificity at each target, with 95% intervals", fontsize=11)
    axes.legend(loc="lower left", fontsize=9)
