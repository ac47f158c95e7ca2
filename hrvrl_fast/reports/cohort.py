"""The plot of a cohort's deletion test."""

from collections.abc import Mapping
from typing import Any

from hrvrl_fast.explain.deletion import FRACTIONS
from hrvrl_fast.reports.plots import create_plot, encode_figure_url, get_colour


def render_deletion_plot(deletion: Mapping[str, Any], outcome: str) -> str:
    """Return the data URL of a plot of the mean curves in `deletion`, from `summarize_deletion`, for `outcome`."""
    score = {"referral": "referral score", "value": "predicted value"}.get(outcome, f"probability of the {outcome}")
    figure, axes = create_plot("Fraction of the fundus blurred away", f"Mean {score}", 4.8, 3.4)
    axes.plot(FRACTIONS, deletion["map_curve"], "o-", color=get_colour(0), markersize=3, label="Combined map")
    axes.plot(FRACTIONS, deletion["random_curve"], "o--", color=get_colour(7), markersize=3, label="Random map")
    axes.legend(frameon=False)
    return encode_figure_url(figure)
