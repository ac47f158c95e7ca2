import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.label_table import match_labels, read_labels
from hrvrl_fast.tables.label_values import decode_values, encode_values, parse_numbers
from hrvrl_fast.tables.labels import Columns


@pytest.fixture
def match_table(tmp_path):
    def match_text(text, task, names=("a.jpg", "b.jpg"), output_names=(), **columns):
        (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
        return match_labels(names, tmp_path / "labels.csv", Columns(**columns), "photos", (), task, output_names)

    return match_text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["63", "63,5", "", "NA", "1,250"], [63, 63.5, nan, nan, 1.25]),
        (["+1.25", "\N{MINUS SIGN}0.5", "'-2", "1E-3", ".5", "1.250"], [1.25, -0.5, -2, 0.001, 0.5, 1.25]),
        (["1.250", "2.000"], [1.25, 2]),
        (["0,250", "1,125"], [0.25, 1.125]),
    ],
)
def test_numbers_are_parsed_as_users_type_them(cells, expected):
    assert_array_equal(parse_numbers(cells, "table"), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["980", "1,250"], "line 3: '1,250' may mean 1250 or 1.250"),
        (["980,5", "1.250"], "line 3: '1.250' may mean"),
        (["1", "1,250.5"], "not a number"),
        (["63 years", "1"], "line 2: '63 years' is not a number"),
        (["inf", "1"], "not a number"),
        (["1e999", "1"], "above the limit"),
    ],
)
def test_invalid_or_ambiguous_numbers_are_rejected(cells, message):
    with pytest.raises(HrvrlError, match=message):
        parse_numbers(cells, "table", [2, 3])


def test_encoding_is_lossless():
    values = np.random.default_rng(0).normal(size=(50, 3)) * [1e-9, 1, 1e12]
    values[0], values[1, 1], values[2] = nan, nan, [0, -0.0, 10]
    labels = encode_values(values)
    assert (labels[0], labels[2]) == ("", "0|0|10")
    assert_array_equal(decode_values(labels, 3), values)


def test_regression_uses_the_model_s_column_and_the_label_map(match_table):
    text = "image;label;Age;sex\na.jpg;x;63,5;F\nb.jpg;y;999;M\n"
    match = match_table(text, "regression", ["b.jpg", "a.jpg", "c.jpg"], ["age"], label_map="999=")
    assert_array_equal(match.select_values(), [[nan], [63.5], [nan]])
    assert match.select_cells(match.table.get_column("Sex")) == ["M", "F", ""]
    assert match.table.get_column("site") is None


def test_multilabel_detects_flag_columns_only_if_there_are_no_others(match_table):
    match = match_table("image,split,dr,OD pallor\na.jpg,train,Yes,\nb.jpg,val,FALSE,1.0\n", "multilabel")
    assert match.table.output_names == ("dr", "OD pallor")
    assert_array_equal(match.select_values(), [[1, nan], [0, 1]])
    with pytest.raises(HrvrlError, match=r"give --label-column for each.*'dr', 'amd'"):
        match_table("image,age,dr,amd\na.jpg,50,1,0\n", "multilabel")
    with pytest.raises(HrvrlError, match="column 'amd', line 3: '2' is not 0 or 1"):
        match_table("image,dr,amd\na.jpg,1,0\nb.jpg,1,2\n", "multilabel", label="dr,amd")


def test_multilabel_heading_may_contain_a_comma(match_table):
    match = match_table('image,"AMD, wet",dr\na.jpg,1,0\nb.jpg,0,0\n', "multilabel", label="dr,AMD, wet")
    assert match.table.output_names == ("dr", "AMD, wet")


@pytest.mark.parametrize(
    ("label", "expected"),
    [(None, [nan, 0, 1]), ("dr", [nan, nan, 1]), ("dr,G,amd", [1, 0, 1])],
)
def test_multilabel_values_follow_the_model_s_order(match_table, label, expected):
    match = match_table(
        "image,DR,amd,G\na.jpg,1,0,1\n", "multilabel", ["a.jpg"], ["glaucoma", "amd", "dr"], label=label
    )
    assert_array_equal(match.select_values(), [expected])


def test_multilabel_column_that_fits_no_label_is_rejected(match_table):
    with pytest.raises(HrvrlError, match="'G' is not one of the labels"):
        match_table("image,dr,G\na.jpg,1,0\n", "multilabel", output_names=["dr", "amd", "glaucoma"], label="G")


@pytest.mark.parametrize(
    "text",
    [
        "patient,left_amd,right_amd,diabetes\n7,1,0,1\n",
        "Left-Fundus,Right-Fundus,left_amd,right_amd,diabetes\n7_left.jpg,7_right.jpg,1,0,1\n",
    ],
)
def test_multilabel_joins_columns_for_each_eye_with_patient_columns(match_table, text):
    match = match_table(text, "multilabel", ["7_left.jpg", "7_right.jpg"])
    assert match.table.output_names == ("amd", "diabetes")
    assert_array_equal(match.select_values(), [[1, 1], [0, 1]])


def test_repeated_row_must_have_the_same_value(tmp_path):
    (path := tmp_path / "labels.csv").write_text("image,age\na.jpg,63.50\na.jpg,63.5\n")
    assert read_labels(path, task="regression").labels == ["63.5"]
    path.write_text("image,age\na.jpg,63\na.jpg,64\n")
    with pytest.raises(HrvrlError, match="has two labels"):
        read_labels(path, task="regression")


@pytest.mark.parametrize(
    "text", ["patient,left_iop,right_iop\n7,15,21\n", "image,left_iop,right_iop\n7_left.jpg,15,21\n"]
)
def test_a_known_eye_takes_priority_over_the_name(tmp_path, text):
    (path := tmp_path / "labels.csv").write_text(text)
    match = match_labels(["7_left.jpg"], path, Columns(), "photos", task="regression", eyes=["right"])
    assert match.select_values().tolist() == [[21]]


def test_a_table_named_with_one_letter_labels_both_eyes(tmp_path):
    (path := tmp_path / "l.csv").write_text("patient,age\n7,63\n")
    match = match_labels(["7_left.jpg", "7_right.jpg"], path, Columns(), "photos", task="regression")
    assert match.select_values().tolist() == [[63], [63]]
