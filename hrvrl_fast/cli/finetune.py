"""The `finetune` and `study` commands, which share their options."""

from pathlib import Path
from typing import Any, get_args

import click

from hrvrl_fast.cli import options, training_options
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.spec import STRIDE, TaskKind

FROM_RECIPE = "  [default: the recipe's]"


def _check_input_size(context: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value and value % STRIDE:
        raise click.BadParameter(f"must be a multiple of {STRIDE}")
    return value


def _parse_fractions(context: click.Context, parameter: click.Parameter, value: str) -> list[float]:
    return [click.FloatRange(0, 1, min_open=True)(part, parameter, context) for part in value.split(",")]


def _parse_class_names(context: click.Context, parameter: click.Parameter, value: str | None) -> dict[str, str] | None:
    if value is None:
        return None
    from hrvrl_fast.tables.label_map import parse_class_names

    return parse_class_names(value)


shared_options = options.combine_options(
    click.argument("photos", type=options.EXISTING),
    click.option("--labels", type=options.EXISTING, metavar="TABLE", help="Without it, directories name the classes."),
    options.create_output_option("The run's directory. The same command resumes an unfinished one."),
    click.option("--test", type=options.EXISTING, metavar="PHOTOS", help="Photographs to score at the end."),
    click.option("--test-labels", type=options.EXISTING, metavar="TABLE", help="Their table."),
    options.columns,
    click.option(
        "--class-names",
        callback=_parse_class_names,
        metavar="CLASS=NAME,...",
        help="Display names, such as 0=none,1=mild. Options that take a class accept them too.",
    ),
    options.init,
    options.size,
    click.option("--frozen", is_flag=True, help="Fit the probe alone, on the encoder's embeddings."),
    options.create_choice_option("--recipe", ["default", "paper"]),
    training_options.config,
    click.option(
        "--distil/--no-distil",
        default=True,
        help="After tuning, train again for steadier predictions and fuller maps. That doubles the time.",
    ),
    click.option("--epochs", type=click.IntRange(1), help="Tuning epochs." + FROM_RECIPE),
    click.option("--batch-size", type=click.IntRange(1), help="Over all processes." + FROM_RECIPE),
    click.option("--rate", type=options.FRACTION, help="The highest learning rate." + FROM_RECIPE),
    click.option(
        "--input-size", type=click.IntRange(64, 2048), callback=_check_input_size, help="Pixels.  [default: 512]"
    ),
    click.option(
        "--region-share",
        type=click.FloatRange(0, 1, max_open=True),
        help="The fraction of training views that show only some regions, as explanations do." + FROM_RECIPE,
    ),
    click.option("--segmenter", default="av-atto", metavar="MODEL", help="Finds those regions."),
    options.create_refer_option("refer", "Referable classes, such as 2,3,4."),
    click.option(
        "--sensitivity",
        type=options.FRACTION,
        help="The target sensitivity of the referral, or of each label if multilabel.  [default: 0.9 for --refer]",
    ),
    options.seed,
    options.runtime,
    training_options.tensorboard,
)


def _build_job_arguments(output: Path, settings: dict[str, Any]) -> tuple[Any, Path, Any, Any]:
    """Check the options in `settings`, and return the jobs' `Dataset`, output, `FinetuneOptions` and `Runtime`."""
    if settings["sensitivity"] and not settings["refer"] and settings.get("task") != "multilabel":
        raise click.UsageError("--sensitivity needs --refer, the classes to refer, or --task multilabel")
    if settings["frozen"] and (settings["epochs"] or settings["rate"] or settings["batch_size"]):
        raise click.UsageError("--frozen fits the probe exactly, so it takes no --epochs, --batch-size or --rate")
    from hrvrl_fast.jobs.finetune import Dataset, FinetuneOptions, Runtime

    def pop_values(*names: str) -> list[Any]:
        return [settings.pop(name) for name in names]

    dataset = Dataset(*pop_values("photos", "labels", "test", "test_labels", "columns"))
    runtime = Runtime(**{name: settings.pop(name) for name in ("device", "amp", "compile", "tensorboard")})
    return dataset, output, FinetuneOptions(**{k: v for k, v in settings.items() if v is not None}), runtime


@click.command("finetune")
@shared_options
@options.create_choice_option(
    "--task",
    get_args(TaskKind),
    "multilabel takes a --label-column of 0/1 for each label, and regression one of numbers.",
)
@click.option(
    "--folds",
    type=click.IntRange(2),
    metavar="K",
    help="First cross-validate by patient in K folds, and score the out-of-fold predictions.",
)
def run_finetune(output: Path, **settings: Any) -> None:
    """Train a classifier or a regression model, calibrate it, and report its scores.

    PHOTOS is a directory with a table of --labels, or a directory for each class; either may lie under train, val and
    test. With no validation set, a fifth of the patients is held out. RUN/data.csv has the status of each photograph.
    Patients come from the table, from names with an eye such as 0149_OD, or from --patient-pattern.

    \b
    Examples:
      hrvrl-fast finetune photos --labels grades.csv -o run --size atto --amp --refer 2,3,4
      hrvrl-fast finetune photos --labels labels.csv -o run --task regression --label-column age --frozen --folds 5
    """
    arguments = _build_job_arguments(output, settings)
    from hrvrl_fast.jobs import finetune as job
    from hrvrl_fast.reports.summary import format_key_metrics, format_summary

    results = job.finetune(*arguments)
    if get_world().is_rank_zero:
        splits = [name for name in job.EVALUATION_DIRECTORIES if name in results]
        click.echo(format_summary(results[splits[-1]]) + "\n")
        for name in splits:
            metrics = format_key_metrics(results[name]).items()
            lines = (f"{title}, {name.replace('_', '-')}: {estimate}" for title, estimate in metrics)
            click.echo("\n".join(lines) + f"; {output / name / 'report.html'}")
        click.echo(f"Model: {output / 'model'}")


@click.group("study")
def run_study() -> None:
    """Fine-tune several times over, and compare the results.

    \b
    Example:
      hrvrl-fast study label-efficiency photos --labels grades.csv -o study --frozen
    """


repeats = click.option("--repeats", type=click.IntRange(1), default=1, help="Runs to average, each with its own seed.")


def _print_study(results: dict[str, Any], output: Path) -> None:
    from hrvrl_fast.reports.study import build_study_table

    if get_world().is_rank_zero:
        click.echo(f"{build_study_table(results).to_text()}\n\nReport: {output / 'report.html'}")


@run_study.command("label-efficiency")
@shared_options
@click.option("--fractions", default="0.1,0.2,0.5,1", callback=_parse_fractions, help="Fractions of the labels.")
@repeats
def study_label_efficiency(output: Path, fractions: list[float], repeats: int, **settings: Any) -> None:
    """Train on nested fractions of the training patients, with one validation and one test set.

    \b
    Example:
      hrvrl-fast study label-efficiency photos --labels grades.csv -o study --frozen --repeats 5
    """
    arguments = _build_job_arguments(output, settings)
    from hrvrl_fast.jobs import study as job

    _print_study(job.study_label_efficiency(*arguments, fractions=fractions, repeats=repeats), output)


@run_study.command("ablation")
@shared_options
@repeats
def study_ablation(output: Path, repeats: int, **settings: Any) -> None:
    """Train from random weights, from ImageNet's, and from each stage of the pretraining run given as --init.

    \b
    Example:
      hrvrl-fast study ablation photos --labels grades.csv --init pretraining-run -o study --amp
    """
    arguments = _build_job_arguments(output, settings)
    from hrvrl_fast.jobs import study as job

    _print_study(job.study_ablation(*arguments, repeats=repeats), output)
