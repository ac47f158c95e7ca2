"""`demo` and `doctor`: the commands that check an installation."""

import json
from pathlib import Path

import click

from hrvrl_fast.cli import options


@click.command("demo")
@click.option("-o", "--output", type=options.PATH, default="demo", help="The directory for the report.")
@options.device
@options.overwrite
def run_demo(output: Path, device: str, overwrite: bool) -> None:
    """Segment, grade and explain a real photograph with the bundled models.

    It needs no network and no data, and prints the speed that it measures.

    \b
    Example:
      hrvrl-fast demo -o demo
    """
    from hrvrl_fast.jobs.demo import demo

    click.echo(demo(output, device, overwrite=overwrite))


@click.command("doctor")
@options.device
@click.option("--tune", is_flag=True, help="Check and time the GPU's kernels now, so that smaller jobs use them too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the text.")
def run_doctor(device: str, tune: bool, as_json: bool) -> None:
    """Show the device, the backends in use, and why any is off.

    \b
    Example:
      hrvrl-fast doctor
      hrvrl-fast doctor --device cuda:1 --tune
    """
    from hrvrl_fast.jobs import doctor as job

    report = job.collect_diagnostics(device, tune)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    for title, entries in report.items():
        width = max(map(len, entries))
        click.echo("\n".join([title, *(f"  {label:{width}}  {text}" for label, text in entries.items()), ""]))
