"""The evaluation report: one offline page with the tables and plots of any task."""

from pathlib import Path
from typing import cast

from hrvrl_fast.reports import summary
from hrvrl_fast.reports.class_plots import RankingScorer, plot_classes
from hrvrl_fast.reports.page import write_page
from hrvrl_fast.reports.plots import encode_figure_url
from hrvrl_fast.reports.regression_plots import plot_regression
from hrvrl_fast.reports.subgroup_plots import plot_subgroups
from hrvrl_fast.stats.regression_scores import RegressionScorer
from hrvrl_fast.stats.scores import Scorer


def write_report(path: Path, result: summary.Result, scorer: Scorer) -> None:
    """Write the HTML report of `result`, whose scored rows are those of `scorer`."""
    if isinstance(scorer, RegressionScorer):
        figures = plot_regression(result, scorer)
    else:
        figures = plot_classes(result, cast(RankingScorer, scorer))
    subgroup_plots = [encode_figure_url(plot_subgroups(result, heading)) for heading in result["subgroups"] or ()]
    write_page(
        path,
        "evaluation.html",
        result=result,
        headline=summary.format_headline(result),
        overall=summary.build_overall_table(result),
        classes=summary.build_class_tables(result),
        leading=[*summary.build_referral_tables(result), *summary.build_comparison_tables(result)],
        trailing=[*summary.build_baseline_tables(result), *summary.build_referred_tables(result)],
        figures={caption: encode_figure_url(figure) for caption, figure in figures.items()},
        subgroups=zip(summary.build_subgroup_tables(result), subgroup_plots, strict=True),
    )
