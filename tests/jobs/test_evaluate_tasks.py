"""`evaluate` for regression and multilabel tables, and for JSON Lines."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.results import Prediction, create_predictions, get_ungraded_fields
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.spec import ClassifierSpec, Referral
from hrvrl_fast.tables.predictions import write_predictions
from tests.evaluation_cases import list_eye_names, simulate_labels, simulate_predictions

AGE = ClassifierSpec(("age",), task="regression")
DISEASES = ClassifierSpec(("amd", "<b>", "myopia"), task="multilabel", thresholds=(0.2, 0.5, 0.7))
GRADES = ClassifierSpec(("0", "1", "2"), referral=Referral(("1", "2"), 0.6, 0.9))
NAMES = list_eye_names(120)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_regression_is_compared_with_the_mean_and_with_another_model(cli, tmp_path):
    rng = np.random.default_rng(0)
    ages = np.repeat(rng.integers(30, 80, 60), 2).astype(float)
    strong, weak = (ages + rng.normal(2, deviation, 120) for deviation in (4, 12))
    strong[0] = weak[1] = np.nan
    write_predictions(tmp_path / "a.csv", AGE, NAMES, strong[:, None], labels=ages)
    pd.DataFrame({"image": NAMES, "prediction": weak}).to_csv("b.csv", sep=";", decimal=",", index=False)
    pd.DataFrame({"patient": range(1000, 1060), "sex": "f", "Age": ages[::2]}).to_csv("ages.csv", index=False)

    printed = cli("evaluate", "a.csv", "--labels", "ages.csv", "--against", "b.csv", "--by", "sex", "-o", "out").stdout
    result = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert (result["task"], result["counts"]["patients"], result["against"]["shared"]) == ("regression", 60, 118)
    assert result["r2"]["value"] == pytest.approx(metrics.r2_score(ages[1:], strong[1:]))
    assert result["baseline"]["rmse"]["value"] == pytest.approx(ages[1:].std())
    assert result["baseline"]["difference"]["mae"]["high"] < 0
    errors = [metrics.mean_absolute_error(ages[2:], values[2:]) for values in (strong, weak)]
    assert result["against"]["difference"]["mae"]["value"] == pytest.approx(errors[0] - errors[1])
    assert re.search(rf"MAE +{result['mae']['value']:.2f} \(", printed)
    assert "Bland-Altman" in (tmp_path / "out" / "report.html").read_text()
    assert evaluate("a.csv")["mae"] == result["mae"]

    write_predictions(tmp_path / "c.csv", AGE, NAMES, np.full((120, 1), 40.0), labels=ages + 1)
    first, last = evaluate("c.csv")["notes"]
    assert "scored as a regression" in first
    assert "not shown to be lower" in last
    assert "labels differ" in cli("evaluate", "a.csv", "--against", "c.csv", status=1).stderr
    assert "are for classification" in cli("evaluate", "a.csv", "--refer", "age", status=1).stderr


def test_multilabel_uses_the_decisions_of_the_table_and_the_known_labels(cli, tmp_path):
    targets, probabilities = simulate_labels(np.random.default_rng(1), 120)
    probabilities[0], targets[1] = np.nan, np.nan
    write_predictions(tmp_path / "a.csv", DISEASES, NAMES, probabilities, labels=targets)
    columns = dict(zip(DISEASES.classes[::-1], (1 - probabilities).T[::-1], strict=True))
    pd.DataFrame({"image": NAMES} | {f"p_{name}": values for name, values in columns.items()}).to_csv("b.csv")
    labels = pd.DataFrame(targets, NAMES, DISEASES.classes).map({0: "no", 1: "Yes"}.get)
    labels.iloc[:, ::-1].to_csv("l.csv", index_label="image")

    result = evaluate("a.csv", "l.csv", against="b.csv", output="out", by="eye")
    assert result["per_class"] == evaluate("a.csv")["per_class"]
    for index, (name, actual) in enumerate(result["per_class"].items()):
        known = ~np.isnan(targets[:, index] + probabilities[:, index])
        truth, scores = targets[known, index], probabilities[known, index]
        assert (actual["labelled"], actual["cases"]) == (len(truth), truth.sum())
        assert actual["f1"]["value"] == pytest.approx(metrics.f1_score(truth, scores >= DISEASES.thresholds[index]))
        difference = 2 * metrics.roc_auc_score(truth, scores) - 1
        assert result["against"]["per_class"][name]["delong"]["value"] == pytest.approx(difference)
    assert result["notes"][0].startswith("b.csv has no predicted_<label> columns")
    assert "<th>&lt;b&gt;</th>" in (tmp_path / "out" / "report.html").read_text()

    # Probabilities that do not sum to 1 are multilabel if each has its label column.
    assert "Each label, at its threshold" in cli("evaluate", "b.csv", "--labels", "l.csv").stdout
    assert "--task multilabel" in cli("evaluate", "b.csv", status=1).stderr


@pytest.mark.parametrize("spec", [AGE, DISEASES, GRADES], ids=lambda spec: spec.task)
def test_json_lines_give_the_result_of_the_table(tmp_path, spec):
    rng = np.random.default_rng(2)
    is_classification = spec.task == "classification"
    targets, outputs = (
        simulate_predictions(rng, 40) if is_classification else simulate_labels(rng, 40, len(spec.classes))
    )
    names, eyes = [f"={row // 2}-{row % 2}.dcm" for row in range(40)], ["left", "right"] * 20
    results = [Prediction("unreadable", **get_ungraded_fields(spec)), *create_predictions(spec, outputs[1:])]
    lines = [
        result.to_dict() | {"image": name, "eye": eye} for result, name, eye in zip(results, names, eyes, strict=True)
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)) + "\n\n", encoding="utf-8-sig")
    outputs[0] = np.nan
    write_predictions(tmp_path / "p.csv", spec, names, outputs, ["unreadable"] + ["ok"] * 39, eyes=eyes)
    pd.DataFrame(targets, names, ["label"] if is_classification else spec.classes).to_csv("l.csv", index_label="image")

    actual, expected = (pd.json_normalize(evaluate(name, "l.csv", by="eye")) for name in ("p.jsonl", "p.csv"))
    pd.testing.assert_frame_equal(actual.drop(columns="predictions"), expected.drop(columns="predictions"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"image": "a", "prediction": 1}\n{"image"', "line 2: not valid JSON"),
        ("a.jsonl", "[1]", "line 1: expected a JSON object"),
        ("a.jsonl", '{"image": "a", "status": "unreadable"}', "no line for a photograph that was graded"),
        ("a.jsonl", '{"model_hash": "a"}\n{"model_hash": "b"}', "one model's predictions"),
        ("a.csv", "image,prediction,label\na,mild,1", "line 2: 'mild' is not a number"),
        ("a.csv", "image,status,prediction,label\na,ok,,1", "line 2: prediction is ''"),
        ("a.csv", "image,prediction,label\nb,1,1\na,1,60 y", "line 3: '60 y' is not a number"),
        ("a.csv", "image,p_x,predicted_x,label_x\na,0.1,no,2", "line 2: '2' is not 0 or 1"),
        ("a.csv", "image,p_x,predicted_x,label_x\na,0.1,,1", "not yes or no"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(HrvrlError, match=message):
        evaluate(name)
