"""The TensorBoard log of a training directory, which has the same rows as metrics.jsonl."""

import math
from pathlib import Path

from hrvrl_fast.training.checkpoints import History, LogRow

EVENT_FILE_PATTERN = "events.out.tfevents.*"


class EventLog:
    """Replaces the event files in `directory` with one that starts with `history`, so no step appears twice."""

    def __init__(self, directory: Path, history: History) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for path in list(directory.glob(EVENT_FILE_PATTERN)):
            path.unlink()
        self._writer = SummaryWriter(directory.absolute(), flush_secs=10)
        for split in ("training", "validation"):
            for row in getattr(history, split):
                self.append_row(split, row)

    def append_row(self, split: str, row: LogRow) -> None:
        """Log each metric of `row` that is not NaN as the scalar `split/name`."""
        for name, value in row.items():
            if name != "step" and not math.isnan(value):
                self._writer.add_scalar(f"{split}/{name}", value, row["step"])

    def close(self) -> None:
        self._writer.close()
