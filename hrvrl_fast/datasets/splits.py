"""Stratified splits that keep each group (a patient's photographs, and copies of one) whole.

`strata` are each photograph's class index [N], or its boolean membership [N, C] of one or more classes.
"""

import numpy as np

from hrvrl_fast.spec import TaskKind

VALIDATION_FRACTION = 0.2
MAX_QUANTILE_COUNT = 5  # the strata of a regression target
MIN_QUANTILE_PHOTO_COUNT = 20


def compute_strata(targets: np.ndarray, task: TaskKind) -> np.ndarray:
    """Return the strata of `targets`: the classes, each label's positives and negatives, or a value's quantiles."""
    if task == "classification":
        return targets
    if task == "multilabel":
        return np.concatenate([targets == 1, targets == 0], 1)
    quantile_count = np.clip(len(targets) // MIN_QUANTILE_PHOTO_COUNT, 1, MAX_QUANTILE_COUNT)
    return np.searchsorted(np.quantile(targets, np.arange(1, quantile_count) / quantile_count), targets[:, 0])


def _count_group_classes(strata: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class counts [G, C] of the `groups` 0 to G - 1, and the frequency rank of each one's rarest class."""
    rows, classes = np.nonzero(strata) if strata.ndim == 2 else (np.arange(len(strata)), strata)
    counts = np.zeros((groups.max() + 1, classes.max() + 1), np.int32)
    np.add.at(counts, (groups[rows], classes), 1)
    ranked = counts[:, counts.sum(0).argsort(kind="stable")]
    return counts, (ranked > 0).argmax(1)


def assign_stratified_positions(strata: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a position in [0, 1) for each photograph, such that any interval is a stratified sample of whole groups.

    A group's stratum is its rarest class in `strata`, and each stratum's groups are spread over [0, 1) in random
    order. One group of every class has position 0, so an interval that starts at 0 contains every class.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    counts, ranks = _count_group_classes(strata, groups)
    shuffled, positions = np.random.default_rng(seed).permutation(len(sizes)), np.zeros(len(sizes))
    for rank in np.unique(ranks):
        members = shuffled[ranks[shuffled] == rank]
        positions[members] = (sizes[members].cumsum() - sizes[members] / 2) / sizes[members].sum()
    for index in np.flatnonzero(counts.any(0)):
        class_groups = groups[strata[:, index] if strata.ndim == 2 else strata == index]
        positions[class_groups[positions[class_groups].argmin()]] = 0
    return positions[groups]


def select_validation_rows(strata: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return the boolean mask of the validation photographs. Every class keeps a group for training."""
    return assign_stratified_positions(strata, groups, seed) >= 1 - VALIDATION_FRACTION


def assign_folds(strata: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each photograph's fold for model selection, or -1 for the group of each class that always trains."""
    positions = assign_stratified_positions(strata, groups, seed)
    return np.where(positions > 0, (positions * fold_count).astype(int), -1)


def partition_groups(strata: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each photograph's fold, from 0. Unlike in `assign_folds`, every photograph has one.

    This is iterative stratification: the groups with the rarest classes come first, and among those the largest. Each
    joins the fold with the fewest photographs of its rarest class, and in a tie the smallest fold.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    counts, ranks = _count_group_classes(strata, groups)
    counts = counts[:, counts.sum(0).argsort(kind="stable")]
    fold_counts, fold_sizes = np.zeros((fold_count, counts.shape[1]), int), np.zeros(fold_count, int)
    folds = np.zeros(len(sizes), int)
    for group in np.lexsort((np.random.default_rng(seed).permutation(len(sizes)), -sizes, ranks)):
        folds[group] = fold = np.lexsort((fold_sizes, fold_counts[:, ranks[group]]))[0]
        fold_counts[fold] += counts[group]
        fold_sizes[fold] += sizes[group]
    return folds[groups]
