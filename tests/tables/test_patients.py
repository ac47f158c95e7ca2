import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.patients import PhotoIdentity, fill_patients, identify_photos, parse_photo_name


def list_patients(names, pattern=None):
    return [identity.patient for identity in identify_photos(names, pattern)]


@pytest.mark.parametrize(
    ("name", "patient", "eye"),
    [
        ("train/10_left.jpeg", "10", "left"),
        ("0149_OD_f_1", "0149", "right"),
        ("12_OI.jpg", "12", "left"),
        ("7_LE", "7", "left"),
        ("7-re.PNG", "7", "right"),
        ("3_l2.jpg", "3", "left"),
        ("RET002OD.jpg", "ret002", "right"),
        ("Image_01L.jpg", "image_01", "left"),
        ("left_12.png", "12", "left"),
        ("OS0149_2.png", "0149", "left"),
        ("R012.png", "012", "right"),
        ("right eye P12 (2).jpg", "p12", "right"),
        ("siteA_left_12", "sitea_12", "left"),
        ("P12LeftEye.tif", "p12", "left"),
        ("0149 (OD) 2023-01-05.jpg", "0149", "right"),
        ("12_OD_r1", "12", "right"),
        ("C:\\data\\12_right.HEIC", "12", "right"),
        ("smith_OD.jpg", "", "right"),
        ("p7/left/1.jpg", "", "left"),
    ],
)
def test_eye_token_is_recognized_anywhere_in_a_name(name, patient, eye):
    assert parse_photo_name(name) == PhotoIdentity(patient, eye)


@pytest.mark.parametrize(
    "name",
    [
        *["bright_12", "12_leftover", "copyright2023_1", "12_photos", "flood_3", "color_12", "12_normal", "file_2"],
        *["retake_4", "re_scan_12", "le_mans_24", "12_roi", "12_lésion", "R2_007", "2021R0012", "01_dr", "IDRiD_001"],
        *["000c1434d8d7", "20051020_43808_0100_PP", "21_training", "IMG_0001", "left-handed/12"],
    ],
)
def test_ordinary_words_give_no_patient_and_no_eye(name):
    assert parse_photo_name(f"{name}.jpg") == PhotoIdentity()


def test_counter_after_the_eye_and_site_before_it_are_not_patients():
    assert list_patients([f"{directory}/OD_1.jpg" for directory in ("p7", "p8")]) == ["", ""]
    assert list_patients(["0/left_12.jpg", "1/right_12.jpg"]) == ["12", "12"]
    assert set(list_patients([f"study1_OD_{number:04}" for number in range(60)])) == {""}
    assert set(list_patients([f"0149_OD_{number}" for number in range(60)])) == {"0149"}


@pytest.mark.parametrize(
    ("pattern", "patient"),
    [
        (r"\d+", "0149"),
        (r"^P(\d+)_", "0149"),
        (r"(OD|OS)_(?P<patient>\w+)$", "v2"),
        (r"_(\w\d)\.jpg$", "v2"),
        (r"^(\d+)/", "3"),
        ("none", ""),
    ],
)
def test_pattern_gives_the_patient_and_the_token_still_gives_the_eye(pattern, patient):
    assert parse_photo_name("3/P0149_OD_v2.JPG", pattern) == PhotoIdentity(patient, "right")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(\d+", "not a valid regular expression"),
        (r"(\d+)_(\w+)", r"has 2 groups.*\(\?P<patient>"),
        (r"^(\d+)_", "b.jpg: --patient-pattern .* finds no patient in 'b'"),
        (r"^(\d*)", "b.jpg: --patient-pattern .* finds no patient"),
        ("", "finds no patient"),
    ],
)
def test_invalid_or_unmatched_pattern_is_rejected(pattern, message):
    with pytest.raises(HrvrlError, match=message):
        identify_photos(["1_a.jpg", "b.jpg"], pattern)


def test_pattern_overrides_given_patients_which_override_eye_tokens():
    names = ["1_OD_a", "2_OS_b"]
    assert fill_patients(names, ["", ""]) == ["1", "2"]
    assert fill_patients(names, ["x", ""]) == ["x", ""]
    assert fill_patients(names, ["x", ""], ".$") == ["a", "b"]
