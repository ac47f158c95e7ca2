"""`evaluate` and `calibrate`: the commands that read labelled predictions."""

import json
from pathlib import Path
from typing import Any, get_args

import click

from hrvrl_fast.cli import options
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import TaskKind

_label_options = options.combine_options(
    click.option("--labels", type=options.EXISTING, metavar="TABLE", help="Labels, if PREDICTIONS has none."),
    options.columns,
)


@click.command("evaluate")
@click.argument("predictions", type=options.EXISTING)
@_label_options
@click.option("--against", type=options.EXISTING, metavar="OTHER.csv", help="Another model's predictions to compare.")
@options.create_refer_option("referable", "The referable classes, such as 2,3,4.  [default: the table's]")
@click.option(
    "--by",
    metavar="COLUMN",
    multiple=True,
    help="Add results for each subgroup of a column of either table. Numbers are split at their quartiles, or as in "
    "age:50,65. May be repeated.",
)
@options.create_choice_option("--level", ["image", "eye", "patient"], "Score each photograph, eye or patient.")
@click.option(
    "--class-order",
    callback=options.parse_names,
    metavar="CLASSES",
    help="Named classes from the mildest to the worst, for --level and quadratic kappa.",
)
@click.option("--task", type=click.Choice(get_args(TaskKind)), help="[default: as the columns of PREDICTIONS show]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the tables.")
@options.seed
@options.create_output_option("A directory for report.html and metrics.json.", required=False)
@options.overwrite
def run_evaluate(as_json: bool, output: Path | None, **arguments: Any) -> None:
    """Score predictions against labels, with 95% intervals.

    PREDICTIONS is a table or a .jsonl file of predict. Another program's table needs the columns image and p_<class>
    or, for regression, prediction. The labels are in the table too, or in --labels.

    \b
    Example:
      hrvrl-fast evaluate predictions.csv --labels grades.csv -o evaluation
      hrvrl-fast evaluate new.csv --labels grades.csv --against old.csv --json
      hrvrl-fast evaluate predictions.csv --labels grades.csv --level patient --by sex --by age:50,65
      hrvrl-fast evaluate predictions.csv --labels referable.csv --label-map 0=0+1,1=2+3+4
    """
    from hrvrl_fast.jobs import evaluate as job
    from hrvrl_fast.reports.summary import format_summary

    result = job.evaluate(output=output, **arguments)
    click.echo(json.dumps(result, indent=2) if as_json else format_summary(result))
    if output:
        log.info("Wrote %s", output / job.REPORT_FILE)


@click.command("calibrate")
@click.argument("model")
@click.argument("predictions", type=options.EXISTING, required=False)
@_label_options
@options.create_refer_option("referable", "The referable classes.  [default: the model's]")
@click.option(
    "--sensitivity",
    type=options.FRACTION,
    help="The sensitivity that the lower 95% bound must reach.  [default: the model's, or 0.9]",
)
@click.option("--specificity", type=options.FRACTION, help="Instead, the specificity that the lower bound must reach.")
@click.option("--threshold", type=options.FRACTION, help="Instead, a threshold, such as one from the printed table.")
@click.option("--photos", type=options.EXISTING, help="A directory of 56 or more photographs to calibrate int8 on.")
@options.create_output_option("A new directory for the recalibrated model. Without it, nothing is written.", False)
def run_calibrate(output: Path | None, **arguments: Any) -> None:
    """Refit the temperature and choose the operating point, without retraining.

    PREDICTIONS is what MODEL itself predicted for labelled photographs that it was not trained on. MODEL may be a
    model directory, a finished run or a directory of export or build-trt, and is left as it is. The printed table
    shows what each sensitivity costs in specificity. A multilabel model gets a threshold for each label.

    With --photos, int8 is calibrated too, and becomes the default on a CPU if it agrees with fp32. That needs no
    PREDICTIONS.

    \b
    Example:
      hrvrl-fast predict site-photos -m run -o site.csv
      hrvrl-fast calibrate run site.csv --labels site-grades.csv
      hrvrl-fast calibrate run site.csv --labels site-grades.csv --refer 2,3,4 --sensitivity 0.9 -o site-model
      hrvrl-fast calibrate run --photos site-photos -o faster-model
    """
    from hrvrl_fast.jobs import calibrate as job
    from hrvrl_fast.reports.operating_points import PLOT_FILE

    fit = job.calibrate(output=output, **arguments)
    if fit.cases:
        click.echo(
            f"Temperature {fit.before.temperature:.3f} -> {fit.after.temperature:.3f} on {fit.cases:,} photographs; "
            f"their log loss {fit.log_loss[0]:.3f} -> {fit.log_loss[1]:.3f}."
        )
    if fit.auroc_referral is not None:
        click.echo(f"Referable AUROC on these photographs: {fit.auroc_referral:.3f}.")
    if fit.operating_points:
        click.echo(f"\n{fit.operating_points.to_table().to_text()}\n")
    if output is None:
        click.echo("Nothing was written; give -o DIRECTORY for the recalibrated model.")
    elif fit.operating_points:
        click.echo(f"Wrote {output}; the ROC plot is {output / PLOT_FILE}")
    else:
        click.echo(f"Wrote {output}")
