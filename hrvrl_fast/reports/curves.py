"""Loss curves from the rows of a training log."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hrvrl_fast.reports.plots import create_plots, get_colour, save_figure

Rows = Sequence[Mapping[str, Any]]
EXCLUDED_KEYS = ("step", "skipped", "per_second", "gradient_norm", "score")


def plot_loss_curves(training: Rows, validation: Rows = ()) -> Figure:
    """Plot each logged metric against the step."""
    curves = [
        (rows, name, prefix)
        for rows, prefix in ((training, ""), (validation, "validation "))
        for name in (rows[0] if rows else ())
        if name not in EXCLUDED_KEYS
    ]
    figure, plots = create_plots(len(curves), width=3.2, height=2.4, columns=4)
    for axes, (rows, name, prefix) in zip(plots, curves, strict=True):
        steps, values = [row["step"] for row in rows], [row[name] for row in rows]
        axes.plot(steps, values, color=get_colour(bool(prefix)), linewidth=1.2, marker="." if len(rows) < 30 else "")
        axes.set(xlabel="step", title=prefix + name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def save_loss_curves(path: Path, training: Rows, validation: Rows) -> None:
    save_figure(plot_loss_curves(training, validation), path)
