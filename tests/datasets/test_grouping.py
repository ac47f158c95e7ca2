from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from hrvrl_fast.datasets.grouping import find_repeated_identifier
from hrvrl_fast.tables.patients import identify_photos


def list_patients(names, pattern=None):
    return [identity.patient for identity in identify_photos(names, pattern)]


def find_identifier(names, class_count=2):
    cases = pd.DataFrame({"image": names, "patient": list_patients(names), "status": "ok", "patient_source": "name"})
    return find_repeated_identifier(cases.assign(label=cases.index % class_count))


@pytest.mark.parametrize(
    "templates",
    [
        ["{:04}_macula.jpg", "{:04}_disc.jpg"],
        ["{}_1.png", "{}_2.png", "{}_3.png"],
        ["P{}a", "P{}b"],
        ["site1_{}_a", "site1_{}_b"],
        ["sub-{:02}_ses-01", "sub-{:02}_ses-02"],
        ["{}_20230105_103000", "{}_20240211_091500"],
        ["{}_20230105_OD", "{}_20240211_OD", "{}_20240211_OS"],
        ["patient{}/a.jpg", "patient{}/b.jpg"],
        ["patient{}/OD_1.jpg", "patient{}/OS_1.jpg"],
        ["patient{}/left/1.jpg", "patient{}/right/1.jpg"],
        ["left/{}.jpg", "right/{}.jpg"],
        ["20230105_OD_{:04}", "20240211_OS_{:04}"],
    ],
)
@pytest.mark.parametrize("patient_count", [8, 300])
def test_repeated_identifier_is_found_and_the_suggested_pattern_groups_it(templates, patient_count):
    names = [template.format(patient) for patient in range(patient_count) for template in templates]
    patients = list_patients(names, find_identifier(names).pattern)
    assert pd.factorize(np.array(patients))[0].tolist() == np.arange(patient_count).repeat(len(templates)).tolist()


def test_surname_before_an_eye_is_a_repeated_identifier():
    names = [f"{name}_{eye}" for name in ("ann_lee", "bo_kim", "cy_day", "di_fox") for eye in ("left", "right")]
    assert list_patients(names[:3], find_identifier(names).pattern) == ["ann_lee", "ann_lee", "bo_kim"]


@pytest.mark.parametrize(
    "template",
    [
        "{split}/IDRiD_{half:03}.jpg",
        "{hexadecimal}.png",  # APTOS
        "{time:%Y%m%d}_{serial}_0{digit}00_PP.png",  # MESSIDOR-2
        "IM{index:06}.JPG",
        "{index:02}_{split}.tif",  # DRIVE
        "007-{index:04}-{digit}00.jpg",  # DDR
        "IMG_{index:04}.JPG",
        "{camera}_{half:04}.JPG",
        "10{parity}_{half:04}.JPG",
        "10{parity}CANON/IMG_{half:04}.JPG",
        "{digit}_{index:03}.jpg",  # the class, then a counter
        "{split}/{digit}/image ({index}).jpg",
        "IMG_{time:%Y%m%d_%H%M%S}.jpg",
        "IMG-{time:%Y%m%d}-WA{index:04}.jpg",
        "{time:%Y-%m-%d %H.%M.%S}.jpg",
        "{time:%Y_%m_%d_%H_%M_%S}.jpg",
        "{time:%d-%m-%Y_%H%M}_{index}.jpg",
        "{time:%y%m%d_%H%M%S}.jpg",
        "{time:%Y%m%dT%H%M%S}_{parity}.jpg",
        "{time:%Y-%m-%d}/fundus_{index}.jpg",
        "{time:%Y/%m/%d}/fundus_{index}.jpg",
        "Screenshot {time:%Y-%m-%d at %H.%M.%S}.png",
        "1.2.840.113619.{digit}.{index}.dcm",
        "{half}_{eye}.jpeg",  # EyePACS, ODIR
        "{half}_{eye[0]}{digit}.jpg",  # DeepDRiD
    ],
)
@pytest.mark.parametrize("count", [40, 1500])
def test_counters_timestamps_and_recognized_names_are_not_reported(template, count):
    rng, names = np.random.default_rng(0), []
    for index in range(count):
        half, parity = divmod(index, 2)
        time = datetime(2023, 1, 5, 9) + timedelta(days=index // 6, seconds=97 * (half % 3))
        fields = {"index": index, "half": half, "parity": parity, "time": time, "digit": index % 5}
        fields |= {"split": ("train", "test")[parity], "camera": ("IMG", "DSC")[parity]}
        fields |= {"eye": ("left", "right")[parity], "hexadecimal": rng.bytes(6).hex()}
        names.append(template.format(**fields, serial=rng.integers(36_000, 65_000)))
    assert find_identifier(names, class_count=5) is None


@pytest.mark.parametrize(("directory", "patient_count"), [("deepdrid", 500), ("odir", 300), ("papila", 244)])
def test_real_names_give_the_published_patients(real_data, directory, patient_count):
    table = pd.read_csv(real_data / directory / "labels.csv")
    names = table["image"].tolist()
    assert pd.factorize(np.array(list_patients(names)))[0].tolist() == pd.factorize(table["patient"])[0].tolist()
    assert table["patient"].nunique() == patient_count
    assert find_identifier(names) is None
