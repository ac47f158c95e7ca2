import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.spec import ClassifierSpec, Referral
from hrvrl_fast.tables import reader
from hrvrl_fast.tables.prediction_reader import read_predictions
from hrvrl_fast.tables.predictions import format_prediction_row, get_prediction_columns, write_predictions
from tests.evaluation_cases import simulate_predictions, write_table

SPEC = ClassifierSpec(("none", "=1+1", "<script>"), referral=Referral(("=1+1", "<script>"), 0.25, 0.9))


def test_prediction_rows_contain_the_decision_and_escape_formulas():
    header = "image,status,reason,prediction,refer,p_none,p_=1+1,p_<script>,referral_score,referable_classes"
    assert ",".join(get_prediction_columns(SPEC)) == header + ",quality_score"
    row = format_prediction_row(SPEC, "@a", "ok", "", [0.25, 0.5, 0.25], 0.875)
    assert ",".join(row) == "'@a,ok,,'=1+1,yes,0.25,0.5,0.25,0.75,'=1+1|<script>,0.875"
    assert format_prediction_row(SPEC, "a", "ok", "", [0.75, 0.125, 0.125])[3:5] == ["none", "yes"]
    assert format_prediction_row(SPEC, "a", "ok", "", [0.8, 0.1, 0.1])[4] == "no"
    row = format_prediction_row(SPEC, "a", "ungradable", "dark", None)
    assert ",".join(row) == "a,ungradable,dark,,yes,,,,,'=1+1|<script>,"


def test_display_name_has_its_own_column():
    spec = ClassifierSpec(("0", "1"), display_names=("none", "mild"))
    assert get_prediction_columns(spec)[3:] == ["prediction", "p_0", "p_1", "prediction_name", "quality_score"]
    assert format_prediction_row(spec, "a", "ok", "", [0.25, 0.75])[3:] == ["1", "0.25", "0.75", "mild", ""]
    assert format_prediction_row(spec, "a", "ungradable", "dark", None, 0.125)[3:] == ["", "", "", "", "0.125"]


def test_multilabel_rows_use_the_thresholds_of_their_fold(tmp_path):
    spec = ClassifierSpec(("amd", "myopia"), task="multilabel", thresholds=(0.25, 0.5))
    specs = [spec, replace(spec, thresholds=(0.75, 0.75)), spec]
    outputs, labels = np.array([[0.25, 0.5], [0.25, 0.5], [np.nan] * 2]), np.array([[1, 0], [np.nan, 1], [0, 0]])
    write_predictions(tmp_path / "a.csv", specs, "abc", outputs, labels=labels, folds=[0, 1, 0])
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "image,status,reason,prediction,p_amd,p_myopia,predicted_amd,predicted_myopia,quality_score,"
        "label_amd,label_myopia,fold",
        "a,ok,,amd|myopia,0.25,0.5,yes,yes,,1,0,0",
        "b,ok,,,0.25,0.5,no,no,,,1,1",
        "c,ungradable,,,,,,,,0,0,0",
    ]


def test_regression_rows_have_the_value_and_the_target_name(tmp_path):
    spec, outputs = ClassifierSpec(("refraction",), task="regression"), np.array([[-1.5], [np.nan]])
    write_predictions(tmp_path / "a.csv", spec, "ab", outputs, labels=np.array([-2.25, 1]), eyes=["left", ""])
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "image,status,reason,prediction,target_name,quality_score,label,eye",
        "a,ok,,-1.5,refraction,,-2.25,left",
        "b,ungradable,,,refraction,,1,",
    ]


def test_referable_class_with_the_list_separator_round_trips(tmp_path):
    spec = ClassifierSpec(("a", "b", "a|b"), referral=Referral(("a|b",), 0.5, 0.9))
    assert read_predictions(write_table(tmp_path / "a.csv", None, np.eye(3), spec)).referable == ("a|b",)


