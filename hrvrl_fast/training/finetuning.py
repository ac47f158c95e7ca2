"""The phases of fine-tuning: fit the probe, tune the encoder with it, and distil the result."""

import copy
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.heads import HEAD_TYPES, ClassifierHead, ProbeHead
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ClassifierSpec, Size, locate_model
from hrvrl_fast.training.checkpoints import History, LogRow
from hrvrl_fast.training.classification import (
    ClassificationTask,
    compute_head_logits,
    compute_validation_metrics,
    create_objective,
    get_evidence_mask,
)
from hrvrl_fast.training.distillation import DistillationTask
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.embeddings import compute_embeddings
from hrvrl_fast.training.finetuning_recipes import Recipe
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.probe import Penalty, ProbeExamples, fit_probe, subtract_lowest_logit

METRIC_FORMATS = {"loss": "validation loss {:.3f}", "auroc": "macro AUROC {:.3f}", "mae": "MAE {:.4g}"}
MAX_LOSS_INCREASE = 0.1  # a distilled model is discarded if it adds more than this to the validation loss
MIN_MAP_TEACHER_AUROC = 0.75  # on the validation set; equal class names alone do not imply the same task
MAX_MASKED_PHOTOS = 150  # photographs whose region subsets the probe is also fitted on


def _format_metrics(metrics: LogRow) -> str:
    return ", ".join(template.format(metrics[name]) for name, template in METRIC_FORMATS.items() if name in metrics)


def _measure_visible_fractions(pixels: np.ndarray) -> np.ndarray:
    """Return the fraction of the fundus that each of the subsets 0 to 6 shows, from RGB and region bits [S, S, 4]."""
    counts = np.bincount(pixels[..., 3][pixels[..., :3].any(2)], minlength=WHOLE + 1)
    return ((np.arange(WHOLE)[:, None] & np.arange(WHOLE + 1)) > 0) @ counts / max(int(counts.sum()), 1)


class InitialEncoder:
    """The encoder that `init` names, with a cache of its embeddings that folds and the runs of a study share."""

    def __init__(self, init: str | Path, size: Size | None, seed: int, plan: TrainingPlan) -> None:
        torch.manual_seed(seed)
        self.network, self.plan = initialize_network(init, size), plan
        is_distilled = self.network.spec.origin.get("init_origin", {}).get("finetuning", {}).get("distilled")
        self.distilled_model = load_model(locate_model(init)) if is_distilled else None
        self._caches: dict[tuple[int, ...], dict[int, np.ndarray]] = {}

    def embed_rows(self, data: PreparedDataset, rows: np.ndarray, subsets: tuple[int, ...] = (WHOLE,)) -> np.ndarray:
        """Return the embeddings [len(rows) * len(subsets), D]."""
        cache = self._caches.setdefault(subsets, {})
        missing = np.array([row for row in rows if row not in cache], int)
        embeddings = compute_embeddings(self.network, data.store, missing, self.plan, subsets)
        cache.update(zip(missing, embeddings, strict=True))
        return np.concatenate([cache[row] for row in rows])


