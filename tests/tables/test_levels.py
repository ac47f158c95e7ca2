from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.spec import ClassifierSpec, Referral
from hrvrl_fast.tables.predictions import write_predictions
from tests.evaluation_cases import list_eye_names, simulate_labels, simulate_predictions, write_table

SPEC = ClassifierSpec(tuple("0123"), referral=Referral(("2", "3"), 0.8, 0.9))
HEALTHY, UNGRADED = [0.7, 0.1, 0.1, 0.1], [np.nan] * 4


@pytest.mark.parametrize(("level", "size"), [("eye", 2), ("patient", 4)])
def test_worst_photograph_gives_the_label_and_the_score(tmp_path, level, size):
    targets, probabilities = simulate_predictions(np.random.default_rng(0), 400, classes=4)
    names = [f"{row // 4}_{'lr'[row // 2 % 2]}{row % 2 + 1}.jpg" for row in range(400)]
    path = write_table(tmp_path / "p.csv", targets, probabilities, SPEC, names)
    result = evaluate(path, against=path, level=level)
    worst, scores = targets.reshape(-1, size).max(1), probabilities[:, 2:].sum(1).reshape(-1, size).max(1)
    tails = probabilities[:, ::-1].cumsum(1).reshape(-1, size, 4).max(1)
    predicted = np.diff(tails, prepend=0)[:, ::-1].argmax(1)
    assert (result["counts"]["scored"], result["counts"]["patients"]) == (400 // size, 100)
    assert result["auroc_referral"]["value"] == pytest.approx(metrics.roc_auc_score(worst >= 2, scores))
    assert result["referral"]["sensitivity"]["value"] == pytest.approx(metrics.recall_score(worst >= 2, scores >= 0.8))
    assert result["confusion"] == metrics.confusion_matrix(worst, predicted, labels=range(4)).tolist()
    assert result["against"]["other"]["auroc_referral"] == result["auroc_referral"]


def test_ungraded_file_refers_its_patient_even_if_the_label_table_omits_it(cli, tmp_path):
    path = write_table(
        tmp_path / "p.csv", None, np.array([HEALTHY, UNGRADED, HEALTHY, HEALTHY]), SPEC, list_eye_names(4)
    )
    (tmp_path / "l.csv").write_text("image,patient,grade\n1000_left,A,0\n1001_left,B,0\n1001_right,B,3\n")
    result = evaluate(path, tmp_path / "l.csv", level="patient")
    assert (result["counts"]["rows"], result["counts"]["ungradable"]) == (2, 1)
    assert (result["referral"]["specificity"]["value"], result["referral"]["missed"]) == (0, 1)
    printed = cli("evaluate", path, "--labels", tmp_path / "l.csv", "--level", "patient").stdout
    assert "2 patients from 4 photographs: 1 scored, 1 ungradable" in printed


def test_eye_column_overrides_the_name_and_an_ungraded_file_of_no_eye_refers_both(tmp_path):
    names, eyes = ["1_left_a", "1_left_b", "2_left", "2_right", "broken"], ["left", "R", "", "", ""]
    outputs, patients = np.array([*[HEALTHY] * 4, UNGRADED]), list("11222")
    path = write_table(tmp_path / "p.csv", [0, 3, 0, 0, 3], outputs, SPEC, names, eyes=eyes, patients=patients)
    result = evaluate(path, level="eye")
    assert [result["counts"][key] for key in ("rows", "scored", "ungradable")] == [4, 2, 2]
    assert result["referral"]["specificity"]["value"] == pytest.approx(1 / 3)

    outputs[-1] = HEALTHY
    with pytest.raises(HrvrlError, match="needs the eye of 'broken'"):
        evaluate(write_table(path, [0, 3, 0, 0, 3], outputs, SPEC, names, patients=patients), level="eye")
    with pytest.raises(HrvrlError, match="needs patients"):
        evaluate(write_table(path, [0, 3, 0, 0, 3], outputs, SPEC), level="patient")


def test_named_classes_need_an_order_only_if_a_patient_has_two_of_them(cli, tmp_path):
    spec, names = ClassifierSpec(("glaucoma", "healthy", "suspect")), list_eye_names(4)
    outputs = np.array([[0, 0.6, 0.4], [0.5, 0.45, 0.05], [0, 1, 0], [0, 0.4, 0.6]])
    path = write_table(tmp_path / "p.csv", [1, 1, 2, 2], outputs, spec, names)
    assert evaluate(path, level="patient")["confusion"] == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]  # of the mean

    write_table(path, [2, 0, 1, 2], outputs, replace(spec, referral=Referral(("glaucoma",), 0.5, 0.9)), names)
    assert "'healthy', 'suspect', and it is not" in cli("evaluate", path, "--level", "patient", status=1).stderr
    result = evaluate(path, level="patient", class_order=["Healthy", "suspect", "glaucoma"])
    assert result["confusion"] == [[0, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert not any("kappa" in note for note in result["notes"])


def test_multilabel_patient_has_the_maximum_over_the_eyes_with_a_known_label(tmp_path):
    targets, probabilities = simulate_labels(np.random.default_rng(1), 200, 1)
    probabilities[0] = np.nan
    spec = ClassifierSpec(("amd",), task="multilabel", thresholds=(0.3,))
    write_predictions(tmp_path / "p.csv", spec, list_eye_names(200), probabilities, labels=targets)
    actual = evaluate(tmp_path / "p.csv", level="patient")["per_class"]["amd"]
    rows = pd.DataFrame({"truth": targets[2:, 0], "score": probabilities[2:, 0], "patient": np.arange(198) // 2})
    truth, scores = rows.dropna().groupby("patient").max().to_numpy().T
    assert actual["labelled"] == len(truth)
    assert actual["auroc"]["value"] == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert actual["precision"]["value"] == pytest.approx(metrics.precision_score(truth, scores >= 0.3))


def test_regression_patient_has_the_mean_of_the_graded_and_labelled_eyes(tmp_path):
    outputs, labels = (
        np.array([50, 60, np.nan, 41, 70, 99, np.nan, np.nan]),
        np.array([52, 54, 9, 40, 73, np.nan, 1, 1]),
    )
    spec = ClassifierSpec(("age",), task="regression")
    write_predictions(tmp_path / "p.csv", spec, list_eye_names(8), outputs[:, None], labels=labels)
    result = evaluate(tmp_path / "p.csv", level="patient")
    assert (result["counts"]["scored"], result["counts"]["ungradable"]) == (3, 1)
    assert result["mae"]["value"] == pytest.approx(2)
