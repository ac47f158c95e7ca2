import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.jobs.pretrain import PretrainOptions
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.runtime.files import read_json
from hrvrl_fast.runtime.redaction import redact_paths
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.training import diagnostics
from hrvrl_fast.training.contrastive import ContrastiveTask
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.pretraining_recipes import RECIPES
from hrvrl_fast.training.settings import Runtime
from tools.kill_check import create_small_recipe, run_kill_check
from tools.synthetic import write_av_data

ATTO = "--size", "atto", "--init", "random", "--device", "cpu"


class FakeUmap:
    """Replaces UMAP, which takes half a minute to import and compile."""

    def __init__(self, **settings):
        pass

    def fit_transform(self, vectors):
        return vectors[:, :2]


@pytest.fixture(scope="module", autouse=True)
def use_small_recipes():
    with pytest.MonkeyPatch.context() as patch:
        for name in RECIPES:
            patch.setitem(RECIPES, name, create_small_recipe(name))
        patch.setitem(sys.modules, "umap", SimpleNamespace(UMAP=FakeUmap))
        patch.setattr(diagnostics, "find_spec", lambda name: True)
        yield


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_av_data(tmp_path_factory.mktemp("held-out"), 2, seed=1, width=320, height=288)


@pytest.fixture(scope="module")
def run(cli, av_data, held_out, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    options = "--amp", "--recipe", "segmenter", "--steps", 70, "--batch-size", 4, "--held-out", held_out
    return directory, cli("pretrain", av_data, "-o", directory, *ATTO, *options).stdout


def test_the_segmenter_generalizes_to_held_out_photographs(run):
    results = read_json(run[0] / "run.json")["results"]
    assert results["contrastive"]["held_out"]["patches"] == 20
    (scores,) = results["segmentation"]["held_out"]
    assert scores["dice_vessel"]["value"] > 0.4 and scores["av_accuracy"]["value"] > 0.6
    assert f"{scores['dice_artery']['value']:.3f}" in run[1]


def test_the_run_holds_both_models_the_plan_and_the_report(run):
    directory, stdout = run
    first, last = load_model(directory / "stage1"), load_model(directory / "model")
    assert first.segmenter is None and last.spec.segmenter == RECIPES["segmenter"].segmenter
    assert not torch.equal(first.encoder.stem.conv.weight, last.encoder.stem.conv.weight)
    assert last.spec.origin["pretraining"]["photographs"] == 3
    assert read_json(directory / "run.json")["plan"]["segmentation"]["settings"]["steps"] == 70
    page = (directory / "report.html").read_text()
    assert page.count("data:image/png") == 3 and "Counting black pixels" in page and "Counting black" in stdout
    assert 'href="held-out/1/report.html"' in page and (directory / "held-out/1/report.html").is_file()
    assert not list(directory.rglob("checkpoint.pt")) and not (directory / "scratch").exists()


def test_the_report_and_results_hold_no_absolute_path(run, held_out):
    for text in ((run[0] / name).read_text() for name in ("report.html", "run.json")):
        assert held_out.name in text and str(held_out.parent) not in text


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/home/ann/drive/test"], ["test"]),
        (["/home/ann/drive/test", "/home/ann/hrf/test", "data/les/test"], ["drive/test", "hrf/test", "data/les/test"]),
        (["/home/ann/test", "/home/ann/test"], ["test", "test"]),
    ],
)
def test_held_out_directories_are_named_by_their_last_components(paths, expected):
    assert redact_paths([Path(path) for path in paths]) == expected


def test_a_finished_run_is_not_replaced(cli, av_data, run):
    assert "is finished" in cli("pretrain", av_data, "-o", run[0], *ATTO, status=1).stderr


def test_a_run_continues_from_another_runs_segmenter(cli, av_data, run, tmp_path):
    options = "--recipe", "segmenter", "--stage", "segmentation", "--steps", 1
    cli("pretrain", av_data, "-o", tmp_path, "--init", run[0], *options)
    before, after = (load_model(directory / "model").segmenter.out.weight for directory in (run[0], tmp_path))
    assert 0 < (after - before).norm() < 0.1 * before.norm()
    assert not (tmp_path / "stage1").exists()


