"""One explanation as a picture that stands alone: its montage, with titles, a caption and the colour scale."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import simplejpeg
from matplotlib.figure import Figure

from hrvrl_fast.explain.maps import View
from hrvrl_fast.explain.targets import Target
from hrvrl_fast.reports.colors import create_legend
from hrvrl_fast.reports.montages import get_panel_titles, render_explanation_montage
from hrvrl_fast.reports.wording import describe_decision, describe_evidence, describe_prediction

DPI = 128  # with which the montage keeps its pixels
MARGIN, LINE_HEIGHT, MIN_LINE_COUNT = 14, 25, 4  # the first two in pixels
LINE_LENGTH = 108  # characters
LEGEND_LEFT, LEGEND_WIDTH = 1130, 340  # pixels


def render_explanation_figure(
    view: View, target: Target, outputs: Sequence[float], effects: Sequence[float], strength: float
) -> bytes:
    """Return the PNG file of the maps of `target` in `view`, given the photograph's `outputs` and Shapley `effects`."""
    montage = simplejpeg.decode_jpeg(render_explanation_montage(view, target, strength))
    caption = f"{describe_decision(target, outputs)} {describe_evidence(target, outputs, effects, strength)}"
    headline = textwrap.shorten(describe_prediction(target.classifier, outputs), LINE_LENGTH - 10, placeholder="…")
    lines = [headline, *textwrap.wrap(caption.strip(), LINE_LENGTH)]
    (top, width, _), legend = montage.shape, create_legend(target)
    height = top + 2 * MARGIN + LINE_HEIGHT * max(len(lines), MIN_LINE_COUNT)

    figure = Figure((width / DPI, height / DPI), DPI, facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(montage, interpolation="none", extent=(0, width, top, 0))
    for title, (y, x) in get_panel_titles(view.shares, strength).items():
        box = {"facecolor": "black", "alpha": 0.65, "pad": 1.5, "linewidth": 0}
        axes.text(x * width + 5, y * top + 5, title, color="white", size=8.5, va="top", bbox=box)
    style = {"color": "black", "size": 10, "va": "top", "parse_math": False}
    for index, line in enumerate(lines):
        axes.text(MARGIN, top + MARGIN + index * LINE_HEIGHT, line, style, weight="normal" if index else "bold")
    legend_top = top + MARGIN + LINE_HEIGHT
    axes.imshow(legend.colors[None], extent=(LEGEND_LEFT, LEGEND_LEFT + LEGEND_WIDTH, legend_top + 20, legend_top))
    axes.text(LEGEND_LEFT + LEGEND_WIDTH / 2, top + MARGIN, legend.title, style, size=8.5, ha="center")
    for index, tick in enumerate(legend.ticks):
        axes.text(LEGEND_LEFT + index * LEGEND_WIDTH / 2, legend_top + 26, tick, style, size=8.5, ha="center")
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="auto")
    axes.set_axis_off()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(file := io.BytesIO(), format="png", dpi=DPI, metadata={"Software": None})
    return file.getvalue()
