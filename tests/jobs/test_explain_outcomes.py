"""`explain` for the referral score, a label and a predicted value."""

import json

import numpy as np
import pytest

from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Referral
from tests.inference_fixtures import read_rows
from tools.random_weights import create_random_network

CLASSIFIERS = {
    "referral": ClassifierSpec(
        ("0", "1", "2"),
        input_size=128,
        referral=Referral(("1", "2"), 0.001, 0.9),
        display_names=("no", "<b>", "severe"),
    ),
    "label": ClassifierSpec(("myopia", "amd"), input_size=128, task="multilabel", thresholds=(0.999, 0.001)),
    "value": ClassifierSpec(("age",), input_size=128, task="regression", target_deviation=12.0),
}


@pytest.mark.parametrize(
    ("outcome", "name", "column", "sentence"),
    [
        ("referral", "referral", "referral_score", "is referred because its referral score, the probability of &lt;b"),
        ("label", "amd", "p_amd", "which reaches the threshold of"),
        ("value", "age", "prediction", "Predicted age: 5"),
    ],
)
def test_explain_attributes_the_default_outcome(cli, eyes, photos, tmp_path, outcome, name, column, sentence):
    network = create_random_network(ModelSpec("atto", CLASSIFIERS[outcome]))
    network.head.out.bias.data += 55 * (outcome == "value")
    save_model(network, tmp_path / "model")
    (tmp_path / "damaged.png").write_text("damaged")
    options = ["-m", tmp_path / "model", "-o", tmp_path / "out", "--av", eyes / "av", "--deletion", "--no-gate"]
    assert "Deletion test" in cli("explain", *photos[:2], tmp_path / "damaged.png", *options).stdout
    damaged, *rows = sorted(read_rows(tmp_path / "out/explanations.csv"), key=lambda row: row["status"] == "ok")
    assert (damaged["status"], damaged["outcome"], damaged["strength"]) == ("unreadable", "", "")
    for row in rows:
        assert (row["outcome"], row["explained_class"]) == (outcome, name)
        total = sum(float(row[f"shapley_{region}"]) for region in ("artery", "vein", "background"))
        assert float(row["f_0"]) + total == pytest.approx(float(row[column]), rel=1e-6)
    deletion = json.loads((tmp_path / "out/scores.json").read_text())["deletion"]
    assert deletion["map_curve"][0] == pytest.approx(np.mean([float(row[column]) for row in rows]))
    assert deletion["map_area"]["low"] <= deletion["map_area"]["value"] <= deletion["map_area"]["high"]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.count(sentence) == page.count('class="legend') == 2 and "lie in the background" in page
