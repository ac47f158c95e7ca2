"""Tables with a column for each eye, tables keyed by patient, and space-separated tables."""

import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.label_table import match_labels
from hrvrl_fast.tables.labels import Columns

EYES = ["7/7_l1.jpg", "7/7_r1.jpg", "8/8_l1.jpg", "8/8_r1.jpg"]


@pytest.fixture
def match_table(tmp_path):
    def write_and_match(text, names=EYES, file_name="labels.csv", known_patients=(), **columns):
        (tmp_path / file_name).write_text(text.replace(";", "\n"))
        return match_labels(names, tmp_path / file_name, Columns(**columns), "photos", known_patients)

    return write_and_match


def get_labels(match):
    return match.select_cells(match.table.labels)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("image,left_grade,right_grade;7_l1,0,;7_r1,,1;8_l1,2,;8_r1,,3", {}),
        ("image,OD,OS,age;7_l1,1,0,50;7_r1,1,0,50;8_l1,3,2,60;8_r1,3,2,60", {"label": "OD,OS"}),
        ("Right-Fundus,Left-Fundus,gradeL,gradeR;7_r1,7_l1,0,1;8_r1,8_l1,2,3", {}),
        ("a,b,x,y;7_l1,7_r1,0,1;8_l1,8_r1,2,3", {"image": "a,b", "label": "x,y"}),
        ("ID,left_grade,right_grade,note;7,0,1,a;8,2,3,b", {}),
        ("patient_id,RE DR,LE DR;8,3,2;007,1,0", {}),
        ("patient,eye,grade;7,L,0;7,Right eye,1;8,OS,2;8,od,3", {}),
    ],
)
def test_each_eye_gets_its_own_label_and_both_get_one_patient(match_table, text, columns):
    match = match_table(text, **columns)
    assert get_labels(match) == ["0", "1", "2", "3"]
    assert match.patients[0] == match.patients[1] != match.patients[2] == match.patients[3]
    assert match.unmatched_rows == []


def test_label_column_of_one_eye_leaves_the_other_eye_unlabelled(match_table):
    for text in ["patient,left_dr,right_dr;7,0,1;8,2,3", "left_img,right_img,left_dr,right_dr;7_l1,7_r1,0,1;8_l1,,2,3"]:
        assert get_labels(match_table(text, label="left_dr")) == ["0", "", "2", ""]


def test_lone_heading_denotes_an_eye_unless_its_token_is_one_letter(match_table):
    for text in ["patient,left_dr;7,0;8,2", "left_img,right_img,left_dr;7_l1,7_r1,0;8_l1,8_r1,2"]:
        assert get_labels(match_table(text)) == ["0", "", "2", ""]
    assert get_labels(match_table("patient,R grade;7,0;8,2")) == ["0", "0", "2", "2"]


def test_photographs_of_one_row_are_one_patient_without_an_id(match_table):
    match = match_table("left,right,grade;a.jpg,b.jpg,0;c.jpg,d.jpg,1", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    assert (get_labels(match), match.patients) == (["0", "0", "1", "1"], ["a.jpg", "a.jpg", "c.jpg", "c.jpg"])


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("grades.csv", ["0", "0", "1", "1"]),
        ("grades_r2.csv", ["0", "0", "1", "1"]),
        ("patient_data_od.csv", ["0", "", "1", ""]),
        ("OS.csv", ["", "0", "", "1"]),
    ],
)
def test_patient_rows_label_the_eye_in_the_table_name(match_table, file_name, expected):
    names = ["RET002OD.jpg", "RET002OS.jpg", "RET010OD.jpg", "RET010OS.jpg"]
    match = match_table("ID,Age,Diagnosis;#002,50,0;#010,60,1;#011,70,1", names, file_name)
    assert (get_labels(match), match.unmatched_rows) == (expected, [2])


def test_patients_come_from_directories_a_pattern_or_the_caller(match_table):
    text = "patient,grade;P1,0;P2,1"
    assert get_labels(match_table(text, ["p2/a.jpg", "p1/a.jpg", "p1/b.jpg"])) == ["1", "0", "0"]
    assert get_labels(match_table(text, ["p2-5.jpg", "p1-5.jpg"], patient_pattern=r"^(p\d)-")) == ["1", "0"]
    assert get_labels(match_table(text, ["a.jpg", "b.jpg"], known_patients=["P2", "P1"])) == ["1", "0"]


@pytest.mark.parametrize(
    ("text", "names", "columns", "message"),
    [
        ("id,grade;0,1;1,0", ["0/a.jpg", "1/b.jpg"], {}, "none of its names"),
        ("id,grade;7,1", ["a7_left.jpg", "b7_left.jpg"], {}, "fits the patients 'a7' and 'b7'"),
        ("patient,left,right;7,0,1", ["7/a.jpg"], {}, "'7/a.jpg' shows no eye"),
        ("patient,left,right;7,0,", ["7/a.jpg"], {}, "shows no eye"),
        ("image,left,right;a,0,1", ["a.jpg"], {}, "shows no eye"),
        ("patient,eye,grade;7,1,0", EYES, {}, "the eye '1' of '7' is not left or right"),
        ("patient,grade;7,0;7,1", EYES, {}, "'7' has two labels"),
        ("image,dr,dme;7_l1,0,1", EYES, {"label": "dr,dme"}, "not one for each eye"),
        ("image,left,right,age;7_l1,0,1,5", EYES, {}, "give the option twice"),
        ("image label patient;7_l1 0 p;7_r1  p", EYES, {}, "line 3: has 2 space-separated cells"),
        ("image label;7 l1 0;7_r1 1;8_l1 1", EYES, {}, "line 2: has more cells"),
    ],
)
def test_ambiguous_table_is_rejected(match_table, text, names, columns, message):
    with pytest.raises(HrvrlError, match=message):
        match_table(text, names, **columns)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 0;b.jpg 1;c.jpg 0",
        "a.jpg,0;b.jpg,1;c.jpg,0",
        "  a.jpg    0 ;  b.jpg    1 ;  c.jpg    0 ",
        'image label;"a.jpg" 0;b 1;c 0;d',
        "Image name,Grade of the photo;a,0;b,1;c,0",
    ],
)
def test_space_separated_and_headerless_tables_lose_no_row(match_table, text):
    assert get_labels(match_table(text, ["a.jpg", "b.jpg", "c.jpg"])) == ["0", "1", "0"]
