"""The settings that determine the weights, and the runtime options that do not. Neither imports torch."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Literal

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.ranges import PositiveFloat, PositiveInt, ProperFraction, Range

BATCH_DOUBLING_PHOTO_COUNTS = (2_000, 8_000, 32_000)


def get_batch_scale(photo_count: int) -> int:
    """Return the factor on a built-in recipe's batch size for `photo_count` training photographs: 1, 2, 4 or 8.

    It grows with the square root of `photo_count`. The upper limit keeps a step within the memory of common GPUs.
    """
    return 2 ** sum(photo_count >= threshold for threshold in BATCH_DOUBLING_PHOTO_COUNTS)


@dataclass(frozen=True)
class Settings:
    """The optimiser and its schedule. run.json stores the fields; `rate` is the peak learning rate."""

    steps: PositiveInt
    rate: Annotated[float, Range(0, 1, min_open=True, max_open=True)]
    schedule: Literal["cosine", "halving"] = "cosine"
    warmup_steps: int = 0
    final_rate: ProperFraction = 1e-6  # at the end of the cosine
    halving_steps: PositiveInt = 7000
    weight_decay: float = 0.0
    betas: tuple[ProperFraction, ProperFraction] = (0.9, 0.999)
    muon: bool = False  # for the matrices; AdamW updates the other parameters
    clip: PositiveFloat | None = None  # the largest norm of the whole gradient
    validate_every: int = 0  # steps between calls of `Task.run_validation`; 0 disables it
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0

    def get_rate_at(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 0."""
        if step < self.warmup_steps:
            return self.rate * (step + 1) / self.warmup_steps
        if self.schedule == "halving":
            return self.rate * 0.5 ** (step // self.halving_steps)
        angle = math.pi * (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        final_rate = min(self.final_rate, self.rate)
        return final_rate + (self.rate - final_rate) * (1 + math.cos(angle)) / 2


@dataclass(frozen=True)
class Runtime:
    """The options that may change when a run is resumed.

    Attributes:
        device: "auto", "cpu", "cuda" or "cuda:N".
        amp: Whether to train in the device's native 16-bit type.
        compile: Whether to use `torch.compile`. None uses it on a GPU, for a phase with 5,000 or more steps left.
        checkpoint_steps: The largest number of steps between two checkpoints.
        checkpoint_seconds: The longest time between two checkpoints.
        tensorboard: Whether each phase also writes its metrics as TensorBoard events.

    Raises:
        HrvrlError: If `tensorboard` is true and that package is not installed.
    """

    device: str = "auto"
    amp: bool = False
    compile: bool | None = None
    checkpoint_steps: int = 5000
    checkpoint_seconds: float = 60.0
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if self.tensorboard and not find_spec("tensorboard"):
            raise HrvrlError("--tensorboard needs the tensorboard package; install it with `pip install tensorboard`")
