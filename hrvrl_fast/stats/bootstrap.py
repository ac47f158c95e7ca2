"""Bootstrap resamples as weights, so that the scores are sorted once and 64 resamples share each pass over them.

A resample draws as many patients as there are, with replacement; a photograph's weight is the number of times that
its patient was drawn. Weights are uint8 [patients, LANES]: one cache line per patient, one SIMD lane per resample.
In descending score order, with weighted counts tp and fp at the end of each run of equal scores,

    AUROC = sum(d fp * (tp before + tp) / 2) / (P * N)        AUPR = sum(d tp * tp / (tp + fp)) / P

which are scikit-learn's `roc_auc_score` and `average_precision_score` of the resampled rows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hrvrl_fast.runtime.jit import jit_kernel
from hrvrl_fast.runtime.threads import get_worker_count

RESAMPLES = 1000
LANES = 64
MAX_THREADS = 4  # each holds 128 bytes per patient
POSITIVE, STEP = 1, 2  # bit flags of a ranked row

Metrics = dict[str, np.ndarray]  # the last axis runs over resamples


@jit_kernel
def _draw_counts(counts: np.ndarray, seeds: np.ndarray) -> None:
    """Count draws into [LANES, patients]. The generator is SplitMix64; a count above 255 has a chance below 1e-500."""
    patient_count = counts.shape[1]
    for lane in range(LANES):
        state = seeds[lane]
        for _ in range(patient_count):
            state += np.uint64(0x9E3779B97F4A7C15)
            bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            # 40 random bits times patient_count fit in 64 bits for fewer than 2^24 patients.
            counts[lane, ((bits >> np.uint64(24)) * np.uint64(patient_count)) >> np.uint64(40)] += 1


@jit_kernel
def _accumulate_areas(
    weights: np.ndarray, groups: np.ndarray, flags: np.ndarray, counts: np.ndarray, sums: np.ndarray
) -> None:
    """counts [2, LANES] holds negatives and positives since the last step; sums [4, LANES] is fp, tp, two areas."""
    for row in range(len(groups)):
        group, is_positive = groups[row], flags[row] & POSITIVE
        for lane in range(LANES):
            counts[is_positive, lane] += weights[group, lane]
        if flags[row] & STEP:
            for lane in range(LANES):
                negatives, positives = counts[0, lane], counts[1, lane]
                fp, tp = sums[0, lane] + negatives, sums[1, lane] + positives
                sums[0, lane], sums[1, lane] = fp, tp
                sums[2, lane] += negatives * (tp - 0.5 * positives)
                sums[3, lane] += positives * tp / (tp + fp + 1e-300)
                counts[0, lane] = counts[1, lane] = 0


@jit_kernel
def _accumulate_bins(
    weights: np.ndarray, groups: np.ndarray, bins: np.ndarray, values: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(groups)):
        group, bin_index, value = groups[row], bins[row], values[row]
        for lane in range(LANES):
            sums[bin_index, lane] += value * weights[group, lane]


def sum_weighted_bins(
    weights: np.ndarray, groups: np.ndarray, bins: np.ndarray, values: np.ndarray, size: int
) -> np.ndarray:
    """Return the weighted sum of `values` [n] in each of `size` bins, as [size, LANES]."""
    sums = np.zeros((size, LANES))
    _accumulate_bins(weights, groups, bins, values, sums)
    return sums


class Ranking:
    """Rows in descending score order, and the steps of their ROC and precision-recall curves."""

    def __init__(self, scores: np.ndarray, positive: np.ndarray, groups: np.ndarray) -> None:
        if not len(scores):
            self.groups, self.flags = groups, np.zeros(0, np.uint8)
            return
        order = np.argsort(scores)[::-1]
        scores, positive = scores[order], positive[order]
        starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))  # of the runs of equal scores
        has_positive = np.logical_or.reduceat(positive, starts)
        corners = has_positive | np.append(has_positive[1:], True)  # runs of negatives alone join into one step
        self.groups = groups[order]
        self.flags = positive.astype(np.uint8)
        self.flags[np.append(starts[1:], len(scores))[corners] - 1] |= STEP

    def compute_areas(self, weights: np.ndarray) -> np.ndarray:
        """Return AUROC and AUPR as [2, LANES]. NaN in a resample with no positive or no negative."""
        sums = np.zeros((4, LANES))
        _accumulate_areas(weights, self.groups, self.flags, np.zeros((2, LANES), np.int32), sums)
        fp, tp, roc, precision = sums
        defined = np.where(fp * tp > 0, tp, np.nan)
        return np.stack([roc / (defined * fp), precision / defined])

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts of false and true positives at each step."""
        steps = np.flatnonzero(self.flags & STEP)
        tp = np.cumsum(self.flags & POSITIVE, dtype=np.int64)[steps]
        return steps + 1 - tp, tp


def draw_weights(patient_count: int, seed: int, block: int) -> np.ndarray:
    """Return one block of weights [patient_count, LANES]. The first lane of the first block is the sample itself."""
    counts = np.zeros((LANES, patient_count), np.uint8)
    _draw_counts(counts, np.random.SeedSequence([seed, block]).generate_state(LANES, np.uint64))
    if block == 0:
        counts[0] = 1
    return np.ascontiguousarray(counts.T)


def run_resamples(compute_metrics: Callable[[np.ndarray], Metrics], patient_count: int, seed: int) -> Metrics:
    """Return the results of `compute_metrics` as [..., 1 + RESAMPLES]: first the sample, then its resamples."""
    blocks = range(-(-(1 + RESAMPLES) // LANES))
    thread_count = min(get_worker_count(), MAX_THREADS, 1 + patient_count // 2000)
    with ThreadPoolExecutor(thread_count) as pool:
        apply = pool.map if thread_count > 1 else map
        parts = list(apply(lambda block: compute_metrics(draw_weights(patient_count, seed, block)), blocks))
    return {name: np.concatenate([part[name] for part in parts], -1)[..., : 1 + RESAMPLES] for name in parts[0]}
