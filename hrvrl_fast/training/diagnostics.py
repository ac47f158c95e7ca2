"""Evaluation of stage 1 on held-out photographs.

Subset 4 masks all vessels; subsets 5 and 6 keep the arteries or the veins. The count of black pixels may be enough to
separate them, so a threshold on that count is the baseline.
"""

import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from hrvrl_fast.regions import ARTERY, BACKGROUND, VEIN
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.batches import render_paired_views
from hrvrl_fast.training.contrastive import ContrastiveTask

SUBSETS = {"no vessels (4)": BACKGROUND, "arteries (5)": BACKGROUND | ARTERY, "veins (6)": BACKGROUND | VEIN}
PATCHES_PER_PHOTO, MAX_PATCH_COUNT = 10, 2000


def evaluate_contrastive_stage(
    task: ContrastiveTask, training: Atlas, held_out: Atlas
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the scores on `held_out` for run.json, and each subset's UMAP points [patches, 2] if umap is installed."""
    patch_count, seed = min(PATCHES_PER_PHOTO * len(held_out), MAX_PATCH_COUNT), task.stage.settings.seed
    is_vascular = np.repeat([subset != BACKGROUND for subset in SUBSETS.values()], patch_count)

    def render_views(atlas: Atlas) -> np.ndarray:
        return np.concatenate(render_paired_views(atlas, patch_count, seed, [*SUBSETS.values()], task.stage.view_size))

    def compute_metrics(predictions: np.ndarray, scores: np.ndarray) -> dict[str, float]:
        accuracy, auroc = balanced_accuracy_score(is_vascular, predictions), roc_auc_score(is_vascular, scores)
        return {"accuracy": float(accuracy), "auroc": float(auroc)}

    baseline = DecisionTreeClassifier(max_depth=1, class_weight="balanced")
    baseline.fit(_count_black_pixels(render_views(training)), is_vascular)
    views = render_views(held_out)
    (vectors, log_odds), counts = task.project_views(views), _count_black_pixels(views)
    metrics = {"patches": patch_count, "model": compute_metrics(log_odds > 0, log_odds)}
    metrics["black_pixels"] = compute_metrics(baseline.predict(counts), -counts[:, 0])
    return metrics, _fit_umap(vectors, seed)


def _count_black_pixels(views: np.ndarray) -> np.ndarray:
    """Return the counts [N, 1] of `views` [N, H, W, 3]."""
    return np.array([[np.count_nonzero((view[..., 0] | view[..., 1] | view[..., 2]) == 0)] for view in views])


def _fit_umap(vectors: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    if find_spec("umap") is None:
        log.info("The report will have no UMAP: that needs `pip install umap-learn`")
        return {}
    from umap import UMAP

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # raised by UMAP's own defaults
        points = UMAP(random_state=seed, n_jobs=1).fit_transform(vectors)  # on unit vectors, Euclidean ranks as cosine
    return dict(zip(SUBSETS, np.split(points, len(SUBSETS)), strict=True))
