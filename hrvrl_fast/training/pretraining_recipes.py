"""The recipes of pretraining: for an encoder to fine-tune, for a segmenter, and the paper's."""

from dataclasses import dataclass, replace
from typing import Annotated

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.ranges import PositiveInt, ProperFraction, Range
from hrvrl_fast.sampling import augment
from hrvrl_fast.spec import STRIDE, SegmenterSpec
from hrvrl_fast.training.config import Config
from hrvrl_fast.training.settings import Settings


@dataclass(frozen=True)
class Stage:
    """The settings of one pretraining stage. run.json stores the fields.

    Attributes:
        settings: The optimiser and its schedule.
        batch_size: Over all ranks: instances of each kind in stage 1, and patches in stage 2.
        view_size: The width of a view or patch, in pixels.
        encoder_scale: The encoder's learning rate divided by that of the head or decoder.
        drop_path: The stochastic depth rate of the last block.
        in_epochs: Whether the lengths in `settings` are in epochs, which stage 1 converts to steps.
    """

    settings: Settings
    batch_size: PositiveInt
    view_size: Annotated[int, Range(2 * STRIDE, 2048, multiple_of=STRIDE)] = 256
    encoder_scale: float = 1.0
    drop_path: ProperFraction = 0.0
    in_epochs: bool = False

    def with_steps(self, steps: int) -> "Stage":
        """Change the length of the stage.

        Args:
            steps: The number of optimiser steps.

        Returns:
            A copy of that length, whose warm-up is the same fraction of it.
        """
        warmup_steps = self.settings.warmup_steps * steps // self.settings.steps
        return replace(self, settings=replace(self.settings, steps=steps, warmup_steps=warmup_steps), in_epochs=False)

    def with_options(self, steps: int | None, batch_size: int | None, seed: int | None, world_size: int) -> "Stage":
        """Apply a user's options. The recipe's own batch size is rounded up to a multiple of `world_size`."""
        batch_size = batch_size or self.batch_size + -self.batch_size % world_size
        settings = self.settings if seed is None else replace(self.settings, seed=seed)
        stage = replace(self, settings=settings, batch_size=batch_size)
        return stage.with_steps(steps) if steps else stage


@dataclass(frozen=True)
class Recipe:
    """The two stages, the architecture of the segmenter, and the augmentation of stage 2."""

    contrastive: Stage
    segmentation: Stage
    segmenter: SegmenterSpec
    augmentation: augment.Augmentation

    def with_config(self, config: Config) -> "Recipe":
        """Apply `config`. If it sets a stage's steps but not its warm-up, the warm-up keeps its fraction of them.

        Raises:
            HrvrlError: If a key or value of `config` is invalid.
        """
        recipe = config.apply_to(self)
        for name in ("contrastive", "segmentation"):
            stage, table = getattr(recipe, name), config.values.get(name, {})
            if "warmup_steps" not in table.get("settings", {}):
                warmup_steps = getattr(self, name).with_steps(stage.settings.steps).settings.warmup_steps
                stage = replace(stage, settings=replace(stage.settings, warmup_steps=warmup_steps))
            elif stage.settings.warmup_steps > stage.settings.steps:
                raise HrvrlError(
                    f"{config.source}: {name}.settings.warmup_steps must be at most the stage's "
                    f"{stage.settings.steps} steps, but is {stage.settings.warmup_steps}"
                )
            if name == "segmentation" and table.get("in_epochs"):
                raise HrvrlError(f"{config.source}: segmentation.in_epochs must be false, since stage 2 has no epochs")
            recipe = replace(recipe, **{name: stage})
        return recipe


_SHORT_CONTRASTIVE = Stage(
    Settings(200, 1e-3, warmup_steps=20, weight_decay=0.05, clip=1.0), batch_size=8, view_size=128, encoder_scale=0.1
)
_MUON_SETTINGS = Settings(10_000, 2e-3, warmup_steps=400, weight_decay=0.05, betas=(0.9, 0.99), muon=True, clip=1.0)

RECIPES = {
    # For fine-tuning afterwards: the encoder has a classifier's input and a low learning rate.
    "default": Recipe(
        replace(_SHORT_CONTRASTIVE, encoder_scale=0.02),
        Stage(replace(_MUON_SETTINGS, steps=2000, warmup_steps=100), batch_size=4, encoder_scale=0.1),
        SegmenterSpec(fundus_width=768),
        augment.RECIPES["default"],
    ),
    # For the best masks, at the cost of the encoder's general features.
    "segmenter": Recipe(
        _SHORT_CONTRASTIVE,
        Stage(_MUON_SETTINGS, batch_size=3, view_size=320),
        SegmenterSpec(fundus_width=768, local_contrast=True),
        augment.RECIPES["default"],
    ),
    "paper": Recipe(
        Stage(Settings(100, 4e-3, warmup_steps=5, weight_decay=0.05), batch_size=128, drop_path=0.1, in_epochs=True),
        Stage(Settings(40_000, 1e-3, "halving", halving_steps=7000, betas=(0.5, 0.999)), batch_size=20),
        SegmenterSpec(context=True),
        augment.RECIPES["paper"],
    ),
}
