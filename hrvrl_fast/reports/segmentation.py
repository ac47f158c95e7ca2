"""The report of `segment`: scores against the true masks, and each photograph's overlays."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hrvrl_fast.reports.gallery import write_gallery
from hrvrl_fast.reports.summary import Table, format_estimate
from hrvrl_fast.tables.records import SegmentationRecord

TITLES = {
    "dice_artery": "Dice, artery",
    "dice_vein": "Dice, vein",
    "dice_vessel": "Dice, vessel",
    "av_accuracy": "Artery/vein accuracy",
}


def build_score_table(scores: dict[str, Any]) -> Table:
    """Tabulate `scores`, the content of `scores.json`."""
    rows = [[title, format_estimate(scores[name])] for name, title in TITLES.items()]
    footnote = f"Each of {scores['photographs']:,} photographs is scored at its mask's size."
    if scores["not_scored"]:
        footnote += f" Another {scores['not_scored']:,} could not be scored."
    return Table("Against the true masks", ["Score", "Mean (95% interval)"], rows, footnote)


def _format_caption(record: SegmentationRecord) -> str:
    if record.status != "ok":
        return f"{record.status.capitalize()}: {record.reason}"
    scores = "; ".join(f"{TITLES[key]} {value:.3f}" for key, value in record.scores.items() if not math.isnan(value))
    return f"Not scored: {record.annotation_error}" if record.annotation_error else scores


def write_report(
    directory: Path, records: Iterable[SegmentationRecord], count: int, scores: dict[str, Any], **values: Any
) -> None:
    """Write the pages for `count` `records` to `directory`. `scores` is empty without true masks.

    `values` has the `headline` and the `image_directory`.
    """
    sections = [(build_score_table(scores), None)] if scores else []
    values |= {"scores": scores, "sections": sections}
    write_gallery(directory, "segmentation.html", records, count, _format_caption, **values)
