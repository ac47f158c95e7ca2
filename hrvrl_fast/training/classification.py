"""The task that tunes an encoder and its head together, for any objective."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.models.heads import ClassifierHead, ProbeHead
from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.tables.labels import resolve_class_names
from hrvrl_fast.training.augmentation import (
    augment_views,
    compute_visible_fractions,
    create_noise_field,
    draw_parameters,
)
from hrvrl_fast.training.distributed import gather_rows, get_rank_shard
from hrvrl_fast.training.embeddings import compute_embeddings
from hrvrl_fast.training.finetuning_recipes import Recipe
from hrvrl_fast.training.objectives import OBJECTIVE_TYPES, Objective
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.probe import Penalty
from hrvrl_fast.training.task import Task, create_decay_groups

MEAN_MOMENTUM = 0.2  # the fraction by which the probe's running mean moves toward each batch's mean


@torch.no_grad()
def compute_head_logits(network: Network, embeddings: np.ndarray) -> np.ndarray:
    """Return the logits [N, K] of `embeddings` [N, D], with the head in evaluation mode."""
    head = cast(ClassifierHead, network.head).eval()
    return head(torch.from_numpy(embeddings).to(head.out.weight.device)).cpu().numpy()


def create_objective(data: PreparedDataset) -> Objective:
    """Return the objective of `data.task`, which depends on the training targets alone."""
    return OBJECTIVE_TYPES[data.task](data.get_targets(data.get_rows("train")), len(data.classes))


def compute_validation_metrics(
    objective: Objective, logits: np.ndarray, targets: np.ndarray, recipe: Recipe
) -> dict[str, float]:
    """Return the metrics of `objective`, and the `score` that `recipe.selection_metric` names.

    The loss has less variance than the macro AUROC, which depends on the few cases of a rare class.
    """
    metrics = objective.compute_metrics(logits, targets)
    uses_loss = recipe.selection_metric == "loss" or math.isnan(metrics.get("auroc", math.nan))
    return metrics | {"score": -metrics["loss"] if uses_loss else metrics["auroc"]}


def get_evidence_mask(recipe: Recipe, classes: tuple[str, ...]) -> np.ndarray:
    """Return which of `classes` are among `recipe.evidence_classes`, as booleans [K]."""
    return np.isin(classes, resolve_class_names(recipe.evidence_classes or (), classes))


def compute_feature_map(network: Network, views: Tensor) -> Tensor:
    """Return the encoder's last map [B, h, w, D] of uint8 `views` [B, 3, S, S]."""
    return network.encoder(region_mask(torch.stack(views.unbind(1), 3)))


