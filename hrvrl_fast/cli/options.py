"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from hrvrl_fast.runtime.plan import Precision
from hrvrl_fast.spec import Size

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)
FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)
EXISTING = click.Path(exists=True, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options of `decorators` in the given order."""

    def add_options(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def create_output_option(text: str, required: bool = True) -> Decorator:
    """Return the `-o` option with the help `text`."""
    return click.option("-o", "--output", type=PATH, required=required, help=text)


def create_choice_option(name: str, choices: Sequence[str], help: str | None = None) -> Decorator:
    """Return an option whose default is the first of `choices`."""
    return click.option(name, type=click.Choice(choices), default=choices[0], help=help)


def parse_names(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[str, ...] | None:
    """Split the comma-separated `value` of an option."""
    return None if value is None else tuple(name.strip() for name in value.split(","))


def create_refer_option(parameter: str, help: str) -> Decorator:
    """Return the `--refer` option, which passes its class names as `parameter`."""
    return click.option("--refer", parameter, callback=parse_names, metavar="CLASSES", help=help)


def pass_columns(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one `columns` argument in place of its options for reading a table."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        from hrvrl_fast.tables.labels import Columns

        images, labels = (",".join(arguments.pop(name, ())) or None for name in ("image_column", "label_column"))
        patient, pattern = arguments.pop("patient_column", None), arguments.pop("patient_pattern", None)
        if patient and pattern:
            raise click.UsageError("give either --patient-column or --patient-pattern")
        columns = Columns(images, labels, patient, arguments.pop("label_map", None), pattern)
        command(**arguments, columns=columns)

    return run_command


photos = click.argument("inputs", metavar="PHOTOS...", nargs=-1, required=True, type=EXISTING)
gate = click.option("--gate/--no-gate", default=True, help="Give no result for an image that shows no gradable fundus.")
model = click.option(
    "-m", "--model", required=True, metavar="MODEL", help="A model directory, a finished run, or the bundled dr-atto."
)
overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace or remove files at the output that this command did not write for this input, or that were edited.",
)
device = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
precision = create_choice_option(
    "--precision", get_args(Precision), help="auto takes the fastest type that agrees with fp32."
)
seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Random seed.")
av_convention = create_choice_option(
    "--av-convention", ["rite", "rrwnet", "index", "lwnet"], help="How the artery/vein masks are coloured."
)
image_column = click.option(
    "--image-column", metavar="NAME", multiple=True, help="The table's column of photograph names, or one for each eye."
)
label_column = click.option(
    "--label-column",
    metavar="NAME",
    multiple=True,
    help="The table's column of labels. Repeat it for each eye, or for each label of a multilabel task.",
)
label_map = click.option(
    "--label-map",
    metavar="FROM=TO,...",
    help="Translate labels into classes, as in 0=0+1,1=2+3+4 or NPDR=1+2+3,PDR=4. A blank TO removes the label.",
)
patient_pattern = click.option(
    "--patient-pattern",
    metavar="REGEX",
    help="Finds the patient in a photograph's name, such as '^([0-9]+)_'; none makes each photograph its own patient.",
)
patient_column = click.option("--patient-column", metavar="NAME", help="The table's column of patients.")
columns = combine_options(image_column, label_column, label_map, patient_column, patient_pattern, pass_columns)
size = click.option(
    "--size", type=click.Choice(get_args(Size)), help="atto trains on a CPU.  [default: tiny, or --init's]"
)
init = click.option("--init", default="imagenet", metavar="imagenet|random|MODEL", help="Initial weights.")
runtime = combine_options(
    click.option("--amp", is_flag=True, help="Train in the device's 16-bit type, where it has one."),
    click.option("--compile/--no-compile", default=None, help="Use torch.compile.  [default: for long runs on a GPU]"),
    device,
)
