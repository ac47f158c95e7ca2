"""A step of each training task on the fake CUDA device, with its operator calls and synchronisations counted.

Autograd's engine needs a real CUDA context, so the backward pass is replaced by zero gradients.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.datasets.decoded_cache import DecodedCache, write_decoded_cache
from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.models.network import Network
from hrvrl_fast.ops import backends
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Size, TaskKind
from hrvrl_fast.training.classification import ClassificationTask
from hrvrl_fast.training.contrastive import ContrastiveTask
from hrvrl_fast.training.distillation import DistillationTask
from hrvrl_fast.training.finetuning_recipes import RECIPES
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.probe import Penalty
from hrvrl_fast.training.segmentation import SegmentationTask
from hrvrl_fast.training.settings import Runtime, Settings
from hrvrl_fast.training.stepper import Stepper
from hrvrl_fast.training.task import Task
from tools.fake_cuda import install_fake_cuda
from tools.kill_check import create_small_recipe
from tools.synthetic import draw_fundus

CLASSES = "0", "1", "2"
TASKS = [  # each with the name of a recipe
    ("tuning", "default"),
    ("tuning", "paper"),
    ("regression", "default"),
    ("multilabel", "default"),
    ("distillation", "default"),
    ("contrastive", "default"),
    ("segmentation", "segmenter"),
    ("segmentation", "paper"),
]
CPU_PLAN = TrainingPlan("cpu", runtime=Runtime())


@dataclass(frozen=True)
class StepCounts:
    """`call_count` includes views, and excludes the forward and backward passes, which are the compiled graph."""

    call_count: int
    sync_count: int


def write_dataset(directory: Path, count: int, size: int) -> PreparedDataset:
    """Write a decoded cache of `count` training photographs that are `size` pixels wide, with region bits."""
    pixels = np.dstack([draw_fundus(0, size, size)[0], np.full((size, size), 4, np.uint8)])
    write_decoded_cache(directory, list(range(count)), pixels.shape, lambda row: pixels)
    cases = pd.DataFrame({"split": "train", "status": "ok", "target": np.arange(count) % len(CLASSES)})
    return PreparedDataset(cases, CLASSES, DecodedCache.open(directory))


def _replace_targets(data: PreparedDataset, task: TaskKind) -> PreparedDataset:
    """Give `data` a number, or a flag for each of `CLASSES` of which one is missing."""
    indices = data.cases["target"].to_numpy()
    if task == "regression":
        return replace(data, classes=("age",), task=task, values=50.0 + indices[:, None])
    flags = np.eye(len(CLASSES))[indices]
    flags[0, -1] = np.nan
    return replace(data, task=task, values=flags)


def create_task(
    name: str, recipe_name: str, size: Size, data: PreparedDataset, av_data: Path | None, plan: TrainingPlan = CPU_PLAN
) -> tuple[Task, Settings]:
    """Create an entry of `TASKS` with random weights, on `data` for fine-tuning or `av_data` for pretraining."""
    if name in ("regression", "multilabel"):
        data = _replace_targets(data, name)
    if name not in ("contrastive", "segmentation"):
        recipe = replace(RECIPES[recipe_name], batch_size=4)
        network = Network(ModelSpec(size, ClassifierSpec(data.classes, recipe.head, task=data.task)))
        task_type = DistillationTask if name == "distillation" else ClassificationTask
        task = task_type(network, data, recipe, Penalty(0.1, 3), 0, plan)
        return task, task.settings
    recipe, atlas = create_small_recipe(recipe_name), Atlas.build(find_av_pairs([av_data]), 256)
    network = Network(ModelSpec(size, segmenter=recipe.segmenter))
    if name == "contrastive":
        return ContrastiveTask(network.encoder, atlas, recipe.contrastive), recipe.contrastive.settings
    return SegmentationTask(network, atlas, recipe.segmentation, recipe.augmentation), recipe.segmentation.settings


def count_step_costs(task: Task, settings: Settings, precision: str = "bf16") -> StepCounts:
    """Run two steps of `task` on the fake device, and return the counts of the second, which creates no state."""
    batch = {name: torch.as_tensor(value) for name, value in task.create_batch(0).items()}
    with install_fake_cuda() as device, mock.patch.object(backends, "DEFAULT_BACKEND", "reference"):
        if isinstance(task, ClassificationTask):  # created for the CPU, since its batches cannot be pinned here
            vars(task).update(
                {name: value.to("cuda:0") for name, value in vars(task).items() if torch.is_tensor(value)}
            )
        stepper = Stepper(task, settings, TrainingPlan("cuda:0", precision, runtime=Runtime(compile=False)))

        def exclude_calls(function):
            def run_function(*arguments):
                call_count, result = device.call_count, function(*arguments)
                device.call_count = call_count
                return result

            return run_function

        def set_zero_gradients(loss: torch.Tensor) -> None:
            for parameter in stepper.parameters:
                parameter.grad = torch.zeros_like(parameter)

        stepper.model = exclude_calls(stepper.model)
        with mock.patch.object(torch.Tensor, "backward", exclude_calls(set_zero_gradients)):
            for step in range(2):
                device.reset_counts()
                stepper(step, batch)
    return StepCounts(device.call_count, device.sync_count + device.blocking_upload_count)