@functools.lru_cache(1)
def _shuffle_indices(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def _renormalize_features(head: ProbeHead, embeddings: Tensor) -> Tensor:
    """Return the probe's features, and update its running mean to track the encoder's drift.

    Embeddings differ by about 1%, so a gradient is almost entirely a shift that is common to every photograph, which
    would dominate Adam's steps. As in batch renormalisation, the batch mean is removed from the gradient only.
    """
    features = head.compute_features(embeddings)
    batch_mean = gather_rows(features).mean(0)
    update = MEAN_MOMENTUM * batch_mean.detach().nan_to_num(0, 0, 0)
    head.mean.add_(update * head.deviation)
    return features - batch_mean + (batch_mean.detach() - update)


class ClassificationTask(Task):
    """Tunes `network` on `data`. The probe's `penalty` stays in the loss, so the head starts at the loss's minimum."""

    title = "Tuning"
    seed_offset = 0  # this offset seeds the shuffling, and the next one the augmentation
    class_weights: Tensor
    penalty_matrix: Tensor

    def __init__(
        self, network: Network, data: PreparedDataset, recipe: Recipe, penalty: Penalty, seed: int, plan: TrainingPlan
    ) -> None:
        super().__init__()
        self.network, self.data, self.recipe, self.plan = network, data, recipe, plan
        self.rows, self.batch_size, class_count = data.get_rows("train"), recipe.batch_size, len(data.classes)
        self.settings = recipe.create_settings(len(self.rows), seed)
        self.steps_per_epoch = self.settings.validate_every
        self.average = copy.deepcopy(network).requires_grad_(False) if recipe.averaging else None
        self.objective = create_objective(data)
        class_weights = self.objective.compute_class_weights(data.get_targets(self.rows))
        self.register_buffer("class_weights", class_weights if recipe.balanced else torch.ones_like(class_weights))
        self.register_buffer("penalty_matrix", penalty.to_matrix(class_count))
        self.noise = create_noise_field(data.store.shape[0]).to(plan.device)  # no buffer, which DDP would broadcast
        self.evidence_mask = torch.tensor(get_evidence_mask(recipe, data.classes), device=plan.device)
        network.encoder.set_drop_path(recipe.drop_path)
        for module in (network.encoder.stem, network.encoder.stages[0]):
            module.requires_grad_(not recipe.freeze_early_stages or network.spec.origin.get("init") == "random")

    @property
    def output_network(self) -> Network:
        return self.average or self.network

    def create_batch(self, step: int) -> dict[str, np.ndarray | Tensor]:
        """Return this rank's cached `photos` [B, S, S, C], their augmentation `parameters`, and encoded `targets`.

        Every rank draws the whole batch, so the views do not depend on the number of ranks. An epoch's last batch
        wraps around to its first rows, so every step has the same shape.
        """
        seed, store = self.settings.seed, self.data.store
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order = _shuffle_indices(len(self.rows), seed, self.seed_offset, epoch)
        rows = self.rows[order.take(batch_index * self.batch_size + np.arange(self.batch_size), mode="wrap")]
        rng = np.random.default_rng([seed, self.seed_offset + 1, step])
        parameters, mixed_fraction = draw_parameters(rng, self.recipe.augmentation, len(rows), store.shape[0])
        targets = self.objective.encode_targets(self.data.get_targets(rows), self.recipe.smoothing)
        targets += (mixed_fraction.T * (targets[np.arange(len(rows)) ^ 1] - targets).T).T
        rows, parameters, targets = map(get_rank_shard, (rows, parameters, targets))
        photos = torch.empty(len(rows), *store.shape, dtype=torch.uint8, pin_memory=self.plan.device != "cpu")
        store.read_rows(rows, photos.numpy())
        return {"photos": photos, "parameters": parameters, "targets": targets}

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        views, unmasked = augment_views(batch["photos"], batch["parameters"], self.noise, self.recipe.augmentation)
        targets = self.weight_evidence(batch["targets"], views, unmasked)
        return {"loss": self.compute_loss(compute_feature_map(self.network, views), targets)}

    def weight_evidence(self, targets: Tensor, views: Tensor, unmasked: Tensor) -> Tensor:
        """Multiply the encoded `targets` of the evidence classes by the fraction of the fundus that each view shows.

        The optimal odds of those classes are then multiplied by that fraction. Without this, a view that shows nothing
        would get the training set's prevalence.
        """
        if not self.recipe.evidence_classes:
            return targets
        weights = torch.where(self.evidence_mask, compute_visible_fractions(views, unmasked), 1)
        return self.objective.weight_evidence(targets, weights)

    def compute_loss(self, feature_map: Tensor, targets: Tensor) -> Tensor:
        """Return the penalised loss of `feature_map` [B, h, w, D] against the encoded `targets`."""
        head, embeddings = cast(ClassifierHead, self.network.head), self.network.encoder.pool_features(feature_map)
        with torch.autocast(embeddings.device.type, enabled=False):
            is_probe = isinstance(head, ProbeHead)
            logits = head.out(_renormalize_features(head, embeddings)) if is_probe else head(embeddings)  # type: ignore[arg-type]
            loss = self.objective.compute_loss(logits.T, targets, self.class_weights).mean()
            return loss + (head.out.weight * (self.penalty_matrix @ head.out.weight)).sum() / 2

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        head_groups = create_decay_groups(cast(ClassifierHead, self.network.head).parameters(), self.recipe.head_scale)
        groups = [{**group, "adam": True} for group in head_groups]
        for depth, layer in enumerate(reversed(self.network.encoder.get_layers()), 1):
            groups += create_decay_groups(layer.parameters(), self.recipe.layer_decay**depth)
        return groups

    def update_averages(self, step: int) -> None:
        if self.average is not None:
            window = min(step + 1, max(self.recipe.averaging * self.settings.steps, 1))
            averaged, current = self._averaged_tensors
            torch._foreach_lerp_(averaged, current, 1 / window)

    @functools.cached_property
    def _averaged_tensors(self) -> list[list[Tensor]]:
        """The tensors of the average and of the network, collected after the move to the device."""
        return [
            [value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()]
            for network in (self.output_network, self.network)
        ]

    def run_validation(self) -> dict[str, float]:
        rows, network = self.data.get_rows("val"), self.output_network
        embeddings = compute_embeddings(network, self.data.store, rows, self.plan, quiet=True)[:, 0]
        logits = compute_head_logits(network, embeddings)
        return compute_validation_metrics(self.objective, logits, self.data.get_targets(rows), self.recipe)
