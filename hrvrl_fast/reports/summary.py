"""An evaluation's metrics as tables of text, for the terminal and the report."""

import math
from dataclasses import dataclass
from typing import Any

from hrvrl_fast.stats.intervals import Estimate

Result = dict[str, Any]  # as `evaluate` returns it

UNITS = {"image": "photographs", "eye": "eyes", "patient": "patients"}  # by level
UNGRADED_SUBJECTS = {"image": "A photograph", "eye": "An eye with a file", "patient": "A patient with a file"}
STAR_LEGEND = "A star marks a paired interval that excludes 0"

OVERALL = {
    "auroc_macro": "AUROC, macro",
    "auroc_micro": "AUROC, micro",
    "aupr_macro": "AUPR, macro",
    "aupr_micro": "AUPR, micro",
    "accuracy": "Accuracy",
    "sensitivity_macro": "Sensitivity, macro",
    "specificity_macro": "Specificity, macro",
    "precision_macro": "Precision, macro",
    "f1_macro": "F1, macro",
    "f1_micro": "F1, micro",
    "kappa_quadratic": "Quadratic kappa",
    "calibration_error": "Calibration error",
}
REFERRAL_METRICS = {
    "auroc_referral": "Referable AUROC",
    "sensitivity_referral": "Referral sensitivity",
    "specificity_referral": "Referral specificity",
}
REGRESSION = {
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "correlation": "Pearson's r",
    "bias": "Bias",
    "agreement_low": "Lower limit of agreement",
    "agreement_high": "Upper limit of agreement",
}
METRIC_TITLES = REFERRAL_METRICS | OVERALL | REGRESSION
PER_CLASS = {
    "auroc": "AUROC",
    "aupr": "AUPR",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "f1": "F1",
    "accuracy": "Accuracy",
    "kappa": "Kappa",
    "calibration_error": "Calibration error",
}
CLASS_COUNTS = {"labelled": "Labelled", "cases": "Cases", "not_graded": "Not graded"}
REFERRAL = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
}


@dataclass(frozen=True)
class Table:
    """A titled table of formatted cells. `header` may be empty."""

    title: str
    header: list[str]
    rows: list[list[str]]
    footnote: str = ""

    def to_text(self) -> str:
        """Return the table as aligned plain text."""
        lines = [self.header, *self.rows] if self.header else self.rows
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([self.title, *body, *(f"  {line}" for line in self.footnote.splitlines())])


def format_estimate(estimate: Estimate, sign: str = "", decimals: int = 3) -> str:
    """Format `estimate` as `0.846 (0.791 to 0.893)`. `sign` is the sign option of the format specification."""
    if estimate["value"] is None:
        return "undefined"
    style = f"{sign}.{decimals}f"
    interval = "" if estimate["low"] is None else f" ({estimate['low']:{style}} to {estimate['high']:{style}})"
    return f"{estimate['value']:{style}}{interval}"


def get_decimals(result: Result, metric: str) -> int:
    """Return the decimal places of `metric`. One in the units of the labels follows the size of the errors."""
    if metric not in REGRESSION or metric in ("r2", "correlation") or not (error := result["rmse"]["value"]):
        return 3
    return min(max(2 - math.floor(math.log10(error / 2)), 0), 12)


def _format_metric(result: Result, metric: str, estimate: Estimate | None = None) -> str:
    return format_estimate(estimate or result[metric], decimals=get_decimals(result, metric))


def _format_difference(result: Result, metric: str, difference: Estimate) -> str:
    low, high = difference["low"], difference["high"]
    excludes_zero = low is not None and high is not None and (low > 0 or high < 0)
    return format_estimate(difference, "+", get_decimals(result, metric)) + " *" * excludes_zero


def format_key_metrics(result: Result) -> dict[str, str]:
    """Return the leading metrics of `result`, by title."""
    if result["task"] == "regression":
        return {REGRESSION[name]: _format_metric(result, name) for name in ("mae", "rmse", "r2")}
    referral = {"Referable AUROC": _format_metric(result, "auroc_referral")} if result["referable_classes"] else {}
    return {**referral, "Macro AUROC": _format_metric(result, "auroc_macro")}


