"""`hrvrl-fast evaluate`: score a predictions table against labels, and compare it with another."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.reports.notes import build_notes, build_subgroup_notes
from hrvrl_fast.runtime.files import write_json
from hrvrl_fast.spec import TaskKind
from hrvrl_fast.tables.evaluation import evaluate_table
from hrvrl_fast.tables.labels import Columns
from hrvrl_fast.tables.levels import Level
from hrvrl_fast.tables.prediction_reader import read_predictions
from hrvrl_fast.tables.subgroups import parse_groupings

REPORT_FILE = "report.html"
METRICS_FILE = "metrics.json"
SUMMARIES = METRICS_FILE, REPORT_FILE


def evaluate(
    predictions: str | Path,
    labels: str | Path | None = None,
    against: str | Path | None = None,
    output: str | Path | None = None,
    columns: Columns | None = None,
    referable: Sequence[str] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    by: str | Sequence[str] = (),
    level: Level = "image",
    task: TaskKind | None = None,
    class_order: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score a predictions table, with a 95% interval for every metric.

    Args:
        predictions: A table with the columns `image` and `p_<class>` (regression: `prediction`), or a .jsonl file.
        labels: A label table, if `predictions` has no label column.
        against: Another model's predictions for the same photographs, to compare with.
        output: A directory for `metrics.json` and `report.html`.
        columns: The headings, the label map and the patient pattern of the table that holds the labels.
        referable: The referable classes, in place of those that the table records.
        seed: The seed of the bootstrap resamples.
        overwrite: Whether to replace files that were not written for `predictions`, or that were changed since.
        by: One or more columns of either table to give subgroup results for, as `COLUMN`, `COLUMN:each` or `age:50,65`.
        level: Whether to score each photograph, eye or patient.
        task: The task of the predictions. By default, their columns show it.
        class_order: The classes from the mildest to the worst, if their names have no numbers.

    Returns:
        The object that `--json` prints. Every estimate in it is `{"value", "low", "high"}`.

    Raises:
        HrvrlError: If a table is invalid, the labels do not fit the classes, or `output` holds files of another origin.
    """
    for name, value, choices in (("level", level, get_args(Level)), ("task", task or "regression", get_args(TaskKind))):
        if value not in choices:
            raise HrvrlError(f"{name} is {value!r}, not one of {format_names(choices)}")
    groupings = parse_groupings([by] if isinstance(by, str) else by or ())
    destination = Output.for_directory(Path(output), "evaluate", SUMMARIES, overwrite) if output else None
    if destination:
        destination.check([predictions], [predictions, labels, against])
    columns = columns or Columns()
    table = read_predictions(predictions, labels, columns, task=task, attributes=[item.heading for item in groupings])
    other_columns = Columns(label_map=columns.label_map)
    other_task = "multilabel" if table.task == "multilabel" else task  # its labels, which may show that, are not read
    other = read_predictions(against, None, other_columns, not labels, other_task) if against else None
    result, scorer = evaluate_table(table, other, referable, seed, level, groupings, class_order)
    for subgroups in (result["subgroups"] or {}).values():
        for subgroup in subgroups.values():
            subgroup["notes"] = build_subgroup_notes(result, subgroup)
    result = {**result, "label_map": columns.label_map}
    result["notes"] = [*result.pop("notes"), *build_notes(result)]
    if destination:
        from hrvrl_fast.reports.evaluation import write_report

        with destination.publish_summaries() as directory:
            write_json(directory / METRICS_FILE, result)
            write_report(directory / REPORT_FILE, result, scorer)
    return result
