from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hrvrl_fast.datasets.folds import add_folds, select_fold
from hrvrl_fast.datasets.grouping import find_repeated_identifier
from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.datasets.splits import compute_strata, partition_groups, select_validation_rows
from hrvrl_fast.errors import HrvrlError


def create_dataset(targets, groups, **columns):
    names = [f"{index}.jpg" for index in range(len(targets))]
    cases = pd.DataFrame(
        {"image": names, "path": names, "target": targets, "label": map(str, targets), "group": groups}
    )
    cases = cases.assign(**{"split": "train", "status": "ok", "reason": ""} | columns)
    return PreparedDataset(cases, tuple(map(str, np.unique(targets))), None)


@pytest.mark.parametrize("seed", range(5))
def test_partition_keeps_groups_whole_and_balances_classes(seed):
    rng = np.random.default_rng(seed)
    groups = np.arange(200).repeat(rng.integers(1, 4, 200))
    targets = rng.choice(3, 200, p=[0.75, 0.2, 0.05])[groups]
    folds = partition_groups(targets, groups, 5, seed)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    counts = pd.crosstab(folds, targets)
    assert len(counts) == 5
    assert (counts.max() - counts.min()).max() <= 3  # the largest group


@pytest.mark.parametrize("seed", range(5))
def test_training_keeps_a_positive_and_a_negative_of_every_label(seed):
    rng = np.random.default_rng(seed)
    targets = np.where(rng.random((60, 20)) < 0.3, np.nan, rng.random((60, 20)) < 0.04)
    training = targets[~select_validation_rows(compute_strata(targets, "multilabel"), np.arange(60), seed)]
    assert len(training) < 60
    for value in (0, 1):
        assert (training == value).any(0).tolist() == (targets == value).any(0).tolist()


def test_regression_folds_have_the_same_distribution():
    values = np.random.default_rng(0).lognormal(size=(500, 1))
    folds = partition_groups(compute_strata(values, "regression"), np.arange(500), 5, 0)
    assert np.bincount(folds[values[:, 0] > np.quantile(values, 0.8)]).tolist() == [20] * 5


def test_a_fold_is_apart_from_training_and_validation_and_has_its_rejected_photos():
    index = np.arange(60)
    splits = np.select([index < 40, index < 50], ["train", "val"], "test")
    statuses = np.select([index == 0, index == 2], ["ungradable", "copy"], "ok")
    data = add_folds(create_dataset(index // 2 % 2, index // 2, split=splits, status=statuses), 3, 0, Path("t"))
    tested = []
    for fold in (1, 2, 3):
        selected = select_fold(data, fold, 0, Path("t"))
        groups = [set(selected.get_groups(selected.get_rows(split))) for split in ("train", "val", "test")]
        assert all(groups)
        assert sorted(group for split in groups for group in split) == list(range(25))
        tested += np.flatnonzero(selected.cases["split"] == "test").tolist()
    assert sorted(tested) == [0, 1, *range(3, 50)]
    assert data.cases["fold"][0] == data.cases["fold"][1]


@pytest.mark.parametrize(
    ("targets", "fold_count", "message"),
    [([0, 1] * 4, 9, "needs as many patients, but it has 8"), ([0, 1] * 10 + [2], 2, "its label, '2'")],
)
def test_impossible_folds_are_rejected(targets, fold_count, message):
    with pytest.raises(HrvrlError, match=message):
        add_folds(create_dataset(targets, np.arange(len(targets))), fold_count, 0, Path("t"))


def test_many_distinct_values_do_not_hide_a_repeated_identifier():
    names = [f"{patient:03}_{view}.jpg" for patient in range(10) for view in ("disc", "macula")]
    cases = pd.DataFrame({"image": names, "label": map(str, range(20)), "output_names": [("age",)] * 20})
    assert find_repeated_identifier(cases.assign(status="ok", patient="", patient_source="name"))