@settings(max_examples=60)
@given(
    names=st.lists(st.text("=+-@'\",;aé07", min_size=1, max_size=5), min_size=2, max_size=9, unique=True),
    separator=st.sampled_from(",;\t"),
    point=st.sampled_from(".,"),
    order=st.permutations(range(12)),
    seed=st.integers(0, 99),
)
def test_predictions_round_trip_through_spreadsheet_formats(tmp_path_factory, names, separator, point, order, seed):
    targets, probabilities = simulate_predictions(np.random.default_rng(seed), len(names))
    probabilities[0] = np.nan
    path = write_table(tmp_path_factory.getbasetemp() / "saved.csv", targets, probabilities, SPEC, names)
    with path.open(encoding="utf-8", newline="") as handle:
        rows = [[row[column].replace(".", point) for column in order] for row in csv.reader(handle)]
    with path.open("w", encoding="utf-8-sig", newline="") as handle:
        csv.writer(handle, delimiter=separator).writerows([["Site B"], [], *rows, []])

    actual = read_predictions(path).with_classes(SPEC.classes, "the model")
    rows = [actual.names.index(name) for name in names]
    np.testing.assert_allclose(actual.outputs[rows], probabilities, rtol=1e-8)
    assert actual.referable == SPEC.referral.classes
    assert actual.targets[rows].tolist() == targets.tolist()
    assert actual.referred[rows].tolist() == [True, *(probabilities[1:, 0] <= 0.75)]


def test_table_of_several_blocks_is_read_completely(tmp_path):
    targets, probabilities = simulate_predictions(np.random.default_rng(0), 2 * reader.BLOCK_ROWS + 1, classes=12)
    actual = read_predictions(write_table(tmp_path / "a.csv", targets, probabilities))
    assert actual.classes == tuple(map(str, range(12)))
    assert actual.targets.tolist() == targets.tolist()
    np.testing.assert_allclose(actual.outputs, probabilities, rtol=1e-8)


def test_ungraded_row_is_referred_regardless_of_its_cell(tmp_path):
    (tmp_path / "a.csv").write_text("IMAGE,Status,Refer,P_0,P_1\na,Unreadable,no,0.9,0.1\nb,OK,FALSE,90%,10%\n")
    actual = read_predictions(tmp_path / "a.csv")
    assert actual.referred.tolist() == [True, False]
    np.testing.assert_equal(actual.outputs, [[np.nan, np.nan], [0.9, 0.1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label,p_1\na,1,0.5", "not a predictions table"),
        ("image,p_0,p_1\na,0.5,0.5\nb,2.3,-1.3", "line 3: p_0 is '2.3', not a number from 0 to 1"),
        ("image,p_0,p_1\na,0.5,high", "p_1 is 'high'"),
        ("image,status,p_0,p_1\na,ok,0.5", "p_1 is ''"),
        ("image,p_0,p_1\na,0.5,0.3", "sum to 0.8"),
        ("image,p_0,p_1,p_1\na,0.5,0.25,0.25", "two columns"),
        ("image,p_0,p_1\na,1,0\nb,1,0\na,0,1", "lines 2 and 4: 'a' is listed twice"),
        ("image,p_0,p_1\n,1,0", "name is blank"),
        ("image,status,p_0,p_1\na,fine,1,0", "status is 'fine'"),
        ("image,p_0,p_1,referable_classes\na,1,0,0\nb,1,0,1", "one model's predictions"),
        ("image,p_0,p_1,referable_classes\na,1,0,1|2", "but the classes are"),
        ("image,refer,p_0,p_1\na,,1,0", "not yes or no"),
        ("image,label,p_0,p_1\na,2,1,0", "label '2' of 'a' is not one of the predicted classes"),
        ("image," + ",".join(f"p_{k}" for k in range(101)) + "\na,1" + ",0" * 100, "limit is 100"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_predictions_are_rejected(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(HrvrlError, match=rf"a\.csv.*{message}"):
        read_predictions(tmp_path / "a.csv")
