"""Labels that do not fit a model's classes, and `--label-map`, through every command that reads labels."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hrvrl_fast.data.photos import PhotoFile
from hrvrl_fast.datasets.layouts import Dataset, read_cases
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.outputs.explanations import read_photo_labels
from hrvrl_fast.spec import RUN_FILE, ClassifierSpec, ModelSpec, Referral
from hrvrl_fast.stats.referral import decide_referral
from hrvrl_fast.tables.label_map import (
    apply_label_map,
    assign_classes,
    check_categorical,
    check_label_scale,
    parse_class_names,
    resolve_display_names,
)
from hrvrl_fast.tables.labels import Columns, resolve_class_names
from tests.evaluation_cases import simulate_predictions, write_table

GRADES = ("0", "1", "2", "3", "4")
SPEC = ClassifierSpec(GRADES, referral=Referral(("2", "3", "4"), 0.5, 0.9))
TARGETS, PROBABILITIES = simulate_predictions(np.random.default_rng(0), 1000, classes=5, signal=2)
REFERABLE_AUROC = roc_auc_score(TARGETS >= 2, PROBABILITIES[:, 2:].sum(1))


@pytest.fixture(autouse=True)
def enter_directory_with_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(Path("p.csv"), None, PROBABILITIES, SPEC)
    ModelSpec("atto", SPEC).write(Path("model"))


def write_labels(labels, name="l.csv"):
    Path(name).write_text("image,label\n" + "".join(f"eye{row:05},{label}\n" for row, label in enumerate(labels)))
    return Path(name)


def test_binary_labels_are_rejected_with_a_map_that_gives_the_true_auroc(cli):
    arguments = ["p.csv", "--labels", write_labels((TARGETS >= 2).astype(int))]
    assert "another scale" in cli("calibrate", "model", *arguments, "-o", "new", status=1).stderr
    label_map = re.search(r"--label-map (\S+)\.", cli("evaluate", *arguments, status=1).stderr)[1]
    assert label_map == "0=0+1,1=2+3+4"
    result = json.loads(cli("evaluate", *arguments, "--label-map", label_map, "--against", "p.csv", "--json").stdout)
    assert result["classes"] == ["0+1", "2+3+4"]
    for estimate in (result["auroc_referral"], result["auroc_macro"], result["against"]["other"]["auroc_referral"]):
        assert estimate["value"] == pytest.approx(REFERABLE_AUROC)
    assert result["referral"]["sensitivity"]["value"] == np.mean(PROBABILITIES[TARGETS >= 2, 2:].sum(1) >= 0.5)

    result = json.loads(cli("evaluate", *arguments, "--label-map", "0=0,1=2", "--json").stdout)
    assert result["auroc_referral"]["value"] == pytest.approx(REFERABLE_AUROC)
    assert "join them with +" in " ".join(result["notes"])


def test_calibration_on_binary_labels_matches_calibration_on_grades(cli):
    binary = write_labels(np.where(TARGETS >= 2, "yes", "no"), "binary.csv")
    printed = cli(
        "calibrate", "model", "p.csv", "--labels", binary, "--label-map", "No=0+1,Yes=2+3+4", "-o", "a"
    ).stdout
    cli("calibrate", "model", "p.csv", "--labels", write_labels(TARGETS), "-o", "b")
    actual, expected = (ModelSpec.read(Path(name)).classifier for name in "ab")
    assert actual.temperature == pytest.approx(1, abs=0.1)
    assert actual.referral.classes == ("2", "3", "4")
    assert actual.referral.threshold == pytest.approx(expected.referral.threshold, abs=0.03)
    referred = decide_referral(PROBABILITIES, GRADES, actual.referral)
    assert referred[TARGETS >= 2].mean() > 0.9
    assert np.mean(~referred[TARGETS < 2]) == pytest.approx(expected.referral.evidence["specificity"], abs=0.01)
    assert float(re.search(r"Referable AUROC.*: ([\d.]+)\.", printed)[1]) == pytest.approx(REFERABLE_AUROC, abs=2e-3)


def test_label_that_spans_the_referral_boundary_leaves_the_referral_unscored(cli):
    arguments = ["p.csv", "--labels", write_labels(np.array(["0", "NPDR", "NPDR", "NPDR", "PDR"])[TARGETS])]
    assert "--label-map FROM=TO" in cli("evaluate", *arguments, status=1).stderr
    arguments += ["--label-map", "NPDR=1+2+3,PDR=4"]
    result = json.loads(cli("evaluate", *arguments, "--json").stdout)
    expected = roc_auc_score(np.isin(TARGETS, [1, 2, 3]), PROBABILITIES[:, 1:4].sum(1))
    assert result["per_class"]["1+2+3"]["auroc"]["value"] == pytest.approx(expected)
    assert (result["auroc_referral"]["value"], "sensitivity" in result["referral"]) == (None, False)
    assert "only some are referable" in result["notes"][0]
    assert "only some are referable" in cli("calibrate", "model", *arguments, "-o", "new", status=1).stderr
    result = json.loads(cli("evaluate", *arguments, "--refer", "1,2,3,4", "--json").stdout)
    assert result["auroc_referral"]["value"] == pytest.approx(roc_auc_score(TARGETS > 0, 1 - PROBABILITIES[:, 0]))


@pytest.mark.parametrize(
    ("labels", "label_map", "is_accepted"),
    [
        ("01", None, False),
        ("12", None, False),
        ("1", None, False),
        ("0123", None, False),
        ("01", "U=", False),
        ("01", "1=1", True),
        ("0123", "0=0,1=1,2=2,3=3", True),
        ("0", None, True),
        ("023", None, True),
        ("04", None, True),
        ("23", None, True),
    ],
)
def test_only_labels_that_could_be_a_coarser_scale_need_confirmation(labels, label_map, is_accepted):
    if is_accepted:
        assert check_label_scale(labels, GRADES, label_map, "l.csv") is None
    else:
        with pytest.raises(HrvrlError, match="another scale"):
            check_label_scale(labels, GRADES, label_map, "l.csv")


def test_scale_is_judged_on_the_whole_label_table_and_a_run_table_is_trusted(cli):
    write_table(Path("few.csv"), None, PROBABILITIES[:2], SPEC)
    assert "2 scored" in cli("evaluate", "few.csv", "--labels", write_labels([0, 1, 4])).stdout
    path = write_table(Path("run/validation/predictions.csv"), [0, 1], PROBABILITIES[:2], SPEC)
    assert "another scale" in cli("evaluate", path, status=1).stderr
    Path("run", RUN_FILE).write_text("{}")
    assert cli("evaluate", path.absolute()).stdout.startswith("validation/predictions.csv: 2 rows: 2 scored")


def test_label_map_replaces_each_label_once_in_any_spelling(caplog):
    label_map = '1.0=2, 2=1, "mild, treated=1", >=3=2, u=, typo=0'
    assert apply_label_map(["1", "2", "Mild, treated", ">=3", "U", "0"], label_map) == ["2", "1", "1", "2", "", "0"]
    assert "no row has the label 'typo'" in caplog.text


@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        ("0=0,1=2,3,4", "'3' is not FROM=TO"),
        ("1=2,1=3", "both '2' and '3'"),
        ("1=7", "'7' of 'eye00001.jpg' is not one of"),
        ("0=0+1,1=1+2", "both cover class '1'"),
        ("0=0+1", "both cover class '1'"),
        ("0=0+1+2+3+4,1=", "covers every class"),
    ],
)
def test_invalid_label_map_is_rejected(cli, label_map, message):
    assert (
        message in cli("evaluate", "p.csv", "--labels", write_labels([0, 1]), "--label-map", label_map, status=1).stderr
    )


@pytest.mark.parametrize(
    "labels", [range(45, 80), range(80), [f"0,{n}" for n in range(1, 10)], [10, 20, 35, 43, 47, 53]]
)
def test_measurement_is_rejected_unless_confirmed(labels):
    labels = list(map(str, labels))
    with pytest.raises(HrvrlError, match="looks like a measurement"):
        check_categorical([*labels, "unknown"], None, "l.csv")
    check_categorical(labels, f'"{labels[-1]}={labels[-1]}"', "l.csv")
    check_categorical(map(str, range(12)), None, "l.csv")


def test_training_cases_are_mapped_and_checked(cli):
    for directory in ("photos", "test"):
        Path(directory).mkdir()
        for row in range(35):
            Path(directory, f"eye{row:05}.jpg").touch()
    ages = write_labels(range(45, 80), "ages.csv")
    for command in (["finetune"], ["study", "label-efficiency"]):
        assert "35 different numbers" in cli(*command, "photos", "--labels", ages, "-o", "run", status=1).stderr
    grades, binary = write_labels([0, 1, 2, 3, 4] * 7), write_labels([0, 1] * 17, "binary.csv")
    with pytest.raises(HrvrlError, match=r"binary\.csv.*another scale"):
        read_cases(Dataset("photos", grades, "test", binary))
    cases = read_cases(Dataset("photos", grades, columns=Columns(label_map="0=no,1=,2=yes,3=yes,4=yes")))
    assert cases["label"].tolist() == ["no", "", "yes", "yes", "yes"] * 7
    assert cases["status"].tolist() == ["ok", "unlabelled", "ok", "ok", "ok"] * 7


def test_explain_groups_by_mapped_labels_and_rejects_another_scale():
    photos, path = [PhotoFile(Path(name), name) for name in ("eye00000.jpg", "eye00001.jpg")], write_labels([0, 1])
    with pytest.raises(HrvrlError, match="another scale"):
        read_photo_labels(path, photos, None, SPEC)
    assert read_photo_labels(path, photos, Columns(label_map="0=healthy,1=2+3+4"), SPEC) == ["healthy", "2+3+4"]


def test_display_names_denote_their_classes():
    classes = ("0", "1", "2")
    names = resolve_display_names(parse_class_names('0=none, "2.0=severe, or worse"'), classes)
    assert names == ("none", "1", "severe, or worse")
    assert resolve_class_names(["None", "1", "severe, or worse"], classes, names) == classes
    assert assign_classes(["none", "1+severe, or worse"], ["a", "b"], classes, "t", names)[0].tolist() == [0, 1]
    check_label_scale(["none", "1"], classes, None, "t", display_names=names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("none,mild", "is not CLASS=NAME"),
        ("0=a,0=b", "named both"),
        ("7=a", "no class '7'"),
        ("0=mild,1=Mild", "would denote both"),
        ("0=1,1=0", "would denote both"),
    ],
)
def test_ambiguous_display_names_are_rejected(text, message):
    with pytest.raises(HrvrlError, match=message):
        resolve_display_names(parse_class_names(text), ("0", "1"))
