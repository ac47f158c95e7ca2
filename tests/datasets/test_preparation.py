import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.datasets import duplicates
from hrvrl_fast.datasets.decoded_cache import DecodedCache, write_decoded_cache
from hrvrl_fast.datasets.duplicates import audit_cases, compute_fingerprint, find_duplicates
from hrvrl_fast.datasets.layouts import Dataset, read_cases
from hrvrl_fast.datasets.preparation import prepare_dataset
from hrvrl_fast.datasets.splits import assign_folds, assign_stratified_positions, select_validation_rows
from hrvrl_fast.errors import HrvrlError, UngradableError
from hrvrl_fast.tables.labels import Columns
from tools.synthetic import draw_fundus, save_image


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 25)), min_size=1, max_size=60), st.integers(0, 9))
def test_groups_stay_in_one_split_and_training_has_every_class(rows, seed):
    targets, groups = np.array(rows).T
    is_validation, fold = select_validation_rows(targets, groups, seed), assign_folds(targets, groups, 5, seed)
    assert not set(groups[is_validation]) & set(groups[~is_validation])
    assert set(targets[~is_validation]) == set(targets[fold < 0]) == set(targets)
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))


def test_intervals_are_stratified_and_depend_on_seed():
    targets = np.repeat([0, 1, 2], [700, 40, 260])
    groups = np.arange(1000) // 2
    is_validation = select_validation_rows(targets, groups, 0)
    assert np.bincount(targets[is_validation]).tolist() == [140, 8, 52]
    assert np.bincount(targets[assign_stratified_positions(targets, groups, 0) < 0.1]).tolist() == [70, 4, 26]
    assert (is_validation != select_validation_rows(targets, groups, 1)).any()


def test_copy_detection_is_invariant_to_size_exposure_and_encoding(tmp_path, monkeypatch):
    photos = [draw_fundus(seed)[0] for seed in range(6)]
    smaller = cv2.resize(photos[0], None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA)
    sources = [*photos, save_image(tmp_path / "copy.jpg", (smaller * 0.8).astype(np.uint8))]
    framed = [load_framed(source, "disc", 512).pixels for source in sources]
    framed.append(np.roll(framed[1], 2, axis=1))  # a retake
    monkeypatch.setattr(duplicates, "BLOCK_SIZE", 3)
    copies, eyes = find_duplicates(np.stack([compute_fingerprint(pixels) for pixels in framed]))
    assert pd.factorize(copies)[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 6]
    assert pd.factorize(eyes)[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]


def audit_rows(*rows):
    """Each row is a split, a label, a patient and an id that copies share."""
    cases = pd.DataFrame([row.split(",") for row in rows], columns=["split", "label", "patient", "image_id"])
    cases = cases.assign(image=[f"p{row}" for row in cases.index], status="ok", reason="")
    return audit_cases(cases, np.eye(10, dtype=np.float32)[cases["image_id"].astype(int)])


@pytest.mark.parametrize(
    ("rows", "statuses"),
    [
        (["train,0,,0", "train,0,,0", "train,0,,1"], "ok copy ok"),
        (["train,0,,0", "train,0,,0", "train,1,,0"], "conflict conflict conflict"),
        (["train,0,,0", "val,0,,0", "test,1,,0"], "leak leak ok"),
        (["train,0,A,0", "val,1,A,1", "train,0,B,2"], "leak ok ok"),
        (["train,0,A,0", "train,0,A,1", "test,0,B,1"], "leak leak ok"),
        (["test,0,,0", "test,1,,0"], "ok ok"),
    ],
)
def test_audit_excludes_leaks_copies_and_conflicts(rows, statuses):
    assert " ".join(audit_rows(*rows)["status"]) == statuses


def test_a_conflict_in_the_test_set_is_reported():
    assert audit_rows("test,0,,0", "test,1,,0")["reason"][0] == "its copy p1 is labelled 1, not 0"


def test_cache_decodes_once_and_records_rejected_rows(tmp_path):
    images, calls = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8), []

    def decode(row):
        calls.append(row)
        if row == 3:
            raise UngradableError("too dark")
        return images[row]

    write_decoded_cache(tmp_path / "store", [1, 3, 8], (64, 64, 3), decode)
    store = DecodedCache.open(tmp_path / "store")
    assert np.array_equal([store.read(8), store.read(1)], images[[8, 1]])
    assert (sorted(calls), store.rejected_rows) == ([1, 3, 8], {3: ("ungradable", "too dark")})
    assert store.load_fingerprints(9).any(1).nonzero()[0].tolist() == [1, 8]


def test_cache_larger_than_free_space_is_rejected_before_decoding(tmp_path):
    with pytest.raises(HrvrlError, match="larger disk"):
        write_decoded_cache(tmp_path / "store", [0], (shutil.disk_usage(tmp_path).total, 1, 3), None)
    assert not list(tmp_path.iterdir())


def test_known_idrid_duplicates_are_detected(real_data, tmp_path):
    root = real_data / "idrid" / "grading"
    columns = Columns(label="Retinopathy grade")
    cases = read_cases(Dataset(root / "train", root / "train.csv", root / "test", root / "test.csv", columns))
    numbers = cases["image"].str[6:9].astype(int)
    pairs = [21, 391, 28, 327, 45, 333, 73, 375, 79, 279, 118, 64, 13, 397]  # the last two are retakes
    cases = cases[numbers.isin(pairs) | (numbers < 13)].reset_index(drop=True)
    rows = list(cases.index)
    write_decoded_cache(
        tmp_path / "store", rows, (512, 512, 3), lambda row: load_framed(cases["path"][row], "disc", 512)[0]
    )
    cases["label"] = cases["label"].where(cases["split"] == "train", "3")
    actual = (
        prepare_dataset(cases, DecodedCache.open(tmp_path / "store"), 0, root)
        .cases.query("split != 'test'")
        .set_index("image")
    )
    assert actual["status"].value_counts().drop("ok").to_dict() == {"conflict": 4, "copy": 3, "leak": 1}
    assert actual["group"]["IDRiD_013.jpg"] == actual["group"]["IDRiD_397.jpg"]
