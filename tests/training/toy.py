"""A small task with everything that a checkpoint must carry: dropout, running statistics and a weight average."""

import numpy as np
import torch
from torch import nn

from hrvrl_fast.training.task import Task


class ToyTask(Task):
    title, batch_size = "toy", 64

    def __init__(self, nan_steps=(), scores=None, on_step=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 1))
        self.register_buffer("average", torch.zeros(1, 16))
        self.register_buffer("steps_done", torch.zeros(()))
        self.nan_steps, self.scores, self.on_step = nan_steps, scores, on_step

    def create_batch(self, step):
        x = np.random.default_rng(step).normal(size=(64, 4)).astype(np.float32)
        return {"x": x * np.nan if step in self.nan_steps else x, "y": x[:, :1] - x[:, 1:2]}

    def forward(self, batch):
        return {"loss": (self.net(batch["x"]).float() - batch["y"]).square().mean()}

    def update_averages(self, step):
        self.average.lerp_(self.net[-1].weight, 0.1)
        self.steps_done.fill_(step + 1)
        if self.on_step:
            self.on_step(step)

    def run_validation(self):
        assert not self.training
        return {"score": self.scores[int(self.steps_done)]}


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
