"""Plots for pages and files. They use matplotlib's objects alone, and leave its global settings as they are."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrvrl_fast.reports.page import encode_data_url
from hrvrl_fast.runtime.files import write_atomically

# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for their yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
DPI = 150
MAX_LABEL_LENGTH = 32
FIGURE_SIZE = (4.6, 4.2)
UNIT_SQUARE: dict[str, Any] = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
DIAGONAL_STYLE: dict[str, Any] = {"color": "#aab2bd", "linewidth": 0.8, "linestyle": ":"}


def get_colour(index: int) -> str:
    """Return the palette colour at `index`, cyclically."""
    return COLOURS[index % len(COLOURS)]


def escape_label(text: str) -> str:
    """Truncate `text`, and escape `$` (mathtext) and a leading underscore, which would hide it from a legend."""
    short = text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"
    return (" " if short.startswith("_") else "") + short.replace("$", r"\$")


def create_plots(
    count: int = 1, width: float = 4.2, height: float = 3.8, columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` plots in one style, each `width` by `height` inches, in rows of at most `columns`."""
    columns = min(columns, count)
    rows = int(np.ceil(count / columns))
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    plots = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in plots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6eaef", linewidth=0.8)
        axes.set_axisbelow(True)
    return figure, plots


def create_plot(x_label: str, y_label: str, width: float = 4.2, height: float = 3.8) -> tuple[Figure, Axes]:
    """Return a figure with one labelled plot of `width` by `height` inches."""
    figure, (axes,) = create_plots(1, width, height)
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def encode_figure_url(figure: Figure) -> str:
    """Return `figure` as a PNG data URL, whose size does not grow with the data.

    Matplotlib's font lacks Chinese and other scripts. With such a label it is an SVG, whose text the browser draws.
    """
    png, svg = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(png, format="png", dpi=DPI, metadata={"Software": None})
        if not any("Glyph" in str(warning.message) for warning in caught):
            return encode_data_url(png.getvalue(), "image/png")
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
            figure.savefig(svg, format="svg", dpi=DPI, metadata={"Date": None})
    return encode_data_url(svg.getvalue(), "image/svg+xml")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` in the format of the extension of `path`."""
    with write_atomically(path) as temporary:
        figure.savefig(temporary, dpi=DPI)
