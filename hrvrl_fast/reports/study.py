"""The table, plot and page of a study. `results` are those in its run.json."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hrvrl_fast.reports.page import write_page
from hrvrl_fast.reports.plots import create_plots, encode_figure_url, get_colour, save_figure
from hrvrl_fast.reports.summary import METRIC_TITLES, Table, format_estimate
from hrvrl_fast.runtime.files import open_table_writer

Results = dict[str, Any]

HEADINGS = {"label-efficiency": "Fraction of the labels", "ablation": "Starting weights"}
BOUNDS = ("value", "low", "high")


def _list_metrics(results: Results) -> list[str]:
    return [name for name in METRIC_TITLES if name in results["arms"][0]]


def build_study_table(results: Results) -> Table:
    """Return a table with one row for each arm."""
    metrics, repeats = _list_metrics(results), len(results["arms"][0]["repeats"])
    header = [HEADINGS[results["study"]], "Trained on", *map(METRIC_TITLES.__getitem__, metrics)]
    rows = [
        [
            arm["title"],
            f"{arm['photographs']:,}",
            *(format_estimate(arm[name]) for name in metrics),
            format_estimate(arm["difference"], "+") if arm["difference"] else "",
        ]
        for arm in results["arms"]
    ]
    encoder = "Frozen" if results["frozen"] else "Tuned"
    title = f"{encoder} encoder, on {results['scored']:,} {results['scored_on']} photographs"
    footnote = "In brackets: 95% bootstrap intervals, paired for the difference. They exclude run-to-run variation."
    footnote += f" Each value is the mean of {repeats} runs." * (repeats > 1)
    footnote += " Validation also chose the epoch: give --test for unbiased scores." * (results["scored_on"] != "test")
    return Table(title, [*header, f"Macro AUROC minus {results['baseline']}"], rows, footnote)


def _plot_arms(results: Results) -> Figure:
    arms, has_count_axis = results["arms"], results["study"] == "label-efficiency"
    positions = [arm["photographs"] for arm in arms] if has_count_axis else list(range(len(arms)))
    ticks = [f"{arm['title']}\n{arm['photographs']:,}" if has_count_axis else arm["title"] for arm in arms]
    figure, plots = create_plots(2, width=5, height=3.6)
    labels = {"auroc_macro": "Macro AUROC", "difference": f"Macro AUROC minus {results['baseline']}"}
    for axes, (name, label) in zip(plots, labels.items(), strict=True):
        estimates = [arm[name] or dict.fromkeys(BOUNDS, 0.0) for arm in arms]
        values, lows, highs = ([float("nan") if e[key] is None else e[key] for e in estimates] for key in BOUNDS)
        axes.vlines(positions, lows, highs, color=get_colour(0))
        axes.plot(positions, values, "o-" if has_count_axis else "o", color=get_colour(0), label="95% interval")
        axes.set(xscale="log" if has_count_axis else "linear", ylabel=label, xmargin=0.12)
        axes.set_xlabel(HEADINGS[results["study"]] + ", and photographs" * has_count_axis)
        axes.set_xticks(positions, ticks)
        axes.minorticks_off()
    plots[1].axhline(0, color=get_colour(7), linewidth=1)
    if len(arms[0]["repeats"]) > 1:
        points = [(position, value) for position, arm in zip(positions, arms, strict=True) for value in arm["repeats"]]
        plots[0].plot(*zip(*points, strict=True), "_", color=get_colour(1), markersize=12, label="Single runs")
        plots[0].legend(loc="lower right", frameon=False)
    return figure


def write_study(directory: Path, results: Results) -> None:
    """Write `study.csv`, `study.png` and `report.html` into `directory`."""
    figure, names = _plot_arms(results), [*_list_metrics(results), "difference"]
    columns = ["arm", "photographs", *(name + suffix for name in names for suffix in ("", "_low", "_high"))]
    with open_table_writer(directory / "study.csv", columns) as write:
        for arm in results["arms"]:
            values = [(arm[name] or {}).get(key) for name in names for key in BOUNDS]
            write([arm["title"], arm["photographs"], *values])
    save_figure(figure, directory / "study.png")
    title = f"{results['study'].replace('-', ' ').capitalize()} study"
    table, plot = build_study_table(results), encode_figure_url(figure)
    write_page(directory / "report.html", "study.html", title=title, table=table, plot=plot)
