"""One optimiser step without host synchronisation: the device detects, skips and counts a non-finite step."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hrvrl_fast.ops.backends import skip_autotuning
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.training.distributed import all_reduce_mean
from hrvrl_fast.training.muon import Muon
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.settings import Settings
from hrvrl_fast.training.task import Task


def _merge_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the parameter `groups` that have equal hyperparameters, since AdamW launches kernels for each group."""
    merged: dict[tuple[float, float], list[Tensor]] = {}
    for group in groups:
        merged.setdefault((group["rate_scale"], group["weight_decay"]), []).extend(group["params"])
    return [{"params": params, "rate_scale": scale, "weight_decay": decay} for (scale, decay), params in merged.items()]


class Stepper:
    """Runs the steps of `task` on `plan.device`, with autocast, compilation and DDP applied from outside.

    `first_step` is the step at which a run resumes, which decides whether compilation is still worth its time.

    A compiled forward and backward pass may be CUDA graphs. Every batch therefore has the same shapes, parameters and
    buffers change only in place, and no output or gradient outlives its step, since the next replay overwrites them.
    """

    def __init__(self, task: Task, settings: Settings, plan: TrainingPlan, first_step: int = 0) -> None:
        self.device, self.dtype = torch.device(plan.device), DTYPES[plan.precision]
        self.task, self.settings, on_gpu = task.to(self.device).train(), settings, self.device.type == "cuda"
        groups = [{"weight_decay": settings.weight_decay, **group} for group in task.get_parameter_groups()]
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = torch.optim.AdamW(_merge_groups(groups), settings.rate, settings.betas, fused=True)
        self.muon = Muon(groups if settings.muon else [], pad=on_gpu)
        # The scaler also tells fused AdamW to skip a non-finite gradient. Outside fp16, its scale stays 1.
        self.scales_loss = self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=2.0**16 if self.scales_loss else 1.0)
        self.model: Any = task
        if get_world().size > 1:
            # Channels-last gradients of 1 x 1 convolutions differ from their buckets only on axes of length 1.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            self.model = DistributedDataParallel(task, [self.device.index] if on_gpu else None)
        step_count, self.uses_cuda_graphs = settings.steps - first_step, False
        self._select_kernels = skip_autotuning if on_gpu and not plan.should_autotune(step_count) else nullcontext
        if plan.should_compile(step_count):
            batch_bytes = sum(value.nbytes for value in task.create_batch(0).values())
            self.uses_cuda_graphs = plan.should_use_cuda_graphs(batch_bytes)
            mode = "reduce-overhead" if self.uses_cuda_graphs else None
            self.model = torch.compile(self.model, dynamic=False, mode=mode)
        self.running_statistics = [buffer for name, buffer in task.named_buffers() if ".running_" in name]
        self.consecutive_nonfinite_steps = torch.zeros((), device=self.device)
        self.step_metrics: list[Tensor] = []  # one row for each step since the last `pop_mean_metrics`

    def __call__(self, step: int, batch: Mapping[str, Tensor]) -> None:
        # Seeding from the step means that a checkpoint needs no generator state.
        seed = np.random.SeedSequence([self.settings.seed, step, get_world().rank]).generate_state(1)
        torch.manual_seed(int(seed[0]))
        statistics = self.running_statistics
        previous_statistics = torch.cat(statistics) if statistics else None
        batch = {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self._select_kernels(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            metrics = self.model(batch)
        # The factor is 1, or NaN for a non-finite loss, which then reaches the gradients of every rank.
        self.scaler.scale(metrics["loss"] * (1 + 0 * metrics["loss"].detach())).backward()
        with torch.no_grad():
            metrics["gradient_norm"] = self._apply_gradients(self.settings.get_rate_at(step))
            is_finite, self.metric_names = metrics["gradient_norm"].isfinite(), list(metrics)
            if previous_statistics is not None:
                values = torch.where(is_finite, torch.cat(statistics), previous_statistics)
                torch._foreach_copy_(statistics, values.split([len(buffer) for buffer in statistics]))
            self.task.update_averages(step)
            self.consecutive_nonfinite_steps = (self.consecutive_nonfinite_steps + 1) * ~is_finite
            self.step_metrics.append(torch.stack([value.float() for value in metrics.values()]))

    def _apply_gradients(self, rate: float) -> Tensor:
        """Update the parameters at learning `rate` unless a gradient is not finite, and return the gradient norm."""
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.settings.clip, norm, foreach=True)
        self.muon.step(rate, norm.isfinite())
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["rate_scale"]
        self.scaler.step(self.optimizer)
        self.scaler.update(None if self.scales_loss else 1.0)
        self.optimizer.zero_grad()
        return norm

    def pop_mean_metrics(self) -> dict[str, float]:
        """Return the mean metrics and the `skipped` count since the last call. This synchronises with the device."""
        rows, self.step_metrics = all_reduce_mean(torch.stack(self.step_metrics)).cpu(), []
        is_finite = rows[:, -1].isfinite()
        means = dict(zip(self.metric_names, rows[is_finite].mean(0).tolist(), strict=True))
        return {**means, "skipped": int((~is_finite).sum())}

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint's tensors. AdamW's state is indexed by position in the task's parameter groups."""
        states = self.optimizer.state
        return {
            "task": self.task.state_dict(),
            "optimiser": {"state": {index: states[p] for index, p in enumerate(self.parameters) if p in states}},
            "momenta": self.muon.get_momenta(),
            "scaler": self.scaler.state_dict() if self.scales_loss else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.task.load_state_dict(state["task"])
        merged_indices = {p: i for i, p in enumerate(p for g in self.optimizer.param_groups for p in g["params"])}
        states = {merged_indices[self.parameters[index]]: value for index, value in state["optimiser"]["state"].items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": states})
        self.muon.load_momenta(state["momenta"])
        if self.scales_loss and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
