"""The interface between the training loop and a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn


class Task(nn.Module, ABC):
    """A network, its data and its loss. Checkpoints store `state_dict`, so the names of submodules are stored keys.

    Every parameter that requires a gradient must take part in `forward`. The loop seeds torch before each step.
    """

    title: str  # of the progress bar
    unit = "photographs"
    batch_size: int  # units in a step, over all ranks

    @abstractmethod
    def create_batch(self, step: int) -> Mapping[str, np.ndarray | Tensor]:
        """Return this rank's data for `step`. It must be a pure function of `step`, and runs in another thread."""

    @abstractmethod
    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the scalars to log, of which `loss` is minimised. It runs under autocast and may be compiled."""

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups. `rate_scale` multiplies a group's rate, and `adam` excludes it from Muon."""
        return create_decay_groups(self.parameters())

    def update_averages(self, step: int) -> None:
        """Update moving averages. The loop calls this after the optimiser, without gradients."""

    def run_validation(self) -> dict[str, float]:
        """Return the metrics to log. Training ends on the state with the highest `score`, the later one in a tie.

        Every rank calls this in evaluation mode, without gradients or autocast. The result of rank 0 is used.
        """
        return {}


def create_decay_groups(parameters: Iterable[nn.Parameter], rate_scale: float = 1.0) -> list[dict[str, Any]]:
    """Group the trainable `parameters` for the optimiser. Biases and scales get no weight decay."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if p.ndim > 1]},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [{**group, "rate_scale": rate_scale} for group in groups if group["params"]]
