"""Options that `pretrain`, `finetune` and `study` share."""

from pathlib import Path
from typing import Any

import click

from hrvrl_fast.cli import options


def _read_config(context: click.Context, parameter: click.Parameter, path: Path | None) -> Any:
    from hrvrl_fast.training.config import Config, read_config

    return Config() if path is None else read_config(path)


config = click.option(
    "--config",
    type=options.EXISTING,
    callback=_read_config,
    metavar="FILE.toml",
    help="Sets any field of the recipe. Options on the command line override it.",
)
tensorboard = click.option(
    "--tensorboard", is_flag=True, help="Also log to TensorBoard; view it with `tensorboard --logdir RUN`."
)
