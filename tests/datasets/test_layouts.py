from pathlib import Path

import pytest

from hrvrl_fast.datasets.layouts import Dataset, read_cases
from hrvrl_fast.datasets.preparation import find_classes
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.labels import Columns


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(name, *files):
    for file in files:
        Path(name, file).parent.mkdir(parents=True, exist_ok=True)
        Path(name, file).touch()
    return Path(name)


def write_table(name, text):
    Path(name).write_text(text.replace("|", "\n"))
    return Path(name)


def read_rows(*arguments, fields=("image", "split", "label", "status"), **options):
    return sorted(" ".join(row) for row in read_cases(Dataset(*arguments, **options))[list(fields)].to_numpy())


def test_class_directories_give_labels_and_names_or_subdirectories_give_patients():
    photos = create_files(
        "p", "mild/10_left.jpeg", "none/10_right.jpeg", "none/P7/a.png", "none/scans/a.png", "b.png", "none/.DS_Store"
    )
    assert read_rows(photos, fields=("image", "label", "patient", "status")) == [
        "b.png   unlabelled",
        "mild/10_left.jpeg mild 10 ok",
        "none/10_right.jpeg none 10 ok",
        "none/P7/a.png none P7 ok",
        "none/scans/a.png none  ok",
    ]


def test_common_split_directory_names_are_recognized():
    photos = create_files(
        "p", "Training Set/Mild/a.png", "train/Mild/b.png", "valid/mild/a.png", "test_images/a.png", "x/y/a.png"
    )
    assert read_rows(photos) == [
        "Training Set/Mild/a.png train Mild ok",
        "test_images/a.png test  unlabelled",
        "train/Mild/b.png train Mild ok",
        "valid/mild/a.png val Mild ok",
        "x/y/a.png  x unplaced",
    ]


def test_every_photograph_and_labelled_name_has_a_row():
    labels = write_table("l.csv", "id_code,diagnosis|a,2.0|b,|gone,1|007,0")
    assert read_rows(create_files("p", "a.png", "b.png", "c.png", "007.JPG"), labels) == [
        "007.JPG train 0 ok",
        "a.png train 2 ok",
        "b.png train  unlabelled",
        "c.png train  unlabelled",
        "gone train 1 missing",
    ]


def test_split_is_read_from_table_or_directories():
    flat = write_table("flat.csv", "image,label,split|a,0,Train|b,1,validation|c,0,TEST")
    assert read_rows(create_files("p", "a.png", "b.png", "c.png"), flat, fields=["split"]) == ["test", "train", "val"]
    nested = write_table("nested.csv", "image,label|a,0|c,1")
    assert read_rows(create_files("q", "train/a.png", "test/c.png"), nested) == [
        "test/c.png test 1 ok",
        "train/a.png train 0 ok",
    ]
    with pytest.raises(HrvrlError, match="'external' is not train, val or test"):
        read_rows(Path("p"), write_table("odd.csv", "image,label,split|a,0,train|b,1,external"))


def test_the_same_names_in_training_and_test_keep_their_own_labels():
    first, second = (
        write_table("1.csv", "Image name,Grade ,Edema,,|a,0,1,,"),
        write_table("2.csv", "Image name,Grade ,Edema|a,4,0"),
    )
    photos, test, columns = create_files("p", "a.jpg"), create_files("t", "a.jpg"), Columns(label="Grade")
    assert read_rows(photos, first, test, second, columns) == ["a.jpg test 4 ok", "a.jpg train 0 ok"]
    with pytest.raises(HrvrlError, match="--test-labels"):
        read_rows(photos, first, test, None, columns)
    with pytest.raises(HrvrlError, match="one row fits both"):
        read_rows(photos, first, test, first, columns)


def test_training_and_test_may_share_a_directory_or_a_table():
    expected = ["a.png train 0 ok", "b.png test 1 ok"]
    both = create_files("both", "a.png", "b.png")
    assert (
        read_rows(both, write_table("1.csv", "image,label|a,0"), both, write_table("2.csv", "image,label|b,1"))
        == expected
    )
    labels = write_table("all.csv", "image,label|a,0|b,1")
    assert read_rows(create_files("p", "a.png"), labels, create_files("t", "b.png"), labels) == expected


def test_output_directory_inside_dataset_is_ignored():
    photos = create_files("p", "0/a.png", "run/curves.png", "runny/b.png")
    assert read_cases(Dataset(photos), ignore=photos / "run")["label"].tolist() == ["0", "runny"]


def test_classes_sort_as_numbers_and_come_from_training():
    photos = create_files("p", *(f"train/{number}/a.png" for number in range(12)))
    assert find_classes(read_cases(Dataset(photos)), photos) == tuple(map(str, range(12)))
    with pytest.raises(HrvrlError, match="no usable training photograph has its label, 'ten'"):
        find_classes(read_cases(Dataset(create_files("p", "test/ten/a.png"))), photos)


def test_invalid_datasets_raise_with_their_path():
    flat = create_files("flat", "a.png")
    with pytest.raises(HrvrlError, match=r"flat: has no directory for each class.*--labels"):
        read_rows(flat)
    with pytest.raises(HrvrlError, match=r"l\.csv: none of its names"):
        read_rows(flat, write_table("l.csv", "image,label|z,1"))
    with pytest.raises(HrvrlError, match="has test photographs of its own"):
        read_rows(create_files("p", "train/0/a.png", "test/0/a.png"), None, create_files("t", "0/b.png"))
    with pytest.raises(HrvrlError, match="two or more classes, but has only '0'"):
        find_classes(read_cases(Dataset(Path("t"))), Path("t"))
