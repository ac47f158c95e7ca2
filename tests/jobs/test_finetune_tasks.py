"""Regression, multilabel and cross-validation runs, on photographs whose tint encodes their label."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

from hrvrl_fast import Screener
from hrvrl_fast.engines import open_engine
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.outputs import finetuning_data, finetuning_run
from hrvrl_fast.spec import ModelSpec
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.training import finetuning
from tests.finetuning_fixtures import write_tinted_photos
from tests.jobs.forced_training import force_trained_weights

pytestmark = pytest.mark.usefixtures("disable_reports")


@pytest.fixture(autouse=True)
def disable_int8(monkeypatch):
    monkeypatch.setattr("hrvrl_fast.jobs.finetune.calibrate_run_int8", lambda *arguments: None)


def read_results(run):
    return json.loads((run / "run.json").read_text())["results"]


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    """A semicolon-separated table of 30 patients with two photographs each, and one unreadable file."""
    photos, path = write_tinted_photos(tmp_path_factory.mktemp("tasks"), 60, 0)
    (photos / "eye_060.jpg").write_bytes(b"not a photograph")
    index = np.arange(61)
    table = pd.DataFrame({"image": [f"eye_{n:03}.jpg" for n in index], "patient": index % 30, "grade": index % 3})
    table["pressure"] = 1000.5 + 200 * table["grade"]
    table["low"] = np.where(index % 7 == 0, "", np.where(table["grade"] == 0, "Yes", "no"))
    table["high"] = (table["grade"] == 2).astype(int)
    table["marked"] = np.where(table["grade"] == 2, "1", "")
    table.to_csv(path, sep=";", decimal=",", index=False)
    return path


@pytest.fixture(scope="module")
def arguments(table_path, classifier_model):
    options = ["--init", classifier_model, "--input-size", 64, "--device", "cpu", "--region-share", 0]
    return ["finetune", table_path.parent / "photos", "--labels", table_path, *options]


def predict_validation(run, table_path):
    table = pd.read_csv(run / "validation" / "predictions.csv").query("status == 'ok'")
    with Screener(run, precision="fp32") as screener:
        return table, list(screener.predict([table_path.parent / "photos" / name for name in table["image"]]))


@pytest.mark.parametrize("options", [["--frozen"], ["--epochs", 1]])
def test_regression_predicts_in_the_units_of_the_labels(cli, arguments, table_path, tmp_path, monkeypatch, options):
    force_trained_weights(monkeypatch)
    result = cli(*arguments, "-o", tmp_path, "--task", "regression", "--label-column", "pressure", *options)
    table, predictions = predict_validation(tmp_path, table_path)
    assert [item.prediction for item in predictions] == pytest.approx(table["prediction"].tolist(), abs=0.5)
    assert r2_score(table["label"], table["prediction"]) > 0.5
    mae = mean_absolute_error(table["label"], table["prediction"])
    assert read_results(tmp_path)["validation"]["mae"]["value"] == pytest.approx(mae)
    assert read_results(tmp_path)["distilled"] == ("--epochs" in options)
    assert "MAE, validation" in result.stdout
    training = pd.read_csv(tmp_path / "data.csv").query("split == 'train' and status == 'ok'")
    spec = ModelSpec.read(tmp_path / "model").classifier
    assert (spec.classes, spec.target_deviation) == (("pressure",), pytest.approx(training["label"].std(ddof=0)))


@pytest.mark.parametrize("has_mixup", [False, True])
def test_multilabel_learns_despite_missing_labels(cli, arguments, table_path, tmp_path, monkeypatch, has_mixup):
    force_trained_weights(monkeypatch)
    (config := tmp_path / "recipe.toml").write_text("epochs = 1\n[augmentation]\nmixing = 0.4\n")
    run, options = tmp_path / "run", ["--config", config, "--tensorboard"] if has_mixup else ["--frozen"]
    cli(*arguments, "-o", run, "--task", "multilabel", "--label-column", "low", "--label-column", "high", *options)
    table, predictions = predict_validation(run, table_path)
    thresholds = ModelSpec.read(run / "model").classifier.thresholds
    assert len(set(thresholds)) == 2
    assert table["label_low"].isna().any()
    for name, threshold in zip(("low", "high"), thresholds, strict=True):
        known = table.dropna(subset=f"label_{name}")
        assert roc_auc_score(known[f"label_{name}"], known[f"p_{name}"]) > 0.8
        assert [item.probabilities[name] for item in predictions] == pytest.approx(list(table[f"p_{name}"]), abs=1e-3)
        assert [name in item.prediction for item in predictions] == list(table[f"p_{name}"] >= threshold)
    assert any(run.rglob("events.out.tfevents*")) == read_results(run)["distilled"] == has_mixup


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--label-column", "pressure", "--class-names", "7=high"], "no class '7'"),
        (["--task", "regression", "--label-column", "low"], "line 3: 'no' is not a number"),
        (["--task", "regression", "--label-column", "pressure", "--refer", 1], "--refer does not apply"),
        (["--task", "multilabel", "--label-column", "marked"], "a blank cell means unknown"),
        (["--task", "multilabel"], "give --label-column for each"),
        (["--label-column", "low", "--label-column", "high"], "--task multilabel"),
    ],
)
def test_invalid_options_are_refused_before_anything_is_written(cli, arguments, tmp_path, options, message):
    assert message in cli(*arguments, "-o", tmp_path / "run", *options, status=1).stderr
    assert not (tmp_path / "run").exists()


def test_cross_validation_resumes_and_predicts_each_photograph_out_of_fold(
    cli, arguments, table_path, tmp_path, monkeypatch
):
    options = ["-o", tmp_path, "--frozen", "--class-names", "0=none,2=severe", "--sensitivity", 0.3, "--refer"]
    train, embed, trained, embedded = finetuning_run.train_classifier, finetuning.compute_embeddings, [], []

    def fail_in_second_fold(run, *arguments):
        trained.append(run.directory.name)
        if len(trained) == 2:
            raise HrvrlError("interrupted")
        train(run, *arguments)

    def record_rows(network, store, rows, *arguments):
        embedded.extend(rows)
        return embed(network, store, rows, *arguments)

    monkeypatch.setattr(finetuning_run, "train_classifier", fail_in_second_fold)
    assert "interrupted" in cli(*arguments, *options, "severe", "--folds", 3, status=1).stderr
    monkeypatch.setattr(finetuning_data, "write_decoded_cache", None)  # nothing is decoded again
    assert "folds was 3" in cli(*arguments, *options, "severe", "--folds", 4, status=1).stderr
    assert "refer was ['2']" in cli(*arguments, *options, "1,2", "--folds", 3, status=1).stderr
    monkeypatch.setattr(finetuning, "compute_embeddings", record_rows)
    result = cli(*arguments, *options, "2", "--folds", 3)
    assert trained == ["fold-1", "fold-2", "fold-2", "fold-3"]
    assert sorted(embedded) == list(range(60))

    table = pd.read_csv(tmp_path / "cross_validation" / "predictions.csv")
    assert table["image"].tolist() == [f"eye_{n:03}.jpg" for n in range(61)]
    assert table["fold"].tolist() == pd.read_csv(tmp_path / "data.csv")["fold"].tolist()
    for fold, rows in table.query("status == 'ok'").groupby("fold"):
        directory = tmp_path / "cross_validation" / f"fold-{fold}"
        used = pd.read_csv(directory / "data.csv").query("split != 'test'")
        assert set(used["patient"]) == set(range(30)) - set(rows["patient"])
        with Screener(directory, precision="fp32") as screener:
            (prediction,) = screener.predict(table_path.parent / "photos" / rows["image"].iloc[0])
        assert prediction.probabilities["1"] == pytest.approx(rows["p_1"].iloc[0], abs=1e-3)
    scored = table.query("status == 'ok'")
    auroc = roc_auc_score(scored["label"], scored[["p_0", "p_1", "p_2"]], multi_class="ovr")
    assert read_results(tmp_path)["cross_validation"]["auroc_macro"]["value"] == pytest.approx(auroc)
    assert f"Macro AUROC, cross-validation: {auroc:.3f}" in result.stdout
    spec = ModelSpec.read(tmp_path / "model").classifier
    assert (spec.display_names, spec.referral.classes) == (("none", "1", "severe"), ("2",))


def test_labels_of_the_held_out_fold_do_not_change_its_model(cli, arguments, tmp_path, monkeypatch):
    """The first fold is trained twice, the second time with other targets for its held-out photographs."""
    train, models = finetuning_run.train_classifier, []

    def train_twice(run, initial, data, options):
        for offset in (0, 500):
            data.values[data.cases["split"] == "test"] += offset
            copy = type(run)(tmp_path / f"offset-{offset}")
            train(copy, initial, data, options)
            models.append([(copy.model_directory / name).read_bytes() for name in ("model.safetensors", "config.json")])
        raise HrvrlError("stopped")

    monkeypatch.setattr(finetuning_run, "train_classifier", train_twice)
    options = ["--task", "regression", "--label-column", "pressure", "--frozen", "--folds", 2]
    assert "stopped" in cli(*arguments, "-o", tmp_path / "run", *options, status=1).stderr
    assert models[0] == models[1]


@pytest.mark.parametrize("options", [["--refer", "1,2"], ["--task", "multilabel", "--label-column", "low,high"]])
def test_a_black_image_is_no_evidence_after_training_on_region_subsets(
    cli, arguments, segmenter_model, tmp_path, options
):
    cli(*arguments, "-o", tmp_path, "--frozen", "--region-share", 0.2, "--segmenter", segmenter_model, *options)
    logits = open_engine(tmp_path, "cpu").run(np.zeros((1, 64, 64, 3), np.uint8)).logits
    uncalibrated = replace(ModelSpec.read(tmp_path / "model").classifier, temperature=1.0)  # validation has 6 patients
    assert compute_outputs(uncalibrated, logits).ravel()[-2:].sum() < 0.1
