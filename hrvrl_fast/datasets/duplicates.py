"""Duplicate detection, and the groups that keep duplicates and patients on one side of a split."""

from itertools import combinations_with_replacement

import cv2
import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FINGERPRINT_SIDE = 32
FINGERPRINT_SIZE = FINGERPRINT_SIDE**2
# Correlations of fingerprints. In IDRiD, nearly all re-encoded copies exceed 0.997, and different eyes stay under 0.75.
COPY_THRESHOLD, SAME_EYE_THRESHOLD = 0.99, 0.85
BLOCK_SIZE = 2048  # fingerprints compared at once
# A group that spans several splits stays in the one with the highest priority.
SPLIT_PRIORITIES = {"": 0, "train": 0, "val": 1, "test": 2}
SPLIT_NAMES = {"val": "validation", "test": "test"}


def compute_fingerprint(pixels: np.ndarray) -> np.ndarray:
    """Return a unit vector of the central vessel pattern of framed `pixels`, invariant to size and exposure."""
    margin = len(pixels) * 3 // 16
    center = pixels[margin:-margin, margin:-margin, 1].astype(np.float32)
    green = np.log(cv2.resize(center, (FINGERPRINT_SIDE, FINGERPRINT_SIDE), interpolation=cv2.INTER_AREA) + 8)
    detail: np.ndarray = (green - cv2.GaussianBlur(green, (0, 0), 1.5)).ravel()
    detail -= detail.mean()
    return detail / max(float(np.linalg.norm(detail)), 1e-3)


def find_duplicates(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two cluster ids for each of `fingerprints`: that of its copies, and that of its copies and retakes."""
    count = len(fingerprints)
    copies, eyes = np.arange(count), np.arange(count)
    for first, second in combinations_with_replacement(range(0, count, BLOCK_SIZE), 2):
        correlations = fingerprints[first : first + BLOCK_SIZE] @ fingerprints[second : second + BLOCK_SIZE].T
        pairs = np.argwhere(correlations >= SAME_EYE_THRESHOLD)
        is_copy, pairs = correlations[*pairs.T] >= COPY_THRESHOLD, pairs + np.array([first, second])
        copies = _label_components(copies[pairs[is_copy]], count)[copies]
        eyes = _label_components(eyes[pairs], count)[eyes]
    return copies, eyes


def _label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)[1]


def _assign_groups(eyes: np.ndarray, patients: pd.Series) -> np.ndarray:
    """Return the connected components of the photographs, which a shared eye or a shared patient connects."""
    count, ids = len(eyes), pd.factorize(patients.where(patients != ""))[0]
    rows = np.arange(count)
    links = [np.c_[rows, count + eyes], np.c_[rows, 2 * count + ids][ids >= 0]]
    return _label_components(np.concatenate(links), 3 * count)[:count]


def audit_cases(cases: pd.DataFrame, fingerprints: np.ndarray) -> pd.DataFrame:
    """Add the column `group` to `cases`, and exclude leaks across splits, copies, and copies with conflicting labels.

    No test case is excluded, so that the scores compare with published ones; its `reason` records a duplicate.
    """
    ids, eyes = find_duplicates(fingerprints)
    cases = cases.assign(
        copy=ids, group=_assign_groups(eyes, cases["patient"]), rank=cases["split"].map(SPLIT_PRIORITIES)
    )
    usable = cases[cases["status"] == "ok"]
    exclusions: dict[int, tuple[str, str]] = {}
    for _, copies in usable[usable.duplicated("copy", keep=False)].groupby("copy"):
        exclusions |= _resolve_copies(copies)
    for key, relation in (("group", "of the same eye or patient as"), ("copy", "a copy of")):
        preferred = usable.groupby(key)["rank"].transform("idxmax")
        for row, other in preferred[usable["rank"] < usable["rank"].loc[preferred].to_numpy()].items():
            split, name, label = (usable.at[other, column] for column in ("split", "image", "label"))
            exclusions[row] = "leak", f"{relation} the {SPLIT_NAMES[split]} photograph {name}, labelled {label}"
    cases.update(pd.DataFrame.from_dict(exclusions, "index", columns=["status", "reason"]))
    cases.loc[usable.index[usable["split"] == "test"], "status"] = "ok"
    return cases.drop(columns=["copy", "rank"])


def _resolve_copies(copies: pd.DataFrame) -> dict[int, tuple[str, str]]:
    """Return the status and reason of each excluded row: all of `copies` if their labels differ, else all but one."""
    copies = copies[copies["rank"] == copies["rank"].max()]
    first, exclusions = copies.iloc[0], {}
    conflicting = copies[copies["label"] != first["label"]]
    for row, case in copies.iterrows():
        if len(conflicting):
            other = conflicting.iloc[0] if case["label"] == first["label"] else first
            exclusions[row] = "conflict", f"its copy {other['image']} is labelled {other['label']}, not {case['label']}"
        elif row != first.name:
            exclusions[row] = "copy", f"a copy of {first['image']}"
    return exclusions
