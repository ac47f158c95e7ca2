import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from hrvrl_fast import Screener
from hrvrl_fast.engines import open_engine
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.spec import ModelSpec
from hrvrl_fast.stats.calibration import softmax
from hrvrl_fast.training.classification import ClassificationTask
from tests.jobs.forced_training import force_trained_weights

COLUMNS = ["p_0", "p_1", "p_2"]


def read_results(run):
    return json.loads((run / "run.json").read_text())["results"]


def read_losses(run, phase="tuning"):
    rows = map(json.loads, (run / phase / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "rate" in row]


@pytest.fixture(scope="module")
def frozen_run(cli, finetune_arguments, tmp_path_factory):
    run = tmp_path_factory.mktemp("frozen") / "run"
    return run, cli("finetune", *finetune_arguments, "-o", run, "--frozen", "--refer", "1,2.0", "--sensitivity", 0.5)


def test_a_frozen_run_learns_and_leaves_the_encoder_unchanged(frozen_run, classifier_model):
    run, _ = frozen_run
    table = pd.read_csv(run / "test" / "predictions.csv").query("status == 'ok'")
    auroc = roc_auc_score(table["label"], table[COLUMNS], multi_class="ovr")
    assert read_results(run)["test"]["auroc_macro"]["value"] == pytest.approx(auroc)
    assert auroc > 0.8
    before, after = (load_model(directory).encoder.state_dict() for directory in (classifier_model, run / "model"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all((run / name / "report.html").is_file() for name in ("validation", "test"))
    assert not (run / "scratch").exists()


def test_referable_auroc_is_printed_before_the_macro_auroc(frozen_run):
    run, result = frozen_run
    auroc = read_results(run)["test"]["auroc_referral"]["value"]
    assert result.stdout.index(f"Referable AUROC, test: {auroc:.3f}") < result.stdout.index("Macro AUROC, test")


def test_every_excluded_photo_is_reported(frozen_run):
    run, result = frozen_run
    manifest = pd.read_csv(run / "data.csv").query("status != 'ok'")
    assert dict(zip(manifest["image"], manifest["status"], strict=True)) == {
        "'=stray.jpg": "unlabelled",
        "eye_000.jpg": "copy",
        "broken.jpg": "unreadable",
        "disputed.jpg": "conflict",
        "eye_001.jpg": "conflict",
        "leaked.jpg": "leak",
        "absent": "missing",
        "blank.png": "ungradable",
    }
    assert all(f"left out as {status}" in result.stderr for status in manifest["status"])
    blank = pd.read_csv(run / "test" / "predictions.csv").set_index("image").loc["blank.png"]
    assert (blank["status"], blank["refer"]) == ("ungradable", "yes")


def test_the_model_is_calibrated_on_validation_only(frozen_run):
    run, _ = frozen_run
    spec, table = ModelSpec.read(run / "model").classifier, pd.read_csv(run / "validation" / "predictions.csv")
    assert spec.temperature != 1
    assert (spec.referral.classes, spec.referral.evidence["referable"]) == (("1", "2"), (table["label"] > 0).sum())


def test_a_finished_run_is_not_replaced(cli, finetune_arguments, frozen_run):
    assert "finished" in cli("finetune", *finetune_arguments, "-o", frozen_run[0], "--frozen", status=1).stderr


@pytest.mark.parametrize(
    ("extra_arguments", "status", "message"),
    [
        (["--refer", "1,7"], 1, "no class '7'"),
        (["--sensitivity", 0.9], 2, "needs --refer"),
        (["--frozen", "--epochs", 3], 2, "takes no --epochs"),
        (["--input-size", 100], 2, "multiple of 16"),
        (["--size", "tiny"], 1, "is of size atto"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(
    cli, finetune_arguments, tmp_path, extra_arguments, status, message
):
    assert (
        message in cli("finetune", *finetune_arguments, "-o", tmp_path / "run", *extra_arguments, status=status).stderr
    )
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def tuning_arguments(finetune_arguments):
    return ["finetune", *finetune_arguments, "--epochs", 3]


@pytest.fixture(scope="module")
def tuned_run(cli, tuning_arguments, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned") / "run"
    with pytest.MonkeyPatch.context() as patch:
        force_trained_weights(patch)
        cli(*tuning_arguments, "-o", run)
    return run


def test_tuning_updates_the_later_stages_and_predict_reproduces_its_table(
    tuned_run, dataset_arguments, classifier_model
):
    before, after = (
        load_model(directory).encoder.state_dict() for directory in (classifier_model, tuned_run / "model")
    )
    for name in before:
        assert torch.equal(before[name], after[name]) == name.startswith(("stem", "stages.0")), name
    assert read_results(tuned_run)["test"]["auroc_macro"]["value"] > 0.8
    assert (tuned_run / "curves.png").is_file()
    table = pd.read_csv(tuned_run / "test" / "predictions.csv").query("status == 'ok'")
    predictions = Screener(tuned_run, precision="fp32").predict(
        [dataset_arguments[4] / name for name in table["image"]]
    )
    assert [list(result.probabilities.values()) for result in predictions] == pytest.approx(
        table[COLUMNS].to_numpy(), abs=1e-3
    )


@pytest.mark.parametrize(("label_map", "is_same_task"), [([], True), (["--label-map", "0=2,1=1,2=0"], False)])
def test_a_distilled_initial_model_provides_the_maps_for_its_own_task_only(
    cli, finetune_arguments, tuned_run, tmp_path, disable_reports, label_map, is_same_task
):
    arguments = [*finetune_arguments, "--init", tuned_run, "--epochs", 1, *label_map]
    assert ("provides the target maps" in cli("finetune", *arguments, "-o", tmp_path).stderr) == is_same_task


def test_a_stopped_run_resumes_to_the_same_model(
    cli, tuning_arguments, tuned_run, tmp_path, monkeypatch, disable_reports
):
    """It is stopped once in tuning, and once in distillation."""
    update_averages = ClassificationTask.update_averages

    def send_sigterm(task, step):
        update_averages(task, step)
        if step == 6:
            signal.raise_signal(signal.SIGTERM)

    force_trained_weights(monkeypatch)
    monkeypatch.setattr(ClassificationTask, "update_averages", send_sigterm)
    assert "stopped at step 7" in cli(*tuning_arguments, "-o", tmp_path, status=1).stderr
    assert "seed was 0" in cli(*tuning_arguments, "-o", tmp_path, "--seed", 1, status=1).stderr
    monkeypatch.setattr("hrvrl_fast.outputs.finetuning_data.load_framed", None)  # nothing is decoded again
    assert "distilling: stopped at step 7" in cli(*tuning_arguments, "-o", tmp_path, status=1).stderr
    cli(*tuning_arguments, "-o", tmp_path)
    for name in ("model/model.safetensors", "model/config.json", "test/predictions.csv"):
        assert (tmp_path / name).read_bytes() == (tuned_run / name).read_bytes()


def test_diverged_tuning_falls_back_to_the_probe(cli, finetune_arguments, frozen_run, tmp_path, disable_reports):
    assert "No epoch" in cli("finetune", *finetune_arguments, "-o", tmp_path, "--epochs", 1, "--rate", 0.5).stderr
    actual, expected = (pd.read_csv(run / "test" / "predictions.csv")[COLUMNS] for run in (tmp_path, frozen_run[0]))
    pd.testing.assert_frame_equal(actual, expected)


def test_region_subsets_teach_the_class_prior_for_a_black_image(
    cli, finetune_arguments, tuned_run, segmenter_model, tmp_path, disable_reports
):
    regions = ["--region-share", 0.3, "--segmenter", segmenter_model]
    cli("finetune", *finetune_arguments, "-o", tmp_path, "--epochs", 1, "--no-distil", *regions)
    black = np.zeros((1, 64, 64, 3), np.uint8)
    with_regions, without_regions = (
        softmax(open_engine(run, "cpu").run(black).logits) for run in (tmp_path, tuned_run)
    )
    assert with_regions.max() < 0.5
    assert without_regions.min() < 0.01 < with_regions.min()
    assert read_results(tmp_path)["test"]["auroc_macro"]["value"] > 0.8


def test_two_processes_train_as_one_does_and_write_each_row_once(tuning_arguments, tuned_run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node=2",
        "-m",
        "tests.jobs.forced_training",
        *map(str, tuning_arguments),
        "-o",
        tmp_path,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment, timeout=900)
    expected, actual = (pd.read_csv(run / "test" / "predictions.csv") for run in (tuned_run, tmp_path))
    assert expected["image"].tolist() == actual["image"].tolist()
    for phase in ("tuning", "distilling"):
        assert read_losses(tmp_path, phase) == pytest.approx(read_losses(tuned_run, phase), rel=0.02)
    assert read_results(tmp_path)["test"]["auroc_macro"]["value"] > 0.8


def test_the_papers_recipe_accepts_a_last_batch_of_one_and_a_validation_set_of_one_class(
    cli, dataset_arguments, tmp_path, disable_reports
):
    for index in range(3, 10):
        directory = tmp_path / "photos" / (f"train/{index % 3}" if index < 8 else "val/2")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset_arguments[0] / f"eye_{index:03}.jpg", directory)
    options = ["--init", "random", "--size", "atto", "--input-size", 64, "--batch-size", 4, "--epochs", 2]
    result = cli("finetune", tmp_path / "photos", "-o", tmp_path / "run", "--recipe", "paper", *options)
    assert "Macro AUROC, validation: undefined" in result.stdout
    assert np.isfinite(read_losses(tmp_path / "run")).tolist() == [True] * 4
    assert ModelSpec.read(tmp_path / "run" / "model").classifier.head == "mlp"
    assert pd.read_csv(tmp_path / "run" / "validation" / "predictions.csv")["label"].tolist() == [2, 2]
