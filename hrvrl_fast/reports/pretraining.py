"""The report of `pretrain`: each stage's loss curves, and its scores on held-out photographs."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.reports.curves import Rows, plot_loss_curves
from hrvrl_fast.reports.page import write_page
from hrvrl_fast.reports.plots import create_plot, encode_figure_url, get_colour
from hrvrl_fast.reports.segmentation import TITLES
from hrvrl_fast.reports.summary import Table, format_estimate

Results = Mapping[str, Mapping[str, Any]]  # by stage, as in `run.json`
STAGES = {"contrastive": "Stage 1: contrastive", "segmentation": "Stage 2: artery/vein segmentation"}
CLASSIFIERS = {"model": "The model", "black_pixels": "Counting black pixels"}


def _build_contrastive_table(scores: Mapping[str, Any]) -> Table:
    rows = [[title, *(f"{scores[name][s]:.3f}" for s in ("accuracy", "auroc"))] for name, title in CLASSIFIERS.items()]
    footnote = (
        f"{scores['patches']:,} held-out patches, each in all three subsets; chance is 0.5. "
        "Only the baseline's threshold was fitted to this task."
    )
    header = ["", "Balanced accuracy", "AUROC"]
    return Table("No vessels (subset 4) against arteries (5) or veins (6)", header, rows, footnote)


def _build_segmentation_table(scores: list[Mapping[str, Any]]) -> Table:
    rows = [
        [row["data"], f"{row['photographs']:,}", *(format_estimate(row[name]) for name in TITLES)] for row in scores
    ]
    header = ["Directory", "Photographs", *TITLES.values()]
    return Table("Held-out photographs", header, rows, "Means over the photographs, with 95% intervals.")


def _build_table(stage: str, result: Mapping[str, Any]) -> Table | None:
    if "held_out" not in result:
        return None
    return (_build_contrastive_table if stage == "contrastive" else _build_segmentation_table)(result["held_out"])


def _format_headline(result: Mapping[str, Any]) -> str:
    loss = "not finite" if result["loss"] is None else f"{result['loss']:.3f}"
    duration = timedelta(seconds=round(result["seconds"]))
    return f"{result['steps']:,} steps in {duration}, {result['skipped']:,} skipped; last loss {loss}"


def format_summary(results: Results) -> str:
    """Format `results` as `hrvrl-fast pretrain` prints them."""
    lines = []
    for stage, result in results.items():
        table = _build_table(stage, result)
        lines += [f"{STAGES[stage]}. {_format_headline(result)}.", *([table.to_text(), ""] if table else [])]
    return "\n".join(lines)


def _plot_umap(umap_points: Mapping[str, np.ndarray]) -> str:
    figure, axes = create_plot("UMAP 1", "UMAP 2", 5.6, 4.4)
    for index, (name, points) in enumerate(umap_points.items()):
        axes.scatter(points[:, 0], points[:, 1], s=7, color=get_colour(2 - index), alpha=0.6, linewidths=0, label=name)
    axes.set(xticks=[], yticks=[])
    figure.legend(loc="outside upper center", ncols=len(umap_points), markerscale=2.5, frameon=False)
    return encode_figure_url(figure)


def write_pretraining_report(
    path: Path, results: Results, logs: Mapping[str, Rows], umap_points: Mapping[str, np.ndarray]
) -> None:
    """Write the page to `path`. `logs` holds each stage's training rows, and `umap_points` each subset's points."""
    stages = [
        {
            "title": STAGES[stage],
            "headline": _format_headline(result),
            "curves": encode_figure_url(plot_loss_curves(logs[stage])),
            "table": _build_table(stage, result),
            "umap": _plot_umap(umap_points) if umap_points and stage == "contrastive" else None,
            "overlays": result.get("held_out", []) if stage == "segmentation" else [],
        }
        for stage, result in results.items()
    ]
    write_page(path, "pretraining.html", stages=stages)