def test_stage_1_only_gives_an_encoder_and_counts_the_papers_epochs(cli, av_data, tmp_path, monkeypatch):
    paper = RECIPES["paper"]
    monkeypatch.setattr(ContrastiveTask, "create_batch", lambda self, step: {"views": self.batches.batch(step)[:, :1]})
    two_epochs = replace(paper.contrastive, settings=replace(paper.contrastive.settings, steps=2, warmup_steps=1))
    monkeypatch.setitem(RECIPES, "paper", replace(paper, contrastive=replace(two_epochs, batch_size=128)))
    cli("pretrain", av_data, "-o", tmp_path, *ATTO, "--stage", "contrastive", "--recipe", "paper")
    network = load_model(tmp_path / "model")
    settings = network.spec.origin["pretraining"]["contrastive"]["settings"]
    assert network.segmenter is None and settings["steps"] == 2 * settings["warmup_steps"] > 2


def test_config_sets_the_recipe_and_tensorboard_logs_each_stage(cli, av_data, tmp_path):
    config, run = tmp_path / "recipe.toml", tmp_path / "run"
    command = "pretrain", av_data, "-o", run, *ATTO, "--config", config, "--steps", 1, "--tensorboard"
    config.write_text("[augmentation]\ntnit = 2")
    assert "'augmentation.tint'" in cli(*command, status=1).stderr and not run.exists()
    config.write_text("[augmentation]\ntint = 2\n[segmentation.settings]\nsteps = 9\nseed = 5", "utf-8-sig")
    cli(*command)
    plan = read_json(run / "run.json")["plan"]
    settings = plan["segmentation"]["settings"]
    assert (plan["augmentation"]["tint"], settings["steps"], settings["seed"]) == (2, 1, 5)
    assert {path.parent.name for path in run.glob("*/events.out.tfevents.*")} == {"contrastive", "segmentation"}


def test_the_recipes_batch_size_is_rounded_up_to_the_world_size(set_environment):
    set_environment(WORLD_SIZE=3)
    assert PretrainOptions().resolve_recipe().segmentation.batch_size == 3
    assert PretrainOptions(batch_size=12).resolve_recipe().contrastive.batch_size == 12


def test_a_training_photograph_cannot_be_held_out(cli, av_data, tmp_path):
    copy = shutil.copytree(av_data, tmp_path / "copy")
    result = cli("pretrain", av_data, "-o", tmp_path / "run", *ATTO, "--held-out", copy, status=1)
    assert "eye_000.png: cannot be held out" in result.stderr


def test_a_bad_mask_is_named_and_the_corrected_data_then_trains(cli, av_data, tmp_path):
    data = shutil.copytree(av_data, tmp_path / "data")
    command = "pretrain", data, "-o", tmp_path / "run", *ATTO, "--steps", 1, "--stage", "segmentation"
    (data / "av/eye_001.png").write_text("not an image")
    assert "eye_001.png" in cli(*command, status=1).stderr
    shutil.copy(av_data / "av/eye_001.png", data / "av")
    cli(*command)


def test_stage_1_overfits_one_batch(av_data, tmp_path):
    stage = replace(RECIPES["default"].contrastive, encoder_scale=0.3, batch_size=4).with_steps(25)
    torch.manual_seed(0)
    task = ContrastiveTask(
        initialize_network("random", "atto").encoder, Atlas.build(find_av_pairs([av_data]), 256), stage
    )
    views = task.batches.batch(0)
    task.create_batch = lambda step: {"views": views}
    rows = train_task(task, tmp_path, stage.settings, create_training_plan(Runtime("cpu", amp=True))).training
    assert rows[-1]["contrastive_loss"] < 0.3 * rows[0]["contrastive_loss"]
    _, odds = task.project_views(views.reshape(-1, *views.shape[2:]))
    assert odds[:8].min() > odds[8:].max()


def test_the_black_pixel_baseline_needs_no_model(av_data, held_out, monkeypatch):
    """A constant model scores at chance, while more black pixels indicate that both vessel types are masked."""
    training, held_out_atlas = (Atlas.build(find_av_pairs([directory]), 256) for directory in (av_data, held_out))
    task = ContrastiveTask(initialize_network("random", "atto").encoder, training, RECIPES["default"].contrastive)
    torch.nn.init.zeros_(task.head.vascular.weight)
    monkeypatch.setattr(diagnostics, "find_spec", lambda name: None)
    scores, umap_points = diagnostics.evaluate_contrastive_stage(task, training, held_out_atlas)
    assert scores["model"] == {"accuracy": 0.5, "auroc": 0.5}
    assert scores["black_pixels"]["auroc"] > 0.6 and umap_points == {}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")
def test_a_run_killed_at_random_times_ends_on_the_same_weights(av_data, tmp_path):
    assert run_kill_check(av_data, tmp_path, kills=3) >= 1
