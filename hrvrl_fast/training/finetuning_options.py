"""The options of `finetune` and `study`, and their resolution into a recipe."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from hrvrl_fast.datasets.grouping import require_known_patients
from hrvrl_fast.datasets.layouts import Dataset, read_cases
from hrvrl_fast.datasets.preparation import MANIFEST_FILE, find_classes, restore_patients
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.spec import DEFAULT_SEGMENTER, RUN_FILE, ModelSpec, Size, TaskKind, locate_model, require_segmenter
from hrvrl_fast.stats.referral import get_referable_mask
from hrvrl_fast.tables.label_map import resolve_display_names
from hrvrl_fast.tables.labels import resolve_class_names
from hrvrl_fast.training.checkpoints import CHECKPOINT_FILE
from hrvrl_fast.training.config import Config
from hrvrl_fast.training.finetuning_recipes import FORMAT_1_RECIPE, RECIPES, Recipe
from hrvrl_fast.training.fingerprints import fingerprint_cases, fingerprint_model
from hrvrl_fast.training.settings import get_batch_scale


@dataclass(frozen=True)
class FinetuneOptions:
    """The options of `hrvrl-fast finetune`. None leaves a setting to the recipe.

    Attributes:
        init: "imagenet", "random", or the model or pretraining run whose encoder is the starting point.
        size: "tiny" or "atto". None is the size of `init`, or "tiny".
        recipe: A key of `RECIPES`, or a `Recipe`. Only the key "default" is scaled to a large data set.
        frozen: Whether to fit only the probe and leave the encoder unchanged.
        distil: Whether to run the recipe's distillation after tuning.
        epochs: The number of tuning epochs.
        batch_size: Photographs in a step, over all ranks.
        rate: The peak learning rate.
        input_size: The width of the network's input in pixels, a multiple of 16.
        region_share: The fraction of training views that show one region subset.
        segmenter: The model that finds those regions.
        refer: The referable classes, for which a threshold is fitted.
        sensitivity: The sensitivity that a threshold must reach, between 0 and 1. None is 0.9 for `refer`, and
            gives each label of a multilabel task the threshold with the highest Youden index.
        seed: Seeds the split, the initial weights and the batches.
        evidence_classes: Replaces the recipe's field of that name.
        task: "classification", "multilabel" or "regression".
        folds: The number of folds of the cross-validation before the final model, or None.
        class_names: The display name of each class that has one.
        config: Overrides of the recipe's fields, over which the options above take priority.
    """

    init: str | Path = "imagenet"
    size: Size | None = None
    recipe: str | Recipe = "default"
    frozen: bool = False
    distil: bool = True
    epochs: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    input_size: int | None = None
    region_share: float | None = None
    segmenter: str | Path = DEFAULT_SEGMENTER
    refer: tuple[str, ...] | None = None
    sensitivity: float | None = None
    seed: int = 0
    evidence_classes: tuple[str, ...] | None = None
    task: TaskKind = "classification"
    folds: int | None = None
    class_names: Mapping[str, str] | None = None
    config: Config = field(default_factory=Config)

    def check_values(self) -> None:
        """Raise `HrvrlError` if an option is out of range, or does not apply to `task`."""
        if self.task not in get_args(TaskKind):
            raise HrvrlError(f"the task must be one of {format_names(get_args(TaskKind))}, not {self.task!r}")
        if self.sensitivity is not None and not 0 < self.sensitivity < 1:
            raise HrvrlError(f"the target sensitivity must lie between 0 and 1, such as 0.9, not {self.sensitivity:g}")
        if self.folds is not None and self.folds < 2:
            raise HrvrlError(f"cross-validation needs two or more folds, not {self.folds}")
        if self.refer and self.task != "classification":
            raise HrvrlError(f"--refer does not apply to --task {self.task}")
        if self.resolve_recipe().evidence_classes and self.task == "regression":
            raise HrvrlError("evidence_classes does not apply to --task regression")

    def scale_to_dataset(self, photo_count: int) -> "FinetuneOptions":
        """Set the unspecified `batch_size`, `rate` and `epochs` of the default recipe for `photo_count` photographs.

        With a batch k times as large, the rate is multiplied by sqrt(k), as for Adam, and the epochs divided by it. A
        smaller `batch_size` from the user also gives a smaller rate.
        """
        recipe, scale = RECIPES["default"], get_batch_scale(photo_count)
        if self.recipe != "default" or self.frozen or scale == 1:
            return self
        specified = self.config.values | self._get_overrides()
        batch_size = specified.get("batch_size", scale * recipe.batch_size)
        rate = specified.get("rate", recipe.rate * min(max(batch_size / recipe.batch_size, 1), scale) ** 0.5)
        epochs = specified.get("epochs", round(recipe.epochs / scale**0.5))
        return replace(self, batch_size=batch_size, rate=rate, epochs=epochs)

    def _get_overrides(self) -> dict[str, Any]:
        names = "epochs", "batch_size", "rate", "input_size", "evidence_classes"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _override_recipe(self) -> Recipe:
        recipe = RECIPES[self.recipe] if isinstance(self.recipe, str) else self.recipe
        return replace(self.config.apply_to(recipe), **self._get_overrides())

    def adapt_to_run(self, settings: dict[str, Any], photo_count: int) -> "FinetuneOptions":
        """Resolve the defaults for `photo_count` training photographs and the `settings` of a run in progress, or {}.

        That run keeps its evidence classes, so that `refer` may change, and the default recipe that it started with.
        """
        if settings and "evidence_classes" not in settings:
            recipe = FORMAT_1_RECIPE if self.recipe == "default" else self.recipe
            return replace(self, recipe=recipe, evidence_classes=())
        options = self.scale_to_dataset(photo_count)
        return replace(options, evidence_classes=tuple(settings["evidence_classes"])) if settings else options

    def resolve_recipe(self) -> Recipe:
        """Apply the options to the recipe. The batch size is rounded up to pairs for each rank, as Mixup needs."""
        recipe = self._override_recipe()
        if recipe.evidence_classes is None:
            recipe = replace(recipe, evidence_classes=tuple(self.refer or ()))
        if self.region_share is not None:
            recipe = replace(recipe, augmentation=replace(recipe.augmentation, regions=self.region_share))
        if self.frozen:
            return replace(recipe, head="probe", epochs=0, distillation=None)
        batch_size = recipe.batch_size + -recipe.batch_size % (2 * get_world().size)
        return replace(recipe, batch_size=batch_size, distillation=recipe.distillation if self.distil else None)

    def resolve_referable(self, classes: tuple[str, ...]) -> tuple[str, ...]:
        """Return `refer` in the spelling of `classes`. Raise `HrvrlError` unless it is a proper subset of them."""
        if names := resolve_class_names(self.refer or (), classes, resolve_display_names(self.class_names, classes)):
            get_referable_mask(classes, names)
        return names

    def resolve_class_options(self, classes: tuple[str, ...]) -> "FinetuneOptions":
        """Return the options with the referable and the evidence classes in the spelling of `classes`."""
        refer, display_names = self.resolve_referable(classes), resolve_display_names(self.class_names, classes)
        if (names := self._override_recipe().evidence_classes) is None:
            names = classes if self.task == "multilabel" else refer
        return replace(self, refer=refer or None, evidence_classes=resolve_class_names(names, classes, display_names))

    def describe_calibration(self) -> dict[str, Any]:
        """Return the options that determine no weight, but the model's thresholds and names."""
        return {"refer": self.refer, "sensitivity": self.sensitivity, "class_names": dict(self.class_names or {})}

    def describe_run(self, cases: pd.DataFrame, size: Size) -> dict[str, Any]:
        """Return what determines the weights, for run.json. The referral options may change on resumption."""
        recipe, segmenter = self.resolve_recipe(), None
        if recipe.augmentation.regions:
            require_segmenter(ModelSpec.read(locate_model(self.segmenter)), self.segmenter)
            segmenter = fingerprint_model(self.segmenter)
        models = {"size": size, "init": fingerprint_model(self.init), "segmenter": segmenter}
        outputs = None if self.task == "classification" else cases["output_names"].iloc[0]
        data = {"task": self.task, "outputs": outputs, "folds": self.folds, "data": fingerprint_cases(cases)}
        return {**models, "seed": self.seed, **data, **asdict(recipe)}


def count_training_photos(cases: pd.DataFrame) -> int:
    """Return the number of labelled training photographs, before any is decoded or held out for validation."""
    return int(((cases["split"] == "train") & (cases["status"] == "ok")).sum())


def read_training_cases(
    dataset: Dataset, output: Path, options: FinetuneOptions
) -> tuple[pd.DataFrame, FinetuneOptions]:
    """Read the cases of `dataset`, ignoring the directory `output`, and run the checks that need no decoding.

    Returns the cases, and `options` with their class names resolved.
    """
    options.check_values()
    cases = read_cases(dataset, output, options.task)
    options = options.resolve_class_options(find_classes(cases, dataset.labels or dataset.photos, options.task))
    has_progress = any(output.rglob(CHECKPOINT_FILE)) or any(output.glob(f"*/*/{RUN_FILE}"))  # or nested runs
    if has_progress and (output / MANIFEST_FILE).is_file():
        return restore_patients(cases, output), options
    require_known_patients(cases, dataset.labels or dataset.photos)
    return cases, options
