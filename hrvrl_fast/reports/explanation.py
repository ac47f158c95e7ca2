"""The report of `explain`: the cohort's scores, then a card for each photograph."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.explain.lesions import ALL_LESIONS
from hrvrl_fast.explain.targets import Target
from hrvrl_fast.regions import REGIONS
from hrvrl_fast.reports import wording
from hrvrl_fast.reports.colors import Legend, create_legend
from hrvrl_fast.reports.gallery import write_gallery
from hrvrl_fast.reports.montages import get_panel_titles
from hrvrl_fast.reports.summary import Table, format_estimate
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.tables.records import ExplanationRecord

Scores = Mapping[str, Any]  # `scores.json`, or a part of it
Shares = Mapping[str, np.ndarray]  # [n, 3] for each group
Records = Iterable[ExplanationRecord]

TITLES = dict(zip(REGIONS, ("Arteries", "Veins", "Background"), strict=True))
MAX_CARD_CLASS_COUNT = 5
BOX_PERCENTILES = 5, 25, 50, 75, 95


def _format_group(display_names: Mapping[str, str], name: str) -> str:
    """Return the display name of the class `name` with that name in brackets. Any other label is returned as it is."""
    display_name = display_names.get(name, name)
    return name if display_name == name else f"{display_name} ({name})"


def _build_share_table(scores: Scores) -> Table:
    format_cell = "{median:.2f} ({lower_quartile:.2f} to {upper_quartile:.2f})".format_map
    rows = [
        [_format_group(scores["display_names"], name), f"{group['photographs']:,}"]
        + [format_cell(group[region]) for region in REGIONS]
        for name, group in scores["shares"].items()
    ]
    footnote = "Medians, with quartiles."
    if scores["no_evidence"]:
        footnote += f" Photographs left out because they show no evidence: {scores['no_evidence']:,}."
    title = "Shares of the evidence" + (" for referral" if scores["outcome"] == "referral" else "")
    return Table(title, [scores["grouping"], "Photographs", *TITLES.values()], rows, footnote)


def _format_means(row: Scores, digit_count: int, *keys: str) -> list[str]:
    return [f"{row[key]['value']:.{digit_count}f}" for key in keys]


def _build_lesion_tables(scores: Scores) -> list[Table]:
    recall_rows, ranking_rows, shape_rows = [], [], []
    for name, row in scores.get("lesions", {}).items():
        heading = [name, f"{row['photographs']:,}"]
        cells = [*_format_means(row, 3, "covered", "disc_recall"), format_estimate(row["recall_above_disc"], "+")]
        recall_rows.append([*heading, format_estimate(row["recall"]), *cells])
        cells = _format_means(row, 3, "quarter_disc_recall") + _format_means(row, 4, "aupr", "prevalence")
        ranking_rows.append([name, format_estimate(row["quarter_recall"]), *cells])
        if row["shapes"]:
            concordance_cells = (format_estimate(row[key]) for key in ("concordance", "disc_concordance"))
            shape_rows.append([*heading, f"{row['shapes']:,}", *concordance_cells])
    comparison_rows = [
        [row["lesion"], row["score"], f"{row['photographs']:,}"]
        + [f"{row[key]:.3g}" for key in ("median", "other_median", "p")]
        for row in scores.get("comparison", [])
    ]
    tables = [
        Table(
            "Lesion pixels inside the combined map at 0.5",
            ["Lesion", "Photographs", "Recall", "Covered", "Disc's recall", "Above the disc"],
            recall_rows,
            "Means over photographs, with 95% intervals. The disc is centred, and covers as much of the fundus.",
        ),
        Table(
            "Lesion pixels, whatever the threshold",
            ["Lesion", "In the hottest quarter", "In the central quarter", "AUPR", "Chance AUPR"],
            ranking_rows,
            "Recall within a quarter of the fundus, and the map's average precision over its pixels.",
        ),
        Table(
            "Concordance with drawn lesions",
            ["Lesion", "Photographs", "Shapes", "Touched by the map", "Touched by the disc"],
            shape_rows,
            "The mean fraction of a photograph's LabelMe shapes, with 95% intervals.",
        ),
        Table(
            f"Against {scores.get('against')}",
            ["Lesion", "Score", "Photographs", "Median here", "Median there", "p"],
            comparison_rows,
            "Two-sided Mann-Whitney U on the photographs that both runs scored, not corrected for the number of tests.",
        ),
    ]
    return [table for table in tables if table.rows]


def _build_deletion_table(deletion: Scores) -> Table:
    rows = [
        ["Combined map", format_estimate(deletion["map_area"])],
        ["Random map", format_estimate(deletion["random_area"])],
        ["Random minus combined", format_estimate(deletion["random_minus_map"], "+")],
    ]
    footnote = "A faithful map lowers the score sooner than a random one, so that the difference is positive."
    return Table("Deletion test", ["Blurred in the order of", "Area under the curve (95% interval)"], rows, footnote)


def format_summary(scores: Scores) -> str:
    """Format `scores` as the text that `hrvrl-fast explain` prints."""
    tables = [_build_share_table(scores)] if scores.get("shares") else []
    tables += _build_lesion_tables(scores)
    tables += [_build_deletion_table(scores["deletion"])] if "deletion" in scores else []
    return "\n\n".join(map(Table.to_text, tables))


def _build_sections(scores: Scores, shares: Shares) -> list[tuple[Table, str | Shares | None]]:
    """Return each table with its plot, if it has one: a URL, or the percentiles that `shares.html` draws.

    Importing matplotlib takes longer than explaining a photograph, so a report without a deletion test does not use it.
    """
    sections: list[tuple[Table, str | Shares | None]] = [(table, None) for table in _build_lesion_tables(scores)]
    if sum(map(len, shares.values())) > 1:
        percentiles = {
            _format_group(scores["display_names"], name): np.percentile(values, BOX_PERCENTILES, axis=0).T
            for name, values in shares.items()
        }
        sections.insert(0, (_build_share_table(scores), percentiles))
    if deletion := scores.get("deletion"):
        from hrvrl_fast.reports.cohort import render_deletion_plot

        sections.append((_build_deletion_table(deletion), render_deletion_plot(deletion, scores["outcome"])))
    return sections


def _format_caption(classifier: ClassifierSpec, record: ExplanationRecord) -> str:
    if record.status == "ok":
        return wording.describe_prediction(classifier, record.probabilities) + (". Refer." if record.refer else ".")
    return f"Not graded ({record.status}): {record.reason}." + (" Refer, or photograph again." if record.refer else "")


def _select_top_classes(target: Target, probabilities: list[float]) -> list[int]:
    """Return the indices of the highest `probabilities`, and always that of `target`, in the order of the classes."""
    ranking = np.argsort(np.negative(probabilities), kind="stable").tolist()
    return sorted(sorted(ranking, key=lambda index: index != target.index)[:MAX_CARD_CLASS_COUNT])


def write_report(
    directory: Path, records: Records, classifier: ClassifierSpec, scores: Scores, shares: Shares, **values: Any
) -> None:
    """Write the pages for `records` to `directory`.

    `values` has the `headline`, the `image_directory`, and `labels` with one item for each record, or none.
    """

    @cache
    def resolve_names(outcome: str, name: str) -> tuple[Target, Legend]:
        return (target := Target.from_names(classifier, outcome, name)), create_legend(target)

    values |= {"scores": scores, "sections": _build_sections(scores, shares), "classifier": classifier}
    values |= {"regions": TITLES, "get_panel_titles": get_panel_titles, "all_lesions": ALL_LESIONS, "wording": wording}
    values |= {"resolve_names": resolve_names, "select_top_classes": _select_top_classes}
    values["format_group"] = partial(_format_group, scores["display_names"])
    count = sum(scores["counts"].values())
    write_gallery(directory, "explanation.html", records, count, partial(_format_caption, classifier), **values)
