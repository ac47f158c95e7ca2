"""Scores of a heatmap against lesion annotations that the model was not trained on, at the annotations' resolution.

A map that covers the whole fundus has perfect recall. Each score is therefore reported with the fraction of the fundus
that the map covers, and with the score of a centred disc of the same area.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from hrvrl_fast.data.framing import Frame
from hrvrl_fast.stats.means import estimate_mean
from hrvrl_fast.tables.records import LesionScores

ALL_LESIONS = "all lesions"
LEVEL_COUNT = 256  # the map is quantised to uint8, so the threshold of 0.5 lies between levels 127 and 128
QUARTER = 0.25
COLUMNS = (
    *("covered", "recall", "disc_recall", "quarter_recall", "quarter_disc_recall", "aupr", "prevalence"),
    *("shapes", "concordance", "disc_concordance"),
)
COMPARED_COLUMNS = ("recall", "concordance", "aupr", "covered")


def score_lesions(
    heatmap: np.ndarray, frame: Frame, masks: Mapping[str, np.ndarray], shapes: Sequence[tuple[str, np.ndarray]] = ()
) -> LesionScores:
    """Return `COLUMNS` for each lesion type that has a pixel in `masks`, and for their union.

    `heatmap` is [S, S] on `frame`. The boolean `masks` and `shapes` have the photograph's size. Concordance is NaN
    without `shapes`, which are pairs of a lesion type and a mask.
    """
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    if not masks:
        return {}
    levels = frame.restore(cv2.convertScaleAbs(heatmap, alpha=LEVEL_COUNT - 1))
    selected = levels >= LEVEL_COUNT // 2
    disc_frame = Frame.create_around(frame.fundus, frame.shape, "disc", frame.size)  # `frame` may crop the fundus
    framed_fundus = disc_frame.compute_fundus_mask()
    fundus = disc_frame.restore(framed_fundus)
    fundus_histogram = np.bincount(levels[fundus], minlength=LEVEL_COUNT)
    covered = fundus_histogram[LEVEL_COUNT // 2 :].sum() / max(int(fundus_histogram.sum()), 1)
    disc, quarter = (disc_frame.restore(create_centered_disc(framed_fundus, area)) for area in (covered, QUARTER))

    rows, shape_pixels = {}, [(label, np.flatnonzero(shape)) for label, shape in shapes]
    for name, mask in {**masks, ALL_LESIONS: np.logical_or.reduce(list(masks.values()))}.items():
        indices = np.flatnonzero(mask)
        lesion_levels = levels.ravel()[indices]
        lesion = np.bincount(lesion_levels, minlength=LEVEL_COUNT)
        healthy = fundus_histogram - np.bincount(lesion_levels[fundus.ravel()[indices]], minlength=LEVEL_COUNT)
        shape_indices = [pixels for label, pixels in shape_pixels if len(pixels) and name in (label, ALL_LESIONS)]
        values = (
            covered,
            *(area.ravel()[indices].mean() for area in (selected, disc)),
            compute_top_recall(QUARTER, lesion, healthy),
            quarter.ravel()[indices].mean(),
            compute_average_precision(lesion, healthy),
            lesion.sum() / (lesion + healthy).sum(),
            len(shape_indices),
            *(np.mean([area.flat[pixels].any() for pixels in shape_indices] or np.nan) for area in (selected, disc)),
        )
        rows[name] = dict(zip(COLUMNS, map(float, values), strict=True))
    return rows


def create_centered_disc(fundus: np.ndarray, fraction: float) -> np.ndarray:
    """Return the `fraction` of the square mask `fundus` that is nearest to its centre."""
    offsets = (np.arange(len(fundus)) - (len(fundus) - 1) / 2) ** 2
    distances = offsets[:, None] + offsets
    return fundus & (distances <= np.quantile(distances[fundus], fraction)) if fraction else np.zeros_like(fundus)


def compute_top_recall(fraction: float, lesion: np.ndarray, healthy: np.ndarray) -> float:
    """Return the recall of the top `fraction` of pixels from two histograms of levels. Ties are interpolated."""
    true_positives, positives = (np.cumsum([0, *counts[::-1]]) for counts in (lesion, lesion + healthy))
    return float(np.interp(fraction * positives[-1], positives, true_positives) / true_positives[-1])


def compute_average_precision(lesion: np.ndarray, healthy: np.ndarray) -> float:
    """Return the mean over lesion pixels of the precision at their level, from two histograms of levels."""
    true_positives, positives = np.cumsum(lesion[::-1]), np.cumsum((lesion + healthy)[::-1])
    return float(lesion[::-1] @ (true_positives / np.maximum(positives, 1)) / lesion.sum())


def _group_by_type(photos: Iterable[LesionScores]) -> dict[str, dict[str, np.ndarray]]:
    """Return each lesion type's scores as columns, with `ALL_LESIONS` first."""
    types = defaultdict(list)
    for rows in photos:
        for name, row in rows.items():
            types[name].append([row[column] for column in COLUMNS])
    order = sorted(types, key=lambda name: (name != ALL_LESIONS, name))
    return {name: dict(zip(COLUMNS, np.array(types[name]).T, strict=True)) for name in order}


def summarize_lesions(photos: Iterable[LesionScores]) -> dict[str, Any]:
    """Return each lesion type's mean scores over the `photos` that have it."""
    return {
        name: {
            "photographs": len(scores["recall"]),
            **{column: estimate_mean(scores[column]) for column in COLUMNS if column != "shapes"},
            "shapes": int(scores["shapes"].sum()),
            "median_recall": float(np.median(scores["recall"])),
            "recall_above_disc": estimate_mean(scores["recall"] - scores["disc_recall"], lower_bound=-1),
        }
        for name, scores in _group_by_type(photos).items()
    }


def compare_lesions(run: Mapping[str, LesionScores], other_run: Mapping[str, LesionScores]) -> list[dict[str, Any]]:
    """Run two-sided Mann-Whitney tests on the photographs and lesion types that both runs scored."""
    from scipy.stats import mannwhitneyu

    shared = {image: run[image].keys() & other_run[image].keys() for image in run if image in other_run}
    first, second = (
        _group_by_type({name: scores[image][name] for name in names} for image, names in shared.items())
        for scores in (run, other_run)
    )
    tests = []
    for name in first:
        for column in COMPARED_COLUMNS:
            pairs = np.stack([first[name][column], second[name][column]])
            values, other_values = pairs[:, ~np.isnan(pairs).any(0)]
            if len(values):
                p = float(np.nan_to_num(mannwhitneyu(values, other_values).pvalue, nan=1.0))  # NaN if all are equal
                medians = {"median": float(np.median(values)), "other_median": float(np.median(other_values))}
                tests.append({"lesion": name, "score": column, "photographs": len(values), **medians, "p": p})
    return tests
