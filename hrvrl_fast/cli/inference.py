"""`predict`, `embed` and `segment`."""

from typing import Any

import click

from hrvrl_fast.cli import options


@click.command("predict")
@options.photos
@options.model
@options.create_output_option("The table to write: FILE.csv or FILE.jsonl.")
@click.option(
    "--patients",
    metavar="TABLE|names|folders|dicom",
    help="Also write FILE.patients.csv (or .jsonl), with a referral decision for each patient. Patients come from a "
    "table, from names such as 10_left.jpg, from a directory for each, or from DICOM headers.",
)
@click.option(
    "--write-patient-ids",
    is_flag=True,
    help="With --patients dicom, label each patient by PatientID, not by the name of the first photograph.",
)
@options.combine_options(options.image_column, options.patient_column, options.patient_pattern, options.pass_columns)
@options.combine_options(options.overwrite, options.gate, options.precision, options.device)
def run_predict(columns: Any, **arguments: Any) -> None:
    """Grade photographs, with one row for each.

    An interrupted job continues when its command is repeated.

    \b
    Example:
      hrvrl-fast predict photos -m run -o predictions.csv
    """
    if (columns.image or columns.patient) and not arguments["patients"]:
        raise click.UsageError("--image-column and --patient-column describe the table of --patients")
    if columns.patient_pattern is not None and arguments["patients"] != "names":
        raise click.UsageError("--patient-pattern needs --patients names")
    if arguments["write_patient_ids"] and arguments["patients"] != "dicom":
        raise click.UsageError("--write-patient-ids needs --patients dicom")
    from hrvrl_fast.jobs.predict import predict

    predict(**arguments, columns=columns)


@click.command("embed")
@options.photos
@options.model
@options.create_output_option("The file to write: FILE.npz, FILE.npy or FILE.csv.")
@options.combine_options(options.overwrite, options.gate, options.precision, options.device)
def run_embed(**arguments: Any) -> None:
    """Write each photograph's embedding.

    The model needs no classifier. An interrupted job continues when its command is repeated.

    \b
    Example:
      hrvrl-fast embed photos -m run -o embeddings.npz
    """
    from hrvrl_fast.jobs.embed import embed

    embed(**arguments)


@click.command("segment")
@options.photos
@click.option("-m", "--model", default="av-atto", metavar="MODEL", help="A model with a segmenter.")
@options.create_output_option("The directory for the masks.")
@click.option(
    "--truth", type=options.DIRECTORY, help="Score against the artery/vein masks in this directory, and write a report."
)
@options.av_convention
@click.option("--overlays", is_flag=True, help="Write the report of overlays even without --truth.")
@options.combine_options(options.overwrite, options.gate, options.device)
def run_segment(**arguments: Any) -> None:
    """Find the arteries and veins in photographs.

    Each mask is a PNG of its photograph's size: red artery, blue vein, green crossing.

    \b
    Example:
      hrvrl-fast segment test/images -m run -o masks --truth test/av
    """
    from hrvrl_fast.jobs.segment import segment
    from hrvrl_fast.reports.segmentation import build_score_table

    if scores := segment(**arguments).scores:
        click.echo(build_score_table(scores).to_text())
