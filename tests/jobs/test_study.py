import json
import shutil

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.outputs import finetuning_run


def compute_auroc(run):
    table = pd.read_csv(run / "test" / "predictions.csv").query("status == 'ok'")
    return roc_auc_score(table["label"], table.filter(like="p_"), multi_class="ovr")


def test_label_efficiency_resumes_on_nested_fractions_and_averages_its_repeats(
    cli, finetune_arguments, tmp_path, monkeypatch
):
    train, started = finetuning_run.train_classifier, []

    def fail_once(run, *arguments):
        started.append(run.directory)
        if len(started) == 3:
            raise HrvrlError("stopped")
        train(run, *arguments)

    monkeypatch.setattr(finetuning_run, "train_classifier", fail_once)
    command = [
        "study",
        "label-efficiency",
        *finetune_arguments,
        "-o",
        tmp_path,
        "--frozen",
        "--refer",
        "1,2",
        "--fractions",
        "1,0.3",
        "--repeats",
        2,
    ]
    cli(*command, status=1)
    assert "other settings" in cli(*command, "--input-size", 80, status=1).stderr
    assert "AUROC minus 100%" in cli(*command).stdout
    assert (len(started), len(set(started))) == (5, 4)
    tables = [pd.read_csv(path).query("status == 'ok'") for path in tmp_path.glob("labels-100/*/test/predictions.csv")]
    expected = sum(roc_auc_score(table["label"] > 0, table["referral_score"]) for table in tables) / 2
    assert pd.read_csv(tmp_path / "study.csv")["auroc_referral"].iloc[-1] == pytest.approx(expected)

    runs = [tmp_path / arm / f"repeat-{repeat}" for arm in ("labels-30", "labels-100") for repeat in (1, 2)]
    manifests = [pd.read_csv(run / "data.csv").query("status == 'ok'") for run in runs]
    trained, validated = ([set(a["image"][a["split"] == split]) for a in manifests] for split in ("train", "val"))
    assert trained[0] != trained[1] < trained[2] == trained[3]
    assert all(names == validated[0] for names in validated)
    reduced, full = pd.read_csv(tmp_path / "study.csv").to_dict("records")
    assert reduced["auroc_macro"] == pytest.approx((compute_auroc(runs[0]) + compute_auroc(runs[1])) / 2)
    assert reduced["difference"] == pytest.approx(reduced["auroc_macro"] - full["auroc_macro"])
    assert reduced["difference_low"] < reduced["difference"] < reduced["difference_high"]
    assert (tmp_path / "study.png").is_file()


def test_the_ablation_trains_from_each_stage_of_a_run(
    cli, finetune_arguments, classifier_model, segmenter_model, tmp_path, monkeypatch
):
    pretraining = tmp_path / "pretraining"
    shutil.copytree(classifier_model, pretraining / "stage1")
    shutil.copytree(segmenter_model, pretraining / "model")
    (pretraining / "run.json").write_text(json.dumps({"finished": True}))

    def initialize_offline(init, size):
        return initialize_network(classifier_model if init == "imagenet" else init, size)

    monkeypatch.setattr("hrvrl_fast.training.finetuning.initialize_network", initialize_offline)
    cli("study", "ablation", *finetune_arguments, "--init", pretraining, "-o", tmp_path / "study", "--frozen")
    table = pd.read_csv(tmp_path / "study" / "study.csv", index_col="arm")
    assert table.index.tolist() == ["Random", "ImageNet", "Stage 1", "Both stages"]
    assert table.loc["Stage 1", ["difference", "difference_low", "difference_high"]].tolist() == [0, 0, 0]
    assert table.loc["Random", "auroc_macro"] == pytest.approx(
        compute_auroc(tmp_path / "study" / "random" / "repeat-1")
    )
    page = (tmp_path / "study" / "report.html").read_text()
    assert "Both stages" in page and str(tmp_path.parent) not in page
