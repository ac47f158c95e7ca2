"""`import`, `export` and `build-trt`: the commands that convert a model."""

from pathlib import Path
from typing import Any

import click

from hrvrl_fast.cli import options

FLOAT_TYPES = ["fp32", "fp16", "bf16"]

segmenter_options = options.combine_options(
    click.option("--segmenter", metavar="MODEL", default="av-atto", help="Include it, so that explain needs no masks."),
    click.option("--no-segmenter", is_flag=True, help="Leave the segmenter out of the directory."),
)


@click.command("export")
@click.argument("model")
@options.create_output_option("The directory to write, or a file that ends in .onnx.")
@click.option("--precision", type=click.Choice(FLOAT_TYPES), default="fp32", help="The type of the matrix products.")
@options.create_choice_option(
    "--part",
    ["auto", "classifier", "segmenter", "encoder"],
    help="The content of an .onnx file. auto takes the first of these that the model has.",
)
@segmenter_options
@options.overwrite
def run_export(model: str, output: Path, segmenter: str, no_segmenter: bool, **settings: Any) -> None:
    """Write a model as a directory that runs without PyTorch, or as one ONNX file.

    predict, embed, segment and explain run the directory on ONNX Runtime. An .onnx file is for your own runtime: it
    takes framed RGB uint8 pixels, and its metadata holds the classes and the preprocessing. A 16-bit graph that
    disagrees with its model is refused.

    \b
    Example:
      hrvrl-fast export run -o deployed
      hrvrl-fast predict photos -m deployed -o predictions.csv
      hrvrl-fast export run -o grader.onnx --precision fp16
    """
    from hrvrl_fast.jobs.export import export_model

    part = export_model(model, output, segmenter=None if no_segmenter else segmenter, **settings)
    click.echo(f"Wrote the {part} to {output}")


def _parse_target(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Normalize `sm_89`, `SM89`, `89` and `8.9` to `sm_89`."""
    if value is None:
        return None
    digits = value.lower().removeprefix("sm").removeprefix("_").replace(".", "")
    if not digits.isdecimal():
        raise click.BadParameter("give a compute capability: sm_80 is an A100, sm_89 an RTX 4090, sm_90 an H100")
    return f"sm_{digits}"


@click.command("build-trt")
@click.argument("model")
@options.create_output_option("The new directory.")
@segmenter_options
@click.option(
    "--target", metavar="sm_NN", callback=_parse_target, help="The GPU to build for.  [default: this machine's]"
)
@options.create_choice_option(
    "--package",
    ["auto", "tensorrt", "tensorrt-rtx"],
    help="auto takes tensorrt for this machine's GPU, and tensorrt-rtx for another's.",
)
@options.create_choice_option(
    "--precision",
    ["auto", *FLOAT_TYPES],
    help="auto is fp16, or fp32 where a check on this machine's GPU refuses fp16.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 256),
    default=28,
    help="The maximum inputs in a GPU batch; an explanation has 7. Larger jobs are split.",
)
@click.option("--device", default="auto", help="auto, cuda or cuda:N.")
def run_build_trt(model: str, output: Path, segmenter: str, no_segmenter: bool, **settings: Any) -> None:
    """Build TensorRT engines, which predict and explain run without PyTorch.

    \b
    Example:
      hrvrl-fast build-trt run --target sm_89 -o engine
      hrvrl-fast predict photos -m engine -o predictions.csv
    """
    from hrvrl_fast.jobs.build_trt import BuildSettings, build_trt

    build = build_trt(model, output, None if no_segmenter else segmenter, BuildSettings(**settings))
    gpu = f"the GPU model {build.gpu}" if build.gpu else f"any {build.target} GPU"
    click.echo(f"Wrote {output}: {build.precision} for {gpu}, to run with {build.package}=={build.version}")


@click.command("import")
@click.argument("checkpoint", type=options.EXISTING)
@options.create_output_option("The model directory to write.")
@click.option(
    "--classes", callback=options.parse_names, help="Class names in the classifier's order.  [default: 0,1,...]"
)
@click.option(
    "--framing",
    type=click.Choice(["center", "pad"]),
    help="How its training photographs were made square.  [default: the checkpoint's]",
)
@click.option("--input-size", type=click.IntRange(1), help="The classifier's, in pixels.  [default: the checkpoint's]")
def run_import(checkpoint: Path, output: Path, **settings: Any) -> None:
    """Convert a checkpoint of HRVRL's authors into a model directory. No code from the file is run.

    \b
    Example:
      hrvrl-fast import checkpoint-best.pth -o glaucoma --classes normal,suspect,glaucoma
    """
    from hrvrl_fast.jobs.import_model import import_model

    if classifier := import_model(checkpoint, output, **settings).classifier:
        preprocessing = f"{classifier.input_size} px with {classifier.framing} framing"
        click.echo(f"{output}: a classifier of {', '.join(classifier.classes)}, at {preprocessing}")
    else:
        click.echo(f"{output}: an encoder with no classifier")