def format_headline(result: Result) -> str:
    """Describe the row counts and the intervals of `result`."""
    counts, unit = result["counts"], UNITS[result["level"]]
    parts = ", ".join(f"{counts[name]:,} {name}" for name in ("scored", "ungradable", "unreadable", "unlabelled"))
    rows = "rows" if result["level"] == "image" else f"{unit} from {result['photographs']:,} photographs"
    resampled = "patients" if counts["patients"] < counts["scored"] else unit
    return (
        f"{counts['rows']:,} {rows}: {parts}.\n"
        f"In brackets: 95% intervals from {result['resamples']:,} resamples of {counts['patients']:,} {resampled}."
        + (f"\nLabels are mapped by {result['label_map']}." if result["label_map"] else "")
    )


def build_overall_table(result: Result) -> Table:
    """Return the table of the metrics over all classes or labels, or of a regression model."""
    titles = OVERALL | REGRESSION
    rows = [[title, _format_metric(result, name)] for name, title in titles.items() if name in result]
    return Table(f"Regression of {result['classes'][0]}" if result["task"] == "regression" else "Overall", [], rows)


def build_baseline_tables(result: Result) -> list[Table]:
    """Return the comparison of a regression model with predicting the mean label."""
    if not (baseline := result.get("baseline")):
        return []
    rows = [
        [
            REGRESSION[name],
            _format_metric(result, name),
            _format_metric(result, name, baseline[name]),
            _format_difference(result, name, difference),
        ]
        for name, difference in baseline["difference"].items()
    ]
    title = f"Against always predicting the mean label, {baseline['mean']:.{get_decimals(result, 'mae')}f}"
    return [Table(title, ["", "Model", "Mean", "Model minus mean"], rows, f"{STAR_LEGEND}.")]


def build_class_tables(result: Result, metrics: tuple[str, ...] = tuple(PER_CLASS)) -> list[Table]:
    """Return the table of the `metrics` of each class against the rest, or of each label."""
    if not (per_class := result.get("per_class")):
        return []
    first = next(iter(per_class.values()))
    counts = {key: title for key, title in CLASS_COUNTS.items() if key in first}
    metrics = tuple(metric for metric in metrics if metric in first)
    rows = [
        [name, *(f"{values[key]:,}" for key in counts), *(format_estimate(values[metric]) for metric in metrics)]
        for name, values in per_class.items()
    ]
    headings = [*counts.values(), *(PER_CLASS[metric] for metric in metrics)]
    if result["task"] == "multilabel":
        return [Table("Each label, at its threshold", ["Label", *headings], rows)]
    return [Table("Each class against the rest", ["Class", *headings], rows)]


def list_subgroup_metrics(result: Result) -> tuple[str, ...]:
    """Return the metrics that the subgroups of `result` are compared by."""
    if result["task"] == "regression":
        return "mae", "rmse", "bias"  # R² falls with the spread of a subgroup's labels, so it does not compare
    if result["task"] == "multilabel":
        return "auroc_macro", "sensitivity_macro", "specificity_macro"
    if not result["referable_classes"]:
        return "auroc_macro", "accuracy", "f1_macro"
    return tuple(REFERRAL_METRICS) if result["referral"] else ("auroc_referral", "auroc_macro", "accuracy")


def get_estimate(result: Result, metric: str) -> Estimate:
    """Return `metric` of a result or a subgroup. The referral's proportions include the ungraded rows."""
    estimate: Estimate = result[metric] if metric in result else result["referral"][metric.removesuffix("_referral")]
    return estimate


def build_subgroup_tables(result: Result) -> list[Table]:
    """Return a table for each column that `result` has subgroups of."""
    metrics, tables = list_subgroup_metrics(result), []
    for heading, subgroups in (result["subgroups"] or {}).items():
        header, rows = ["", "Scored", "Not graded", *(METRIC_TITLES[metric] for metric in metrics)], []
        for name, subgroup in subgroups.items():
            counts = subgroup["counts"]
            estimates = [_format_metric(result, metric, get_estimate(subgroup, metric)) for metric in metrics]
            rows.append([name, f"{counts['scored']:,}", f"{counts['ungradable'] + counts['unreadable']:,}", *estimates])
        if any(notes := ["; ".join(subgroup["notes"]) for subgroup in subgroups.values()]):
            header, rows = [*header, "Caveat"], [[*row, note] for row, note in zip(rows, notes, strict=True)]
        tables.append(Table(f"By {heading}", header, rows))
    return tables


