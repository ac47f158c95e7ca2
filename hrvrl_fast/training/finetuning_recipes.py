"""The recipes of fine-tuning: the default, which measured best, and the paper's. run.json stores their fields."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from hrvrl_fast.runtime.ranges import PositiveFloat, PositiveInt, Probability, ProperFraction, Range
from hrvrl_fast.spec import STRIDE, HeadKind
from hrvrl_fast.training.settings import Settings


@dataclass(frozen=True)
class Augmentation:
    """The ranges of the random transformations. Every view is also flipped at random on both axes.

    Attributes:
        rotation: The largest angle in either direction, in degrees.
        zoom: The smallest and largest magnification.
        shift: The largest translation on each axis, in pixels.
        focus: The largest weight, positive or negative, of a Gaussian blur with a sigma of one pixel.
        contrast: The largest magnitude of the logarithm of the gamma.
        shading: The standard deviation of the logarithm of uneven illumination.
        noise: The largest standard deviation of Gaussian noise, in grey levels.
        brightness: The largest difference of the common gain from 1.
        tint: The largest difference of each channel's gain from 1.
        grey: The probability of conversion to greyscale.
        mixing: The alpha of Mixup and CutMix; 0 disables both.
        regions: The fraction of views that show one of the region subsets 0 to 6.
        saturation: The largest difference of the saturation's gain from 1.
        haze: The largest weight, positive or negative, of the fundus's mean colour.
        field: The largest fraction of the height that the field stop cuts off. It also makes a magnified view round.
        resolution: The smallest scale to which every second view is reduced before it is enlarged again.
        compression: The largest quantisation step of those views' JPEG compression; 10 is about quality 50.
        dust: The largest relative change of brightness in the round spots that dust on a lens makes.
    """

    rotation: float = 0.0
    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    shift: float = 0.0
    focus: float = 0.0
    contrast: float = 0.0
    shading: float = 0.0
    noise: float = 0.0
    brightness: ProperFraction = 0.0
    tint: ProperFraction = 0.0
    grey: Probability = 0.0
    mixing: float = 0.0
    regions: ProperFraction = 0.0
    saturation: Probability = 0.0
    haze: Probability = 0.0
    field: ProperFraction = 0.0
    resolution: Annotated[float, Range(0, 1, min_open=True)] = 1.0
    compression: float = 0.0
    dust: ProperFraction = 0.0

    def __post_init__(self) -> None:
        if self.zoom[0] > self.zoom[1]:
            raise ValueError(f"zoom must give the smaller magnification first, but is {list(self.zoom)}")


@dataclass(frozen=True)
class Distillation:
    """Multipliers of tuning's settings, so that a user's option applies to both phases."""

    epochs: PositiveFloat = 1.0
    rate: PositiveFloat = 2.0  # of the encoder's learning rate; the head's is unchanged
    region_odds: float = 3.0  # of the odds that a view shows a region subset
    initial_maps: bool = True  # whether an initial model that was distilled for the same task provides the target maps


@dataclass(frozen=True)
class Recipe:
    """The settings of fine-tuning.

    Attributes:
        head: "probe", which is fitted on the initial encoder's embeddings before tuning, or "mlp".
        epochs: The number of tuning epochs; 0 leaves the encoder frozen.
        batch_size: Photographs in a step, over all ranks.
        rate: The peak learning rate.
        augmentation: The random transformations of a view.
        distillation: The phase after tuning, or None.
        muon: Whether Muon, instead of AdamW, updates the encoder's matrices.
        head_scale: The head's learning rate divided by `rate`.
        layer_decay: Each layer's learning rate divided by that of the next layer.
        freeze_early_stages: Whether the stem and the first stage are frozen. Random weights never are.
        weight_decay: The decoupled weight decay of the matrices.
        clip: The largest norm of the whole gradient, or None.
        drop_path: The stochastic depth rate of the last block.
        smoothing: The label smoothing.
        balanced: Whether the loss weights rare classes more.
        averaging: The window of the weights' moving average, as a fraction of the steps; 0 disables it.
        selection_metric: The validation metric that selects the epoch. Regression always uses the loss.
        warmup: The length of the learning rate's warm-up, as a fraction of the steps.
        input_size: The width of the network's input, in pixels.
        evidence_classes: The classes that need visible evidence; None means those of `--refer`, or every label of a
            multilabel task. Their loss is weighted by the fraction of the fundus that a view shows, so that their odds
            fall to 0 for a black image.
    """

    head: HeadKind
    epochs: int
    batch_size: PositiveInt
    rate: Annotated[float, Range(0, 1, min_open=True, max_open=True)]
    augmentation: Augmentation
    distillation: Distillation | None = None
    muon: bool = False
    head_scale: float = 1.0
    layer_decay: Probability = 1.0
    freeze_early_stages: bool = False
    weight_decay: float = 0.0
    clip: PositiveFloat | None = None
    drop_path: ProperFraction = 0.0
    smoothing: ProperFraction = 0.0
    balanced: bool = False
    averaging: Probability = 0.0
    selection_metric: Literal["loss", "auroc"] = "loss"
    warmup: ProperFraction = 0.1
    input_size: Annotated[int, Range(64, 2048, multiple_of=STRIDE)] = 512
    evidence_classes: tuple[str, ...] | None = ()

    def __post_init__(self) -> None:
        if self.head == "mlp" and not self.epochs:
            raise ValueError('the head "mlp" is trained only by tuning, so it needs epochs above 0')

    def for_distillation(self) -> "Recipe":
        """Return the recipe with the multipliers of `distillation` applied."""
        assert self.distillation is not None
        scale, fraction = self.distillation, self.augmentation.regions
        fraction = scale.region_odds * fraction / (scale.region_odds * fraction + 1 - fraction)
        augmentation = replace(self.augmentation, regions=fraction, mixing=0.0)
        recipe = replace(self, epochs=math.ceil(scale.epochs * self.epochs), augmentation=augmentation, drop_path=0.0)
        return replace(recipe, rate=scale.rate * self.rate, head_scale=self.head_scale / scale.rate)

    def create_settings(self, photo_count: int, seed: int) -> Settings:
        """Return the optimiser's settings for `photo_count` training photographs, with validation after each epoch."""
        steps_per_epoch = math.ceil(photo_count / self.batch_size)
        return Settings(
            steps=self.epochs * steps_per_epoch,
            rate=self.rate,
            warmup_steps=int(self.warmup * self.epochs * steps_per_epoch),
            weight_decay=self.weight_decay,
            muon=self.muon,
            clip=self.clip,
            validate_every=steps_per_epoch,
            seed=seed,
        )


