"""`pretrain` and `sample`: the commands that read artery/vein data."""

from pathlib import Path
from typing import Any

import click

from hrvrl_fast.cli import options, training_options
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.spec import SegmenterSpec


@click.command("pretrain")
@click.argument("av_data", nargs=-1, required=True, type=options.EXISTING)
@options.create_output_option("The run's directory. The same command resumes an unfinished one.")
@options.create_choice_option("--stage", ["both", "contrastive", "segmentation"])
@options.combine_options(options.size, options.init)
@options.create_choice_option(
    "--recipe", ["default", "segmenter", "paper"], help="segmenter gives the best masks, but a poor start for finetune."
)
@training_options.config
@click.option("--steps", type=click.IntRange(1), help="Steps of each stage.  [default: the recipe's]")
@click.option("--batch-size", type=click.IntRange(1), help="Over all processes.  [default: the recipe's]")
@click.option(
    "--held-out",
    multiple=True,
    type=options.EXISTING,
    metavar="AV_DATA",
    help="Photographs to score each stage on, and not to train on. May be repeated.",
)
@options.av_convention
@options.seed
@options.runtime
@training_options.tensorboard
def run_pretrain(
    av_data: tuple[Path, ...],
    output: Path,
    device: str,
    amp: bool,
    compile: bool | None,
    tensorboard: bool,
    **settings: Any,
) -> None:
    """Pretrain on vessels: contrastive learning, then artery/vein segmentation.

    AV_DATA is a directory with `images/` and `av/`. The finished run serves as `finetune --init` and as a segmenter.

    \b
    Example:
      hrvrl-fast pretrain drive/training hrf/training --held-out drive/test -o run --size atto --amp
    """
    from hrvrl_fast.jobs import pretrain as job
    from hrvrl_fast.reports.pretraining import format_summary
    from hrvrl_fast.training.settings import Runtime

    if click.get_current_context().get_parameter_source("seed") is click.core.ParameterSource.DEFAULT:
        del settings["seed"]  # so that the default does not override --config
    runtime = Runtime(device, amp, compile, tensorboard=tensorboard)
    results = job.pretrain(av_data, output, job.PretrainOptions(**settings), runtime)
    if get_world().is_rank_zero:
        click.echo(f"{format_summary(results)}\nModel: {output / 'model'}\nReport: {output / 'report.html'}")


@click.command("sample")
@click.argument("av_data", nargs=-1, required=True, type=options.EXISTING)
@options.create_output_option("A new directory for the counts and the montages.")
@click.option(
    "--fundus-width",
    type=click.IntRange(96),
    default=SegmenterSpec.fundus_width,
    help="Every fundus is scaled to this many pixels.",
)
@options.av_convention
@options.seed
def run_sample(av_data: tuple[Path, ...], output: Path, fundus_width: int, av_convention: str, seed: int) -> None:
    """Count pretraining instances, and draw montages of what each stage would see.

    AV_DATA is a directory with photographs in images/ and their artery/vein masks in av/.

    \b
    Example:
      hrvrl-fast sample drive/training hrf/training -o samples
    """
    from hrvrl_fast.jobs import sample as job

    counts = job.sample(av_data, output, fundus_width, av_convention, seed)
    click.echo(f"{'Side':>6}{'Patches':>10}{'Vascular':>12}{'Non-vascular':>14}")
    for side, row in (counts["by_side"] | {"all": counts}).items():
        click.echo(f"{side:>6}{row['patches']:>10,}{row['vascular']:>12,}{row['non_vascular']:>14,}")
    click.echo(f"Photographs: {counts['photographs']:,}. Counts and montages are in {output}")
