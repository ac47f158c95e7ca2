"""`explain`."""

from typing import Any

import click

from hrvrl_fast.cli import options


@click.command("explain")
@options.photos
@options.model
@options.create_output_option("The directory for the report, the tables and the maps.")
@click.option("--av", type=options.DIRECTORY, help="A directory of artery/vein masks, to use in place of a segmenter.")
@options.av_convention
@click.option("--segmenter", metavar="MODEL", help="The model that finds the vessels.  [default: av-atto]")
@click.option(
    "--class",
    "class_name",
    metavar="NAME|predicted|referral",
    help="What to explain: a class or label, each photograph's prediction, or the referral score.  "
    "[default: referral if the model has a referral threshold, else predicted]",
)
@click.option("--labels", type=options.EXISTING, help="Sum up the shares by this table's labels, not by prediction.")
@options.combine_options(options.image_column, options.label_column, options.label_map, options.pass_columns)
@click.option(
    "--lesions",
    type=options.DIRECTORY,
    help="Score the maps against the lesion masks or LabelMe files in this directory.",
)
@click.option(
    "--against", type=options.DIRECTORY, help="Compare the lesion scores with those in another run's output directory."
)
@click.option("--deletion", is_flag=True, help="Test the maps by a deletion curve. Takes about three times as long.")
@options.combine_options(options.overwrite, options.gate, options.precision, options.device)
def run_explain(columns: Any, **arguments: Any) -> None:
    """Show what arteries, veins and background add to each referral or prediction, and where.

    An interrupted job continues when its command is repeated.

    \b
    Example:
      hrvrl-fast explain photos -m run -o explained --av masks
    """
    if arguments["av"] and arguments["segmenter"]:
        raise click.UsageError("give either --av or --segmenter")
    if arguments["against"] and not arguments["lesions"]:
        raise click.UsageError("--against compares lesion scores, so it needs --lesions")
    if (columns.image or columns.label or columns.label_map) and not arguments["labels"]:
        raise click.UsageError("--image-column, --label-column and --label-map describe the table of --labels")
    from hrvrl_fast.jobs.explain import explain
    from hrvrl_fast.reports.explanation import format_summary

    if text := format_summary(explain(**arguments, columns=columns).scores):
        click.echo(text)
