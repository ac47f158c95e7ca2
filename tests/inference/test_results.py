import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

from hrvrl_fast import Prediction, Screener, Segmenter
from hrvrl_fast.inference.results import create_prediction
from hrvrl_fast.spec import RUN_FILE, ClassifierSpec, Referral
from tests.inference_fixtures import with_settings


def round_trip(result):
    values = result.to_dict()
    assert json.loads(json.dumps(values, allow_nan=False, ensure_ascii=False).encode()) == values
    return values


def test_classification_has_its_referral_score_and_display_name():
    referral, logits = Referral(("1", "2"), 0.5, 0.9), np.array([0.5, 0.0, 0.25], np.float32)
    spec = ClassifierSpec(("0", "1", "2"), temperature=2, referral=referral, display_names=("none", "mild", "severe"))
    values, expected = round_trip(create_prediction(spec, logits)), softmax(logits.astype(float) / 2)
    assert values["probabilities"] == pytest.approx(dict(zip("012", expected, strict=True)))
    assert values["referral_score"] == pytest.approx(expected[1:].sum())
    assert (values["prediction"], values["prediction_name"], values["refer"]) == ("0", "none", True)
    assert (values["referral_threshold"], values["referable_classes"]) == (0.5, ["1", "2"])


def test_multilabel_applies_each_labels_threshold():
    spec = ClassifierSpec(("a", "b", "c"), task="multilabel", temperature=2, thresholds=(0.2, 0.9, 0.5))
    result = create_prediction(spec, np.array([-1.0, 3.0, 0.5]))
    assert result.prediction == ("a", "c") and result.refer is None
    np.testing.assert_allclose(result.outputs, expit([-0.5, 1.5, 0.25]))
    assert round_trip(create_prediction(spec, np.full(3, -9.0)))["prediction"] == []


def test_regression_gives_its_value():
    result = create_prediction(ClassifierSpec(("age",), task="regression"), np.array([-61.5], np.float32))
    assert (result.prediction, result.outputs, result.target_name, result.probabilities) == (-61.5, [-61.5], "age", {})


@pytest.mark.skipif(os.name != "posix", reason="needs a file name that is not UTF-8")
def test_to_dict_is_strict_json_without_absolute_paths():
    path = Path("/home/jane doe/caf\udce9.jpg")
    result = Prediction("unreadable", f"cannot read {path}", path, referral_score=float("nan"))
    values = round_trip(replace(result, quality_score=np.float32(0.5)))
    assert (values["image"], values["referral_score"], values["quality_score"]) == ("caf\\xe9.jpg", None, 0.5)
    assert "jane" not in str(values)
    assert replace(result, path=Path("site/eye.jpg")).to_dict()["image"] == "site/eye.jpg"


def test_every_result_has_the_same_keys_whatever_its_status(screener, segmenter_model, photos):
    for method in screener.predict, screener.embed, screener.explain, Segmenter(segmenter_model).segment:
        graded, unreadable = map(round_trip, method([photos[0], b"not an image"]))
        assert list(graded) == list(unreadable)
        assert (graded["image"], unreadable["image"]) == (photos[0].name, None)
        assert 0 <= graded["quality_score"] <= 1 and unreadable["quality_score"] is None
        assert graded["model_hash"] == unreadable["model_hash"] and len(graded["model_hash"]) == 64
    (result,) = screener.embed(photos[0])
    np.testing.assert_array_equal(np.array(result.to_dict()["embedding"], np.float32), result.embedding)


def test_model_hash_follows_weights_and_calibration_but_not_the_path(screener, model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "study-7/model")
    (tmp_path / "study-7" / RUN_FILE).write_text("{}")
    monkeypatch.chdir(tmp_path / "study-7")
    copy = Screener(".", gate=False)
    assert (copy.model_name, copy.model_hash) == ("study-7", screener.model_hash)
    others = [
        with_settings(model, tmp_path / "temperature", temperature=1.8),
        with_settings(model, tmp_path / "threshold", referral=Referral(("2",), 0.5, 0.9)),
        with_settings(model, tmp_path / "weights"),
    ]
    weights = others[-1] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert len({screener.model_hash, *(Screener(other, gate=False).model_hash for other in others)}) == 4
