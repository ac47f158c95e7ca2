"""The folds of cross-validation. Each is the test set of a model that is trained and calibrated on the others."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hrvrl_fast.datasets.preparation import PreparedDataset, find_classes, hold_out_validation
from hrvrl_fast.datasets.splits import partition_groups
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.predictions import STATUSES


def add_folds(data: PreparedDataset, fold_count: int, seed: int, source: Path) -> PreparedDataset:
    """Add the column `fold`: 1 to `fold_count` for the training and validation cases, and 0 for all others.

    A rejected photograph has the fold of its patient, so that the predictions have its row.
    Raises HrvrlError, naming `source`, if a fold would be empty or if the other folds would not suffice to train.
    """
    cases, rows = data.cases, np.sort(np.concatenate([data.get_rows("train"), data.get_rows("val")]))
    groups = data.get_groups(rows)
    folds = 1 + partition_groups(data.get_strata(rows), groups, fold_count, seed)
    if len(set(folds)) < fold_count:
        raise HrvrlError(f"{source}: --folds {fold_count} needs as many patients, but it has {len(set(groups))}")
    group_folds = pd.Series(folds, groups).groupby(level=0).first()
    is_included = cases["split"].isin(["train", "val"]) & cases["status"].isin(STATUSES)
    case_folds = cases["group"].map(group_folds).fillna(1 + cases["group"] % fold_count)
    data = replace(data, cases=cases.assign(fold=case_folds.where(is_included, 0).astype(int)))
    for fold in range(1, fold_count + 1):
        try:
            select_fold(data, fold, seed, source)
        except HrvrlError as error:
            raise HrvrlError(
                f"with --folds {fold_count}, too little is left beside fold {fold}; every class needs two or more "
                f"patients. {error}"
            ) from error
    return data


def select_fold(data: PreparedDataset, fold: int, seed: int, source: Path) -> PreparedDataset:
    """Return `data` with `fold` as its test set, and with a validation set that is held out from the other folds."""
    cases = data.cases.copy()
    cases.loc[cases["split"] == "test", ["status", "reason"]] = "spared", "in the test set, which no fold uses"
    cases["split"] = np.select([cases["fold"] == fold, cases["fold"] > 0], ["test", "train"], "")
    find_classes(cases, source, data.task)
    return hold_out_validation(replace(data, cases=cases), seed, source)
