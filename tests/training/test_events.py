import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.training import settings
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Runtime, Settings
from tests.training.toy import ToyTask, assert_same_state

SETTINGS = Settings(steps=12, rate=0.03, validate_every=4)
SCORES = {4: 0.25, 8: 0.75, 12: 0.5}


def train_toy_task(directory, tensorboard, **task_options):
    task = ToyTask(scores=SCORES, nan_steps=[2], **task_options)
    plan = create_training_plan(Runtime("cpu", checkpoint_steps=5, tensorboard=tensorboard))
    return task, train_task(task, directory, SETTINGS, plan)


def read_scalars(directory):
    events = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_resumed_run_has_each_step_once_and_the_same_weights(tmp_path, was_enabled):
    with pytest.raises(ZeroDivisionError):
        train_toy_task(tmp_path / "run", was_enabled, on_step=lambda step: 1 / (step - 8))
    task, history = train_toy_task(tmp_path / "run", True)
    scalars = read_scalars(tmp_path / "run")
    assert scalars["validation/score"] == list(SCORES.items())
    assert scalars["training/loss"] == [(row["step"], row["loss"]) for row in history.training if row["step"] != 3]
    assert scalars["training/skipped"] == [(step, step == 3) for step in range(1, 13)]
    assert_same_state(task, train_toy_task(tmp_path / "plain", False)[0])
    assert not list((tmp_path / "plain").glob("events*"))


def test_a_missing_package_is_reported_before_training(monkeypatch):
    monkeypatch.setattr(settings, "find_spec", lambda name: None)
    with pytest.raises(HrvrlError, match="pip install tensorboard"):
        Runtime(tensorboard=True)