def build_referral_tables(result: Result) -> list[Table]:
    """Return the table of the referable AUROC and the referral decisions, if the referable classes are known."""
    if not (classes := result["referable_classes"]):
        return []
    title, auroc = f"Referral of class {', '.join(classes)}", format_estimate(result["auroc_referral"])
    if not (referral := result["referral"]):
        footnote = "The table has no refer column, so there is no sensitivity or specificity at a threshold."
        return [Table(title, [], [["Referable AUROC", auroc]], footnote)]
    views = {"All labelled": referral}
    footnote = "The intervals of the proportions are exact (Clopper-Pearson)."
    if any(values["not_graded"] for values in result["per_class"].values()):
        views["Graded only"] = referral["graded"]
        subject = UNGRADED_SUBJECTS[result["level"]]
        footnote = f"{subject} that was not graded counts as referred. {footnote}"
    rows = [["Referable AUROC", *[""] * (len(views) - 1), auroc]]
    rows += [[heading, *(format_estimate(view[name]) for view in views.values())] for name, heading in REFERRAL.items()]
    rows.append(["Missed", *(f"{view['missed']:,} of {view['referable']:,}" for view in views.values())])
    return [Table(title, ["", *views], rows, footnote)]


def build_referred_tables(result: Result) -> list[Table]:
    """Return the table of the fraction referred in each true class, if `result` has referral decisions."""
    if not (referral := result["referral"]):
        return []
    fractions = [*referral["referred_by_class"].items(), ("All", referral["referred"])]
    rows = [[name, format_estimate(fraction)] for name, fraction in fractions]
    return [Table("Fraction referred", ["True class", "Referred"], rows)]


def build_comparison_tables(result: Result) -> list[Table]:
    """Return the tables of the comparison with another model, if `result` has one."""
    if not (against := result["against"]):
        return []
    rows = []
    for name, title in METRIC_TITLES.items():
        if name not in against["difference"]:
            continue
        if name in REFERRAL_METRICS and all(against[model][name]["value"] is None for model in ("this", "other")):
            continue
        estimates = [_format_metric(result, name, against[model][name]) for model in ("this", "other")]
        rows.append([title, *estimates, _format_difference(result, name, against["difference"][name])])
    footnote = f"{STAR_LEGEND}; no correction is made for looking at several metrics."
    title = f"Against {against['predictions']}, on {against['shared']:,} {UNITS[result['level']]} that both graded"
    tables = [Table(title, ["", "This", "Other", "This minus other"], rows, footnote)]
    if test := against["delong_referral"] or against["delong"]:
        name = "Referable AUROC difference" if against["delong_referral"] else "AUROC difference"
        tables.append(
            Table("DeLong's test", [], [[name, format_estimate(test, "+")], ["p, two-sided", _format_p(test)]])
        )
    if per_class := against.get("per_class"):
        rows = [
            [
                name,
                *(format_estimate(values[model]["auroc"]) for model in ("this", "other")),
                format_estimate(values["delong"], "+"),
                _format_p(values["delong"]),
            ]
            for name, values in per_class.items()
        ]
        header = ["Label", "This", "Other", "This minus other", "p, two-sided"]
        tables.append(Table("DeLong's test of each label's AUROC", header, rows))
    return tables


def _format_p(test: Estimate) -> str:
    return "undefined" if test["p"] is None else f"{test['p']:.3g}"


def format_summary(result: Result) -> str:
    """Return the text that `hrvrl-fast evaluate` prints for `result`."""
    tables = [*build_referral_tables(result), *build_comparison_tables(result), build_overall_table(result)]
    tables += [*build_baseline_tables(result), *build_class_tables(result, ("auroc", "sensitivity", "specificity"))]
    tables += [*build_referred_tables(result), *build_subgroup_tables(result)]
    notes = "\n".join(f"Note: {note}" for note in result["notes"])
    headline = f"{result['predictions']}: {format_headline(result)}"
    return "\n\n".join([headline, *map(Table.to_text, tables), notes]).rstrip()