class Finetuning:
    """Trains a model on `data`. After `run_phases`, `network` is the result and `history` the log of tuning."""

    def __init__(self, initial: InitialEncoder, data: PreparedDataset, recipe: Recipe, seed: int) -> None:
        self.initial, self.data, self.recipe, self.seed, self.plan = initial, data, recipe, seed, initial.plan
        torch.manual_seed(seed)
        self.network: Network = copy.deepcopy(initial.network).cpu()
        self.objective = create_objective(data)
        self.classifier = ClassifierSpec(
            data.classes,
            recipe.head,
            input_size=recipe.input_size,
            task=data.task,
            target_deviation=self.objective.deviation,
            modalities=data.modalities,
        )
        self.network.spec = replace(initial.network.spec, classifier=self.classifier)
        self.network.head = HEAD_TYPES[recipe.head](self.network.spec.embedding_size, len(data.classes))
        self.history, self.penalty, self.best_epoch, self.is_distilled = History(), Penalty(0, 0), 0, False

    def run_phases(self, directory: Path) -> None:
        """Run the phases that the recipe asks for, each from its checkpoint under `directory` if there is one."""
        metrics = self._fit_probe() if self.recipe.head == "probe" else {"score": -np.inf}
        if self.recipe.epochs:
            metrics = self._tune_encoder(directory / "tuning", metrics)
            if self.recipe.distillation:
                self._distill_network(directory / "distilling", metrics)
        if self.penalty.order:
            subtract_lowest_logit(cast(ProbeHead, self.network.head))
        self.objective.restore_units(cast(ClassifierHead, self.network.head).out)

    def to_summary(self) -> dict[str, Any]:
        """Return what was selected, for run.json and config.json."""
        photo_count = len(self.data.get_rows("train"))
        penalty = {"penalty": asdict(self.penalty)} if self.recipe.head == "probe" else {}
        return {"photographs": photo_count, "epoch": self.best_epoch, "distilled": self.is_distilled, **penalty}

    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the uncalibrated logits [len(rows), K] of the current network."""
        if not (self.best_epoch or self.is_distilled):
            return compute_head_logits(self.network, self.initial.embed_rows(self.data, rows))
        embeddings = compute_embeddings(self.network, self.data.store, rows, self.plan)
        return compute_head_logits(self.network, embeddings[:, 0])

    def _tune_encoder(self, directory: Path, probe_metrics: LogRow) -> LogRow:
        """Keep the best epoch or the probe, whichever scores higher on validation, and return its metrics."""
        network = copy.deepcopy(self.network)
        task = ClassificationTask(network, self.data, self.recipe, self.penalty, self.seed, self.plan)
        log.info("Tuning: %d epochs, batch size %d, rate %.2g", self.recipe.epochs, task.batch_size, self.recipe.rate)
        self.history = train_task(task, directory, task.settings, self.plan)
        if (best := self.history.best) is None:
            raise HrvrlError(f"{directory}: no epoch gave finite outputs; try a lower --rate, or without --amp")
        if best["score"] < probe_metrics["score"]:
            log.warning("No epoch of tuning scored above the probe on validation, so the encoder is unchanged")
            return probe_metrics
        self.network, self.best_epoch = task.output_network, best["step"] // task.steps_per_epoch
        log.info("Kept epoch %d of %d: %s", self.best_epoch, self.recipe.epochs, _format_metrics(best))
        return best

    def _select_map_teacher(self) -> Network | None:
        """Return the initial model if it was distilled, has the same outputs, and predicts the validation labels."""
        model, rows = self.initial.distilled_model, self.data.get_rows("val")
        if not (model and model.spec.classifier and self.recipe.distillation and self.recipe.distillation.initial_maps):
            return None
        if (model.spec.classifier.task, model.spec.classifier.classes) != (self.data.task, self.data.classes):
            return None
        logits = compute_head_logits(model, self.initial.embed_rows(self.data, rows))
        auroc = self.objective.compute_metrics(logits, self.data.get_targets(rows)).get("auroc", 0)
        return model if auroc >= MIN_MAP_TEACHER_AUROC else None

    def _distill_network(self, directory: Path, teacher_metrics: LogRow) -> None:
        if map_teacher := self._select_map_teacher():
            log.info("The initial model was distilled for this task, so it provides the target maps")
        task = DistillationTask(self.network, self.data, self.recipe, self.penalty, self.seed, self.plan, map_teacher)
        metrics = train_task(task, directory, task.settings, self.plan).validation[-1]
        if metrics["loss"] <= teacher_metrics["loss"] + MAX_LOSS_INCREASE:
            self.network, self.is_distilled = task.output_network, True
            log.info("Distilled: %s", _format_metrics(metrics))
        else:
            log.warning("The distilled model is worse, and is discarded: %s", _format_metrics(metrics))

    def _fit_probe(self) -> LogRow:
        head, examples, rows = cast(ProbeHead, self.network.head), self._collect_examples(), self.data.get_rows("val")
        self.penalty, state = run_on_rank_zero(
            lambda: (fit_probe(head, examples, self.seed, self.data.task), head.state_dict())
        )
        head.load_state_dict(state)
        logits, targets = self.compute_logits(rows), self.data.get_targets(rows)
        metrics = compute_validation_metrics(self.objective, logits, targets, self.recipe)
        note = ", with the classes as ordered grades" if self.penalty.order else ""
        log.info("Probe%s: %s", note, _format_metrics(metrics))
        return metrics

    def _collect_examples(self) -> ProbeExamples:
        """Embed the training photographs and, under region augmentation, the seven other subsets of a sample."""
        data, rows, masked_fraction = self.data, self.data.get_rows("train"), self.recipe.augmentation.regions
        embeddings, photo_count = self.initial.embed_rows(data, rows), len(rows)
        weights, fractions = np.full(photo_count, (1 - masked_fraction) / photo_count), np.ones(photo_count)
        candidates = filter(data.store.has_regions, np.random.default_rng(self.seed).permutation(rows))
        if masked_fraction and len(sample := np.array([*islice(candidates, MAX_MASKED_PHOTOS)])):
            masked = self.initial.embed_rows(data, sample, tuple(range(WHOLE)))
            embeddings, rows = np.concatenate([embeddings, masked]), np.concatenate([rows, sample.repeat(WHOLE)])
            weights = np.concatenate([weights, np.full(len(masked), masked_fraction / len(masked))])
            fractions = np.concatenate([fractions, *map(_measure_visible_fractions, map(data.store.read, sample))])
        is_unmasked, targets, groups = np.arange(len(rows)) < photo_count, data.get_targets(rows), data.get_groups(rows)
        evidence_weights = np.where(get_evidence_mask(self.recipe, data.classes), fractions[:, None], 1)
        return ProbeExamples(embeddings, targets, groups, is_unmasked, weights, evidence_weights)
