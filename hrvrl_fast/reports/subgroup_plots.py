"""The forest plot of an evaluation's subgroups."""

from matplotlib.figure import Figure

from hrvrl_fast.reports.plots import create_plots, escape_label, get_colour
from hrvrl_fast.reports.summary import METRIC_TITLES, Result, get_estimate, list_subgroup_metrics


def plot_subgroups(result: Result, heading: str) -> Figure:
    """Return the metrics of each subgroup of the column `heading`, with their intervals and the overall value."""
    subgroups, metrics, color = result["subgroups"][heading], list_subgroup_metrics(result), get_colour(0)
    figure, plots = create_plots(len(metrics), 3.4, 0.8 + 0.28 * len(subgroups))
    for axes, metric in zip(plots, metrics, strict=True):
        if (overall := get_estimate(result, metric)["value"]) is not None:
            axes.axvline(overall, color="#596577", linewidth=0.9, linestyle="--")
        for row, subgroup in enumerate(subgroups.values()):
            estimate = get_estimate(subgroup, metric)
            if (low := estimate["low"]) is not None and (high := estimate["high"]) is not None:
                axes.plot([low, high], [row, row], color=color, linewidth=1.2)
            if (value := estimate["value"]) is not None:
                axes.plot(value, row, "o", color=color, markerfacecolor="white" if subgroup["notes"] else color)
        axes.set_yticks(range(len(subgroups)), list(map(escape_label, subgroups)))
        axes.tick_params(labelleft=axes is plots[0], labelsize=9)
        axes.set(xlabel=METRIC_TITLES[metric], ylim=(len(subgroups) - 0.5, -0.5))
    return figure
