"""The metrics of a predictions table, in the form that `evaluate` returns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.redaction import redact_paths
from hrvrl_fast.stats.bootstrap import RESAMPLES
from hrvrl_fast.stats.intervals import Estimate, create_estimate, estimate_proportion, factorize_patients
from hrvrl_fast.stats.metrics import run_delong_test
from hrvrl_fast.stats.multilabel_scores import MultilabelScorer
from hrvrl_fast.stats.referral import compute_referral_metrics
from hrvrl_fast.stats.regression_scores import RegressionScorer
from hrvrl_fast.stats.scores import Bootstrap, ClassificationScorer, Scorer, estimate_percentiles
from hrvrl_fast.stats.thresholds import DEFAULT_THRESHOLD
from hrvrl_fast.tables.labels import normalize_heading, resolve_class_names
from hrvrl_fast.tables.levels import Level, aggregate_predictions, list_level_notes
from hrvrl_fast.tables.names import match_names
from hrvrl_fast.tables.prediction_table import UNNAMED_TARGET, Predictions, are_numbered
from hrvrl_fast.tables.predictions import STATUSES, is_run_table
from hrvrl_fast.tables.subgroups import Grouping, assign_subgroups, split_subgroups


def evaluate_table(
    table: Predictions,
    other: Predictions | None,
    referable: Sequence[str] | None,
    seed: int,
    level: Level = "image",
    groupings: Sequence[Grouping] = (),
    class_order: Sequence[str] | None = None,
) -> tuple[dict[str, Any], Scorer]:
    """Score `table` at `level`, in all and in the subgroups of `groupings`, and compare it with `other`.

    `referable` replaces the referable classes of the tables, and `class_order` the order of their classes.

    Returns the result of `evaluate` with the notes on its inputs, and the scorer of the scored rows. Raises
    `HrvrlError` if no row can be scored, or if an argument does not fit the table.
    """
    if table.task != "classification" and (referable or class_order):
        raise HrvrlError(f"{table.path}: is a {table.task} table, but --refer and --class-order are for classification")
    if class_order:
        table = table.with_classes(resolve_class_names(class_order, table.classes), "--class-order")
    tables = [table, *([_match_classes(other, table)] if other else [])]
    names = _format_table_names([item.path for item in tables])
    notes = _list_input_notes(table, other, names)
    if table.task == "classification":
        table, notes = _resolve_referable(tables, names, referable)
    table.get_scored_rows()
    table, subgroup_notes = assign_subgroups(table, groupings)
    is_ordered = bool(class_order) or are_numbered(table.classes)

    def combine_rows(predictions: Predictions) -> Predictions:
        return aggregate_predictions(predictions.merge_classes(), level, is_ordered)

    units = combine_rows(table)
    if not np.any(units.graded & units.labelled):
        raise HrvrlError(f"{table.path}: every labelled {level} has a photograph that was not graded")
    bootstrap = run_bootstrap(units, seed)
    summary, comparison = _summarize_table(units, bootstrap), None
    if other:
        first, second = map(combine_rows, _align_predictions(table, tables[1]))
        comparison = {"predictions": names[1], **_compare_predictions(first, second, seed)}
    summary["counts"] |= {"labels_without_prediction": table.unmatched_labels}
    subgroups = {
        heading: {
            name: _summarize_subgroup(rows, bootstrap.scorer, seed)
            for name, rows in split_subgroups(units, heading).items()
        }
        for heading in units.attributes
    }
    result = {
        "predictions": names[0],
        "task": table.task,
        "level": level,
        "photographs": len(table.names),
        "classes": list(units.classes),
        "is_ordered": is_ordered and table.task == "classification",
        "resamples": RESAMPLES,
        "seed": seed,
        **summary,
        "referable_classes": list(units.referable) or None,
        "against": comparison,
        "subgroups": subgroups or None,
        "notes": [*notes, *list_level_notes(table, level), *subgroup_notes],
    }
    return result, bootstrap.scorer


def _match_classes(other: Predictions, table: Predictions) -> Predictions:
    """Return `other` with the classes of `table`. Raises `HrvrlError` if it has another task or other classes."""
    if other.task != table.task:
        raise HrvrlError(f"{other.path}: is a {other.task} table, but {table.path} is a {table.task} table")
    return other if table.task == "regression" else other.with_classes(table.classes, table.path)


def _list_input_notes(table: Predictions, other: Predictions | None, names: list[str]) -> list[str]:
    """Return the caveats of multilabel or regression tables."""
    tables = dict(zip(names, [table, other or table], strict=False))
    if table.task == "multilabel":
        return [
            f"{name} has no predicted_<label> columns, so each label's threshold is {DEFAULT_THRESHOLD}."
            for name, item in tables.items()
            if item.decisions is None
        ]
    values = table.outputs[table.graded]
    if table.task == "regression" and np.array_equal(values, values.round()):
        return [
            f"{names[0]} has no p_<class> columns, so its whole numbers are scored as a regression, not as classes."
        ]
    targets = {normalize_heading(item.classes[0]): item.classes[0] for item in tables.values()}
    if table.task == "regression" and len(set(targets) - {UNNAMED_TARGET}) > 1:
        return [f"The tables predict {format_names([*targets.values()])}, but are scored against the same labels."]
    return []


def _resolve_referable(
    tables: list[Predictions], names: list[str], referable: Sequence[str] | None
) -> tuple[Predictions, list[str]]:
    """Return the first of `tables` with the referable classes that it is scored for, and the notes on them."""
    recorded = [item.with_referable(None).referable for item in tables]
    table = tables[0].with_referable(referable or next(filter(None, recorded), None))
    notes = [
        f"The refer column of {name} is for class {', '.join(classes)}, but is scored for {', '.join(table.referable)}."
        for name, classes in zip(names, recorded, strict=True)
        if classes and classes != table.referable
    ]
    if conflict := table.describe_referral_conflict():
        if referable:
            raise HrvrlError(conflict)
        notes = [f"{conflict} to score the referral."]
    elif table.referred is not None and not table.referable:
        notes.append("The table does not show which classes are referable; name them with --refer for the sensitivity.")
    return table, notes


def _format_table_names(paths: Sequence[Path]) -> list[str]:
    """Return distinct names for the tables at `paths` with no absolute path. A run's table keeps its split."""
    names = zip(paths, redact_paths(paths), strict=True)
    return [
        f"{path.absolute().parent.name}/{name}" if name == path.name and is_run_table(path) else name
        for path, name in names
    ]


