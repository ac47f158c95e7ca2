"""The `hrvrl-fast` command. A command parses its arguments, imports and calls one job, and prints."""

import logging
import sys
from typing import Any

import click

from hrvrl_fast import __version__
from hrvrl_fast.cli import deployment, diagnostics, evaluate, explain, finetune, inference, pretrain
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.runtime.progress import log

_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}


class _StderrHandler(logging.Handler):
    """Reads `sys.stderr` for each record, because an active progress bar replaces that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


class _CommandGroup(click.Group):
    """Logs to stderr while a command runs, and turns expected errors into one-line messages."""

    def invoke(self, ctx: click.Context) -> Any:
        handler, level = _StderrHandler(), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO if get_world().is_rank_zero else logging.ERROR)
        try:
            return super().invoke(ctx)
        except HrvrlError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:  # an install without its dependencies, as for TensorRT
            raise click.ClickException(
                f"this command needs the package {error.name}; install hrvrl-fast with its dependencies"
            ) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{location}{error.strerror or error}") from error
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(cls=_CommandGroup, context_settings=_CONTEXT_SETTINGS)
@click.version_option(__version__)
def main() -> None:
    """Pretrain, fine-tune and explain HRVRL on colour fundus photographs. For research use only.

    \b
    Example:
      hrvrl-fast finetune photos --labels grades.csv -o run
      hrvrl-fast predict new-photos -m run -o predictions.csv
    """


for _module in (deployment, diagnostics, evaluate, explain, finetune, inference, pretrain):
    for _name, _command in vars(_module).items():
        if _name.startswith("run_"):
            main.add_command(_command)
