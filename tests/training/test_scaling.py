"""The default batch size, rate and length for large data sets."""

import signal

import pytest

from hrvrl_fast.runtime.files import read_json, write_json
from hrvrl_fast.training import settings
from hrvrl_fast.training.classification import ClassificationTask
from hrvrl_fast.training.config import Config
from hrvrl_fast.training.finetuning_options import FinetuneOptions
from hrvrl_fast.training.finetuning_recipes import FORMAT_1_RECIPE, RECIPES
from hrvrl_fast.training.pretraining import PretrainOptions


@pytest.mark.parametrize(
    ("options", "photo_count", "expected"),
    [
        ({}, 400, (4, 2.5e-4, 20)),
        ({}, 1_999, (4, 2.5e-4, 20)),
        ({}, 2_000, (8, 3.54e-4, 14)),
        ({}, 10_000, (16, 5e-4, 10)),
        ({}, 50_000, (32, 7.07e-4, 7)),
        ({}, 10**6, (32, 7.07e-4, 7)),
        ({"batch_size": 64}, 400, (64, 2.5e-4, 20)),
        ({"batch_size": 4}, 50_000, (4, 2.5e-4, 7)),
        ({"batch_size": 256}, 50_000, (256, 7.07e-4, 7)),
        ({"rate": 1e-4, "epochs": 30}, 50_000, (32, 1e-4, 30)),
        ({"recipe": "paper"}, 50_000, (16, 5e-4, 100)),
        ({"recipe": RECIPES["default"]}, 50_000, (4, 2.5e-4, 20)),
        ({"frozen": True}, 50_000, (4, 2.5e-4, 0)),
        ({"config": Config({"batch_size": 8, "epochs": 3})}, 50_000, (8, 3.54e-4, 3)),
        ({"config": Config({"rate": 1e-4, "epochs": 3}), "epochs": 5}, 50_000, (32, 1e-4, 5)),
    ],
)
def test_finetuning_scales_only_the_unspecified_defaults(options, photo_count, expected):
    recipe = FinetuneOptions(**options).scale_to_dataset(photo_count).resolve_recipe()
    assert (recipe.batch_size, recipe.rate, recipe.epochs) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "photo_count", "expected"),
    [
        ({}, 400, [(8, 200), (4, 2_000)]),
        ({}, 50_000, [(64, 1_600), (32, 16_000)]),
        ({"steps": 50}, 50_000, [(64, 50), (32, 50)]),
        ({"recipe": "paper"}, 50_000, [(128, 100), (20, 40_000)]),
    ],
)
def test_pretraining_scales_the_batch_sizes_and_steps(options, photo_count, expected):
    recipe = PretrainOptions(**options).scale_to_dataset(photo_count).resolve_recipe()
    assert [(stage.batch_size, stage.settings.steps) for stage in (recipe.contrastive, recipe.segmentation)] == expected


@pytest.fixture
def stop_after_one_step(monkeypatch):
    monkeypatch.setattr(ClassificationTask, "update_averages", lambda *_: signal.raise_signal(signal.SIGTERM))


def test_scaled_and_unscaled_runs_both_resume(cli, finetune_arguments, tmp_path, monkeypatch, stop_after_one_step):
    def run_one_step(name):
        return cli("finetune", *finetune_arguments, "-o", tmp_path / name, status=1).stderr

    with monkeypatch.context() as patch:  # format version 1 had another recipe, and no scaling
        patch.setitem(RECIPES, "default", FORMAT_1_RECIPE)
        run_one_step("unscaled")
    record = read_json(path := tmp_path / "unscaled" / "run.json")
    del record["plan"]["evidence_classes"]
    write_json(path, record)
    monkeypatch.setattr(settings, "BATCH_DOUBLING_PHOTO_COUNTS", (30,))
    run_one_step("scaled")
    for name, expected in {"unscaled": "20 epochs, batch size 4", "scaled": "14 epochs, batch size 8"}.items():
        assert expected in (stderr := run_one_step(name)) and "stopped at step 2" in stderr


def test_each_arm_of_a_study_is_scaled_to_its_fraction(
    cli, finetune_arguments, tmp_path, monkeypatch, stop_after_one_step
):
    monkeypatch.setattr(settings, "BATCH_DOUBLING_PHOTO_COUNTS", (20, 40))
    cli("study", "label-efficiency", *finetune_arguments, "-o", tmp_path, "--fractions", "0.5,1", status=1)
    runs = tmp_path / "labels-50" / "repeat-1", tmp_path
    assert [read_json(run / "run.json")["plan"]["batch_size"] for run in runs] == [8, 16]


def test_refer_may_change_when_a_run_resumes(cli, finetune_arguments, tmp_path, stop_after_one_step):
    for step, classes in enumerate(["1,2", "2"], 1):
        stderr = cli("finetune", *finetune_arguments, "-o", tmp_path, "--refer", classes, status=1).stderr
        assert f"stopped at step {step}" in stderr
    assert read_json(tmp_path / "run.json")["plan"]["evidence_classes"] == ["1", "2"]