def run_bootstrap(table: Predictions, seed: int = 0, rows: np.ndarray | None = None) -> Bootstrap:
    """Score the `rows` of `table`, by default all that are graded and labelled."""
    cases = table.select_rows(table.get_scored_rows() if rows is None else rows)
    groups = factorize_patients(cases.patients, len(cases.names))
    scorer: Scorer
    if table.task == "regression":
        scorer = RegressionScorer(cases.targets[:, 0], cases.outputs[:, 0], groups)
    elif table.task == "multilabel":
        scorer = MultilabelScorer(cases.targets, cases.outputs, cases.get_label_decisions(), groups)
    else:
        scorer = ClassificationScorer(cases.targets, cases.outputs, groups, cases.get_referable_mask(), cases.referred)
    return Bootstrap.from_scorer(scorer, seed)


def _summarize_table(table: Predictions, bootstrap: Bootstrap | None) -> dict[str, Any]:
    """Return the row counts and metrics of `table`, whose scored rows gave `bootstrap`, if it has any."""
    counts = {
        "rows": len(table.names),
        "scored": int(np.sum(table.graded & table.labelled)),
        "unlabelled": int(np.sum(table.graded & ~table.labelled)),
        **{status: int(np.sum(table.statuses == index)) for index, status in enumerate(STATUSES) if index},
        "patients": int(bootstrap.scorer.groups.max()) + 1 if bootstrap else 0,
    }
    metrics = {**bootstrap.summarize_overall(), **_summarize_details(table, bootstrap)} if bootstrap else {}
    return {"counts": counts, **metrics, "referral": _summarize_referral(table)}


def _summarize_subgroup(table: Predictions, scorer: Scorer, seed: int) -> dict[str, Any]:
    """Return the results of a subgroup. With no scored row, the overall metrics of `scorer` are undefined."""
    if np.any(table.graded & table.labelled):
        return _summarize_table(table, run_bootstrap(table, seed))
    return _summarize_table(table, None) | {name: create_estimate() for name in scorer.overall_metrics}


def _summarize_details(table: Predictions, bootstrap: Bootstrap) -> dict[str, Any]:
    """Return the results for each class or label, or the baseline of a regression model."""
    scorer, class_count = bootstrap.scorer, len(table.classes)
    if isinstance(scorer, RegressionScorer):
        errors = {name: (bootstrap.metrics[name], bootstrap.metrics[f"baseline_{name}"]) for name in ("mae", "rmse")}
        baseline = {name: estimate_percentiles(values) for name, (_, values) in errors.items()}
        difference = {name: estimate_percentiles(model - values) for name, (model, values) in errors.items()}
        return {"baseline": {"mean": float(scorer.targets.mean()), **baseline, "difference": difference}}
    is_multilabel = table.task == "multilabel"
    truth = table.targets if is_multilabel else table.targets[:, None] == np.arange(class_count)
    counts = {"cases": (truth[table.graded] == 1).sum(0), "not_graded": (truth[~table.graded] == 1).sum(0)}
    if is_multilabel:
        counts["labelled"] = np.sum(~np.isnan(truth[table.graded]), axis=0)
    per_class = {
        name: {**{key: int(values[index]) for key, values in counts.items()}, **bootstrap.summarize_class(index)}
        for index, name in enumerate(table.classes)
    }
    if not isinstance(scorer, ClassificationScorer):
        return {"per_class": per_class}
    confusion = np.bincount(scorer.confusion_bins, minlength=class_count**2).reshape(class_count, -1)
    return {"per_class": per_class, "confusion": confusion.tolist()}


