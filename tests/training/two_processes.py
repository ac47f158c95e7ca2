"""Run under torchrun by `test_distributed.py`, which also calls these functions in one process."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.pretrain import PretrainOptions, pretrain
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.spec import ModelSpec
from hrvrl_fast.training.contrastive import ContrastiveTask
from hrvrl_fast.training.distributed import join_process_group
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Runtime, Settings
from hrvrl_fast.training.stepper import Stepper
from tests.training.toy import ToyTask
from tools.kill_check import create_small_recipe
from tools.random_weights import create_random_network

CPU = Runtime("cpu")


def run_contrastive_step(data):
    """Return the loss and gradients of stage 1's first step on a joint batch of 4."""
    stage = replace(create_small_recipe().contrastive, batch_size=4, settings=Settings(1, 0.0))
    encoder = create_random_network(ModelSpec("atto"), 0).encoder
    torch.manual_seed(0)
    task = ContrastiveTask(encoder, Atlas.build(find_av_pairs([data]), 256), stage)
    stepper = Stepper(task, stage.settings, create_training_plan(CPU))
    stepper.optimizer.zero_grad = lambda: None
    stepper(0, {"views": torch.from_numpy(task.create_batch(0)["views"])})
    return {"loss": stepper.pop_mean_metrics()["loss"], **{name: value.grad for name, value in task.named_parameters()}}


def run_segmentation_stage(data, run):
    options = PretrainOptions(
        "segmentation", "atto", "random", create_small_recipe("segmenter"), steps=30, batch_size=4
    )
    pretrain([data], run, options, CPU)


def run_interrupted_task(directory):
    """Only rank 1 gets a NaN batch, and later a signal. Both must skip, stop, and resume."""
    settings, is_rank_one = Settings(10, 0.01), not get_world().is_rank_zero
    task = ToyTask(nan_steps={2} if is_rank_one else ())
    task.on_step = lambda step: is_rank_one and step == 5 and signal.raise_signal(signal.SIGTERM)
    try:
        train_task(task, directory, settings, create_training_plan(CPU))
    except HrvrlError as error:
        task = ToyTask()
        history = train_task(task, directory, settings, create_training_plan(CPU))
        return {"stop": str(error), "rows": history.training, "state": task.state_dict()}


if __name__ == "__main__":
    data, directory = map(Path, sys.argv[1:])
    with join_process_group("cpu"):
        results = {"contrastive": run_contrastive_step(data), "toy": run_interrupted_task(directory / "toy")}
        run_segmentation_stage(data, directory / "run")
    torch.save(results, directory / f"{get_world().rank}.pt")
