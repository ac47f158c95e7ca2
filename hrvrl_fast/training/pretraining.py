"""The options of `pretrain`, its two stages on one network, and the models and report that they write."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.reports.pretraining import write_pretraining_report
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.spec import Size
from hrvrl_fast.training.checkpoints import History
from hrvrl_fast.training.config import Config
from hrvrl_fast.training.contrastive import ContrastiveTask
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.pretraining_recipes import RECIPES, Recipe
from hrvrl_fast.training.segmentation import SegmentationTask
from hrvrl_fast.training.settings import get_batch_scale


@dataclass(frozen=True)
class PretrainOptions:
    """The options of `hrvrl-fast pretrain`. None leaves a setting to the recipe.

    Attributes:
        stage: The stage to run, or "both".
        size: "tiny" or "atto". None is the size of `init`, or "tiny".
        init: "imagenet", "random", or the model or run that is the starting point.
        recipe: A key of `RECIPES`, or a `Recipe`. The keys "default" and "segmenter" are scaled to a large data set.
        steps: The number of steps of each stage.
        batch_size: The batch size of each stage, over all ranks.
        seed: Seeds the initial weights and the batches.
        av_convention: The colour convention of the masks.
        held_out: Directories with `images/` and `av/` on which each stage is scored after training.
        config: Overrides of the recipe's fields, from `read_config`. `steps`, `batch_size` and `seed` override it.
    """

    stage: Literal["both", "contrastive", "segmentation"] = "both"
    size: Size | None = None
    init: str | Path = "imagenet"
    recipe: str | Recipe = "default"
    steps: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    av_convention: str = "rite"
    held_out: Sequence[str | Path] = ()
    config: Config = field(default_factory=Config)

    def scale_to_dataset(self, photo_count: int) -> "PretrainOptions":
        """Multiply the recipe's batch sizes and steps for `photo_count` photographs. Explicit options still apply."""
        if self.recipe not in ("default", "segmenter") or (scale := get_batch_scale(photo_count)) == 1:
            return self
        recipe = RECIPES[str(self.recipe)]
        contrastive, segmentation = (
            replace(stage, batch_size=scale * stage.batch_size).with_steps(scale * stage.settings.steps)
            for stage in (recipe.contrastive, recipe.segmentation)
        )
        return replace(self, recipe=replace(recipe, contrastive=contrastive, segmentation=segmentation))

    def resolve_recipe(self) -> Recipe:
        """Apply `config`, and then the other options, to the recipe."""
        recipe = (RECIPES[self.recipe] if isinstance(self.recipe, str) else self.recipe).with_config(self.config)
        options = self.steps, self.batch_size, self.seed, get_world().size
        recipe = replace(recipe, contrastive=recipe.contrastive.with_options(*options))
        return replace(recipe, segmentation=recipe.segmentation.with_options(*options))


class Pretraining:
    """Trains one network through the stages that `options` select. `origin` describes the data in config.json."""

    def __init__(self, options: PretrainOptions, origin: dict[str, Any], plan: TrainingPlan) -> None:
        self.stage, self.recipe, self.origin, self.plan = options.stage, options.resolve_recipe(), dict(origin), plan
        first_stage = self.recipe.segmentation if self.stage == "segmentation" else self.recipe.contrastive
        torch.manual_seed(first_stage.settings.seed)
        self.network = initialize_network(options.init, options.size, segmenter=self.recipe.segmenter)
        self.histories: dict[str, History] = {}
        self.contrastive_task: ContrastiveTask | None = None

    def run_stages(self, atlas: Atlas, directory: Path) -> dict[str, Any]:
        """Train each stage in its subdirectory of `directory`, write `stage1/` and `model/`, and return the results."""
        if self.stage != "segmentation":
            task = self.contrastive_task = ContrastiveTask(self.network.encoder, atlas, self.recipe.contrastive)
            self._train_stage(task, directory / "contrastive")
            task.encoder = copy.deepcopy(task.encoder)  # stage 2 modifies the network's encoder
            run_on_rank_zero(
                lambda: None if (directory / "stage1").exists() else self._save_model(directory / "stage1")
            )
        if self.stage != "contrastive":
            segmentation = SegmentationTask(self.network, atlas, self.recipe.segmentation, self.recipe.augmentation)
            self._train_stage(segmentation, directory / "segmentation")
        run_on_rank_zero(lambda: self._save_model(directory / "model"))
        return {name: history.to_summary() for name, history in self.histories.items()}

    def write_report(self, path: Path, results: dict[str, Any], atlas: Atlas, held_out: Atlas | None) -> None:
        """Add stage 1's scores on `held_out` to `results`, and write the report to `path`."""
        points: dict[str, Any] = {}
        if held_out and (task := self.contrastive_task):
            from hrvrl_fast.training.diagnostics import evaluate_contrastive_stage

            results["contrastive"]["held_out"], points = evaluate_contrastive_stage(task, atlas, held_out)
        write_pretraining_report(path, results, {k: history.training for k, history in self.histories.items()}, points)

    def _train_stage(self, task: ContrastiveTask | SegmentationTask, directory: Path) -> None:
        self.histories[directory.name] = train_task(task, directory, task.stage.settings, self.plan)
        self.origin[directory.name] = asdict(task.stage)

    def _save_model(self, directory: Path) -> None:
        """Write the current model, without the segmenter until stage 2 has trained it."""
        spec = replace(self.network.spec, origin={**self.network.spec.origin, "pretraining": self.origin})
        network = Network(replace(spec, segmenter=None))
        network.encoder = self.network.encoder
        if "segmentation" in self.histories:
            network.spec, network.segmenter = spec, self.network.segmenter
        save_model(network, directory)