def _summarize_referral(table: Predictions) -> dict[str, Any] | None:
    """Return the metrics of the `refer` column on all labelled rows and on the graded ones; None without it."""
    if table.referred is None:
        return None
    mask, labelled = table.get_referable_mask(), table.targets >= 0
    referred, targets, graded = table.referred[labelled], table.targets[labelled], table.graded[labelled]
    groups = factorize_patients(table.patients, len(labelled))[labelled]
    summary: dict[str, Any] = {
        "classes": list(table.referable) or None,
        "referred": estimate_proportion(referred, groups),
        "referred_by_class": {
            name: estimate_proportion(referred[targets == index], groups[targets == index])
            for index, name in enumerate(table.classes)
        },
    }
    if mask is not None:
        summary |= compute_referral_metrics(referred, mask[targets], groups)
        summary["graded"] = compute_referral_metrics(referred[graded], mask[targets[graded]], groups[graded])
    return summary


def _align_predictions(table: Predictions, other: Predictions) -> tuple[Predictions, Predictions]:
    """Return both tables with the rows and labels of `table`. A row is graded only if both graded it.

    Raises `HrvrlError` if the tables, whose classes are in one order, differ in a label or share no scored row.
    """
    matches = np.array([-1 if row is None else row for row in match_names(table.names, other.names, other.path)])
    aligned = other.select_rows(matches)
    statuses = np.maximum(table.statuses, np.where(matches >= 0, aligned.statuses, 1))
    shared = (statuses == 0) & table.labelled
    if not shared.any():
        raise HrvrlError(
            f"{other.path}: grades none of the labelled photographs of {table.path}; "
            f"its names are like {format_names(other.names, 2)}, and the others like {format_names(table.names, 2)}"
        )
    if table.task == "classification":
        differs = aligned.labelled & (table.class_groups[aligned.targets] != table.targets)
    else:
        differs = np.any(np.abs(aligned.targets - table.targets) > 1e-6 * np.abs(table.targets), axis=1)
    if len(conflicts := np.flatnonzero(shared & differs)):
        raise HrvrlError(
            f"{other.path}: {len(conflicts):,} labels differ from those in {table.path}, first that of "
            f"{table.names[conflicts[0]]!r}; are these the same photographs? --labels sets one truth for both"
        )
    first = replace(table, statuses=statuses)
    results: dict[str, Any] = {name: getattr(aligned, name) for name in ("path", "outputs", "referred", "decisions")}
    return first, replace(first, **results)


def _compare_predictions(table: Predictions, other: Predictions, seed: int) -> dict[str, Any]:
    """Score the aligned tables on the same resamples."""
    if not len(rows := np.flatnonzero(table.graded & table.labelled)):
        raise HrvrlError(f"{other.path}: no labelled eye or patient is graded in full by both it and {table.path}")
    first, second = run_bootstrap(table, seed, rows), run_bootstrap(other, seed, rows)
    targets, groups, outputs = table.targets[rows], first.scorer.groups, (table.outputs[rows], other.outputs[rows])

    def compare_scores(positive: np.ndarray, columns: np.ndarray | list[int], known: np.ndarray | slice) -> Estimate:
        scores = [values[known][:, columns].sum(1) for values in outputs]
        return run_delong_test(positive[known], scores[0], scores[1], groups[known])

    tests: dict[str, Any] = {"delong": None, "delong_referral": None}
    if table.task == "multilabel":
        tests["per_class"] = {
            name: {
                "this": first.summarize_class(index),
                "other": second.summarize_class(index),
                "delong": compare_scores(targets[:, index] == 1, [index], ~np.isnan(targets[:, index])),
            }
            for index, name in enumerate(table.classes)
        }
    elif len(table.classes) == 2:
        tests["delong"] = compare_scores(targets == 1, [1], slice(None))
    if (mask := table.get_referable_mask()) is not None:
        tests["delong_referral"] = compare_scores(mask[targets], mask, slice(None))
    models = {"this": _summarize_model(first), "other": _summarize_model(second)}
    return {"shared": len(rows), **models, "difference": first.estimate_difference(second), **tests}


def _summarize_model(bootstrap: Bootstrap) -> dict[str, Estimate]:
    """Return the overall metrics, and the sensitivity and specificity of the decisions with their exact intervals."""
    if not isinstance(bootstrap.scorer, ClassificationScorer):
        return bootstrap.summarize_overall()
    referral, decisions = bootstrap.scorer.referral, {}
    if referral and referral.referred is not None:
        decisions = compute_referral_metrics(referral.referred, referral.positive, referral.groups)
    estimates = {f"{name}_referral": decisions.get(name, create_estimate()) for name in ("sensitivity", "specificity")}
    return bootstrap.summarize_overall() | estimates
