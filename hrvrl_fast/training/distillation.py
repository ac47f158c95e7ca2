"""Self-distillation of a tuned model on its teacher's outputs and Grad-CAM maps.

Average pooling lets a few positions of the feature map determine the output. After tuning, the Grad-CAM is therefore a
few peaks that hide most lesions, and the output is sensitive to noise at those positions. The student's map must match
the teacher's with its peaks saturated, so every detected lesion has a similar weight. A penalty on the peaks alone does
not work, because the evidence then moves to arbitrary positions.

Saturating a map a second time moves its evidence from each lesion to a ring around it. So if tuning started from a
model that was distilled for the same task, that model's maps are the targets, as they are.

The teacher receives the whole, undegraded view, also where the student receives a region subset or a degraded copy. Its
input is flipped and jittered, so the student learns the teacher's mean over those changes. No lesion label is used.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.models.network import Network
from hrvrl_fast.training.augmentation import augment_views
from hrvrl_fast.training.classification import ClassificationTask, compute_feature_map
from hrvrl_fast.training.distributed import get_rank_shard
from hrvrl_fast.training.finetuning_recipes import Recipe
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.probe import Penalty, subtract_lowest_class

SATURATION_LEVEL = 0.12  # of a teacher's map, in its standard deviations
MAP_LOSS_WEIGHT = 2.5  # of one minus the cosine of two maps, relative to the objective's loss
LABEL_WEIGHT = 0.3  # of the label in the targets; the rest is the teacher's
MAX_JITTER = 2  # pixels in each direction, far less than the stride of the feature map


def compute_evidence_maps(network: Network, feature_map: Tensor, is_ordinal: bool) -> Tensor:
    """Return the signed Grad-CAMs [B, K, h w] of `feature_map` [B, h, w, D], with unit norm for each photograph.

    Under a softmax, the mean over the classes is removed, since it changes no probability.
    """
    maps = network.compute_signed_maps(feature_map, network.encoder.pool_features(feature_map)).flatten(2)
    if network.spec.classifier and network.spec.classifier.task == "classification":
        maps = maps - maps.mean(1, keepdim=True)
    return _normalize_maps(subtract_lowest_class(maps, 1) if is_ordinal else maps)


def saturate_maps(maps: Tensor) -> Tensor:
    """Saturate the peaks of `maps` [B, K, h w], then restore the zero mean that every Grad-CAM here has."""
    saturated = torch.tanh(_normalize_maps(maps) * maps[0].numel() ** 0.5 / SATURATION_LEVEL)
    return _normalize_maps(saturated - saturated.mean(2, keepdim=True))


def _normalize_maps(maps: Tensor) -> Tensor:
    return torch.nn.functional.normalize(maps.flatten(1)).view_as(maps)


def flip_maps(maps: Tensor, flips: Tensor) -> Tensor:
    """Reverse the rows and the columns of `maps` [B, h, w, D] where the booleans `flips` [B, 2] are true."""
    for axis, is_flipped in enumerate(flips.T, 1):
        maps = torch.where(is_flipped[:, None, None, None], maps.flip(axis), maps)
    return maps


def jitter_views(views: Tensor, offsets: Tensor, flips: Tensor) -> Tensor:
    """Roll each of `views` [B, 3, S, S] by its `offsets` [B, 2], then reverse the axes for which `flips` is true."""
    size = views.shape[2]
    indices = torch.arange(size, device=views.device)
    rows, columns = ((torch.where(flips[..., None], size - 1 - indices, indices) - offsets[..., None]) % size).unbind(1)
    sources = (rows[:, :, None] * size + columns[:, None]).flatten(1)
    return views.flatten(2).gather(2, sources[:, None].expand(-1, 3, -1)).view_as(views)


class DistillationTask(ClassificationTask):
    """Trains a copy of `tuned`. Only the last step is validated: an early one may score as well with the old maps.

    `map_teacher` is a distilled model with the same outputs, whose maps replace the saturated maps of `tuned`.
    """

    title, seed_offset = "Distilling", 2

    def __init__(
        self,
        tuned: Network,
        data: PreparedDataset,
        recipe: Recipe,
        penalty: Penalty,
        seed: int,
        plan: TrainingPlan,
        map_teacher: Network | None = None,
    ) -> None:
        super().__init__(copy.deepcopy(tuned).requires_grad_(), data, recipe.for_distillation(), penalty, seed, plan)
        self.settings, self.is_ordinal = replace(self.settings, validate_every=self.settings.steps), bool(penalty.order)
        self.teacher = copy.deepcopy(tuned).requires_grad_(False)
        self.map_teacher = map_teacher and copy.deepcopy(map_teacher).requires_grad_(False)
        for teacher in filter(None, (self.teacher, self.map_teacher)):
            teacher.encoder.set_drop_path(0)

    def train(self, mode: bool = True) -> Self:
        """Keep the teacher's BatchNorm in evaluation mode. Its encoder follows `mode`, for the fused kernels."""
        super().train(mode)
        for teacher in filter(None, (self.teacher, self.map_teacher)):
            cast(torch.nn.Module, teacher.head).eval()
        return self

    def create_batch(self, step: int) -> dict[str, np.ndarray | Tensor]:
        rng, shape = np.random.default_rng([self.settings.seed, self.seed_offset + 2, step]), (self.batch_size, 2)
        flips, offsets = rng.integers(0, 2, shape) > 0, rng.integers(-MAX_JITTER, MAX_JITTER + 1, shape)
        return {**super().create_batch(step), "flips": get_rank_shard(flips), "offsets": get_rank_shard(offsets)}

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        views, unmasked = augment_views(batch["photos"], batch["parameters"], self.noise, self.recipe.augmentation)
        with torch.no_grad():
            teacher_views = jitter_views(unmasked, batch["offsets"], batch["flips"])
            teacher_map = flip_maps(compute_feature_map(self.teacher, teacher_views), batch["flips"])
            guide_map = teacher_map
            if self.map_teacher:
                guide_map = flip_maps(compute_feature_map(self.map_teacher, teacher_views), batch["flips"])
        feature_map = compute_feature_map(self.network, views)
        with torch.autocast(feature_map.device.type, enabled=False):
            targets = self.objective.encode_logits(self.teacher.compute_scores(teacher_map).logits)
            targets = self.weight_evidence(targets.lerp(batch["targets"], LABEL_WEIGHT), views, unmasked)
            target_maps = compute_evidence_maps(self.map_teacher or self.teacher, guide_map, self.is_ordinal)
            target_maps = target_maps if self.map_teacher else saturate_maps(target_maps)
            cosines = (compute_evidence_maps(self.network, feature_map, self.is_ordinal) * target_maps).sum((1, 2))
            map_loss = ((1 - cosines) * views.flatten(1).any(1)).mean()  # a black view has no map
            return {"loss": self.compute_loss(feature_map, targets) + MAP_LOSS_WEIGHT * map_loss, "map_loss": map_loss}