RECIPES = {
    "default": Recipe(
        "probe",
        epochs=20,
        batch_size=4,
        rate=2.5e-4,
        augmentation=Augmentation(
            rotation=180,
            zoom=(0.89, 1.2),
            shift=4,
            focus=1.0,
            contrast=0.3,
            shading=0.12,
            noise=3,
            brightness=0.4,
            tint=0.2,
            regions=0.2,
            saturation=0.4,
            haze=0.35,
            field=0.25,
            resolution=0.35,
            compression=8,
            dust=0.35,
        ),
        distillation=Distillation(),
        muon=True,
        head_scale=3,
        freeze_early_stages=True,
        clip=1.0,
        drop_path=0.1,
        smoothing=0.05,
        balanced=True,
        averaging=0.2,
        evidence_classes=None,
    ),
    "paper": Recipe(
        "mlp",
        epochs=100,
        batch_size=16,
        rate=5e-4,
        augmentation=Augmentation(rotation=180, grey=0.2, mixing=0.1),
        layer_decay=0.9,
        weight_decay=5e-4,
        drop_path=0.8,
        smoothing=0.1,
        selection_metric="auroc",
    ),
}
# The default with which an unfinished run of format version 1 was started, and must be resumed.
FORMAT_1_RECIPE = replace(
    RECIPES["default"],
    augmentation=Augmentation(
        180, (0.89, 1.12), 4, focus=0.6, contrast=0.25, shading=0.1, noise=2, brightness=0.3, tint=0.12, regions=0.2
    ),
    distillation=Distillation(initial_maps=False),
    evidence_classes=(),
)
