"""The two files of a training directory: the checkpoint, which holds only tensors and plain values, and the log."""

import io
import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import write_atomically

CHECKPOINT_FILE = "checkpoint.pt"
METRICS_FILE = "metrics.jsonl"
# The former and current names of keys in checkpoints and in run.json.
RENAMED_KEYS = {"fixed_front": "freeze_early_stages", "keep": "selection_metric"}
RENAMED_KEYS |= {"stiffness": "penalty_matrix", "weights": "class_weights"}

LogRow = dict[str, Any]  # `step`, and the metrics that the task names


@dataclass
class History:
    """The progress of one task: `step` completed steps in `seconds`, and the logged rows."""

    step: int = 0
    seconds: float = 0.0
    training: list[LogRow] = field(default_factory=list)
    validation: list[LogRow] = field(default_factory=list)
    best: LogRow | None = None  # the validation row with the highest score

    def to_summary(self) -> dict[str, Any]:
        """Return the results for run.json. `loss` is None if every step of the last row was skipped."""
        loss, skipped = _replace_nan(self.training[-1])["loss"], sum(row["skipped"] for row in self.training)
        return {"steps": self.step, "seconds": round(self.seconds, 1), "skipped": skipped, "loss": loss}


def migrate_keys(value: Any) -> Any:
    """Apply `RENAMED_KEYS` to the nested dictionaries of a stored `value`."""
    return {RENAMED_KEYS.get(k, k): migrate_keys(v) for k, v in value.items()} if isinstance(value, dict) else value


def save_checkpoint(directory: Path, state: dict[str, Any]) -> None:
    """Replace the checkpoint in `directory` atomically, or raise `HrvrlError` and keep the previous one."""
    path, buffer = directory / CHECKPOINT_FILE, io.BytesIO()
    torch.save(state, buffer)  # given a path, torch.save hides the OSError
    try:
        with write_atomically(path) as temporary:
            temporary.write_bytes(buffer.getbuffer())
    except OSError as error:
        advice = "repeat the command to resume from the last checkpoint"
        raise HrvrlError(f"{path}: could not be written ({error.strerror}); {advice}") from error


def load_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the checkpoint in `directory`, or None if there is none. Raise `HrvrlError` if it is corrupt."""
    path = directory / CHECKPOINT_FILE
    if not path.is_file():
        return None
    try:
        return migrate_keys(torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise HrvrlError(f"{path}: damaged, or not a checkpoint; remove it to train this part again") from error


def rewrite_log(directory: Path, history: History) -> None:
    """Write the log from `history`, which drops the rows of the steps that a killed run must repeat."""
    with write_atomically(directory / METRICS_FILE) as temporary:
        rows = sorted(history.training + history.validation, key=lambda row: row["step"])
        temporary.write_text("".join(json.dumps(_replace_nan(row)) + "\n" for row in rows), encoding="utf-8")


def append_log(directory: Path, row: LogRow) -> None:
    with (directory / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(_replace_nan(row)) + "\n")


def _replace_nan(row: LogRow) -> LogRow:
    """Replace NaN, which JSON lacks, with None."""
    return {name: value if value == value else None for name, value in row.items()}
