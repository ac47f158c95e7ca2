import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.outputs.runs import open_run
from hrvrl_fast.runtime.files import read_json
from hrvrl_fast.training.checkpoints import load_checkpoint, save_checkpoint
from hrvrl_fast.training.fingerprints import fingerprint_files

SETTINGS = {"size": "atto", "loop": {"steps": 10, "betas": (0.9, 0.99)}}
OTHER_SETTINGS = {"size": "atto", "loop": {"steps": 20, "betas": (0.9, 0.99)}}


def interrupt_run(directory, *files):
    with pytest.raises(KeyboardInterrupt), open_run(directory, "pretrain", SETTINGS):
        for name in files:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).touch()
        raise KeyboardInterrupt


def test_equal_settings_resume_and_finishing_removes_temporary_files(tmp_path):
    interrupt_run(tmp_path, "part/checkpoint.pt", "scratch/pixels", "model/config.json")
    with open_run(tmp_path, "pretrain", SETTINGS) as run:
        assert (run.scratch_directory / "pixels").exists() and not run.model_directory.exists()
        run.results["dice"] = 0.7
    assert read_json(tmp_path / "run.json")["results"] == {"dice": 0.7}
    assert not run.scratch_directory.exists() and not (tmp_path / "part/checkpoint.pt").exists()
    with pytest.raises(HrvrlError, match="is finished"), open_run(tmp_path, "pretrain", SETTINGS):
        pass


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [("pretrain", OTHER_SETTINGS, r"loop\.steps was 10, now 20"), ("finetune", SETTINGS, "command was pretrain")],
)
def test_other_settings_are_refused_by_name(tmp_path, command, settings, message):
    interrupt_run(tmp_path, "part/checkpoint.pt")
    with pytest.raises(HrvrlError, match=message), open_run(tmp_path, command, settings):
        pass


def test_other_settings_may_replace_a_run_that_trained_nothing(tmp_path):
    interrupt_run(tmp_path, "scratch/pixels")
    with open_run(tmp_path, "pretrain", OTHER_SETTINGS) as run:
        assert not run.scratch_directory.exists()


def test_settings_saved_under_former_key_names_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path, "finetune", {"fixed_front": True, "keep": "loss"}):
        save_checkpoint(tmp_path, {"task": {"weights": 1, "stiffness": 2}})
        raise KeyboardInterrupt
    with open_run(tmp_path, "finetune", {"freeze_early_stages": True, "selection_metric": "loss"}):
        assert load_checkpoint(tmp_path) == {"task": {"class_weights": 1, "penalty_matrix": 2}}


def test_a_run_in_progress_is_locked(tmp_path):
    with open_run(tmp_path, "pretrain", SETTINGS), pytest.raises(HrvrlError, match="another process"):
        open_run(tmp_path, "pretrain", SETTINGS).__enter__()


def test_other_files_are_not_modified(tmp_path):
    (tmp_path / "notes.txt").touch()
    for output in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(HrvrlError, match="not a training run"), open_run(output, "pretrain", SETTINGS):
            pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_fingerprint_depends_on_content_and_not_on_the_path(tmp_path):
    for name, content in {"a": "1", "b": "1", "c": "2"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (fingerprint_files([tmp_path / name]) for name in "abc")
    assert a == b != c
