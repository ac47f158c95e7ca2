import errno
import json
import math
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.training import plan
from hrvrl_fast.training.checkpoints import CHECKPOINT_FILE, METRICS_FILE, load_checkpoint
from hrvrl_fast.training.loop import train_task
from hrvrl_fast.training.settings import Runtime, Settings
from hrvrl_fast.training.task import create_decay_groups
from tests.training.toy import ToyTask, assert_same_state

SETTINGS = Settings(steps=30, rate=0.03, warmup_steps=3, weight_decay=0.1, muon=True, clip=1.0)
CPU = Runtime("cpu", checkpoint_steps=10)
CPU_PLAN = plan.create_training_plan(CPU)


class Crash(Exception):
    pass


def call_at_step(target_step, action):
    return lambda step: action() if step == target_step else None


def raise_crash():
    raise Crash


def train_toy_task(directory, settings=SETTINGS, runtime=CPU, **task_options):
    task = ToyTask(**task_options)
    train_task(task, directory, settings, plan.create_training_plan(runtime))
    return task


def read_log(directory):
    return [json.loads(line) for line in (directory / METRICS_FILE).read_text().splitlines()]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train_toy_task(tmp_path_factory.mktemp("uninterrupted"))


def test_matches_a_plain_pytorch_loop(tmp_path):
    settings = replace(SETTINGS, warmup_steps=0, muon=False)
    actual, expected = ToyTask(), ToyTask()
    for task in (actual, expected):
        task.net[3].p = 0.0
        task.net[0].bias.requires_grad_(False)  # before BatchNorm, its gradient is rounding noise
    train_task(actual, tmp_path, settings, CPU_PLAN)
    optimizer = torch.optim.AdamW(create_decay_groups(expected.parameters()), 0.03, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30, 1e-6)
    for step in range(30):
        optimizer.zero_grad()
        expected({name: torch.from_numpy(value) for name, value in expected.create_batch(step).items()})[
            "loss"
        ].backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(actual.net.state_dict(), expected.net.state_dict(), rtol=1e-4, atol=1e-5)


def test_warm_up_and_halving():
    settings = Settings(40_000, 1e-3, "halving", warmup_steps=4)
    rates = [settings.get_rate_at(step) for step in (0, 3, 6999, 7000, 39_999)]
    assert rates == pytest.approx([2.5e-4, 1e-3, 1e-3, 5e-4, 1e-3 / 32])


def test_a_group_with_rate_scale_zero_is_unchanged(tmp_path):
    task = ToyTask()
    task.get_parameter_groups = lambda: (
        create_decay_groups(task.net[:2].parameters(), 0) + create_decay_groups(task.net[2:].parameters())
    )
    train_task(task, tmp_path, SETTINGS, CPU_PLAN)
    assert torch.equal(task.net[0].weight, ToyTask().net[0].weight)
    assert not torch.equal(task.net[4].weight, ToyTask().net[4].weight)


def test_a_crash_resumes_exactly_and_logs_each_step_once(tmp_path, uninterrupted):
    with pytest.raises(Crash):
        train_toy_task(tmp_path, on_step=call_at_step(16, raise_crash))
    steps = []
    assert_same_state(train_toy_task(tmp_path, on_step=steps.append), uninterrupted)
    assert steps == list(range(10, 30))
    assert [row["step"] for row in read_log(tmp_path)] == list(range(1, 31))
    assert_same_state(train_toy_task(tmp_path, on_step=lambda step: raise_crash()), uninterrupted)


def test_checkpoint_seconds_triggers_a_checkpoint(tmp_path):
    with pytest.raises(Crash):
        train_toy_task(tmp_path, runtime=Runtime("cpu", checkpoint_seconds=0), on_step=call_at_step(3, raise_crash))
    assert load_checkpoint(tmp_path)["history"]["step"] == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(tmp_path, uninterrupted, number):
    handler = signal.getsignal(number)
    with pytest.raises(HrvrlError, match="stopped at step 14 of 30"):
        train_toy_task(tmp_path, on_step=call_at_step(13, lambda: signal.raise_signal(number)))
    assert signal.getsignal(number) is handler
    assert load_checkpoint(tmp_path)["history"]["step"] == 14
    assert_same_state(train_toy_task(tmp_path), uninterrupted)


@pytest.mark.parametrize("muon", [False, True])
def test_a_non_finite_step_changes_no_weight_or_statistic(tmp_path, muon):
    task, states = ToyTask(nan_steps={5}), []
    task.on_step = lambda step: states.append(
        {name: value.clone() for name, value in task.net.state_dict().items() if value.is_floating_point()}
    )
    train_task(task, tmp_path, replace(SETTINGS, muon=muon), CPU_PLAN)
    torch.testing.assert_close(states[5], states[4], rtol=0, atol=0)
    rows = read_log(tmp_path)
    assert [(row["step"], row["loss"]) for row in rows if row["skipped"]] == [(6, None)]
    assert rows[-1]["loss"] < rows[0]["loss"] / 2


def test_a_persistent_non_finite_loss_stops_and_keeps_the_good_checkpoint(tmp_path):
    with pytest.raises(HrvrlError, match="not finite for 25 consecutive steps"):
        train_toy_task(tmp_path, replace(SETTINGS, steps=100), nan_steps=range(12, 100))
    state = load_checkpoint(tmp_path)
    assert state["history"]["step"] == 10
    assert all(value.isfinite().all() for value in state["task"].values())


def test_a_short_run_that_never_trained_fails(tmp_path):
    with pytest.raises(HrvrlError, match="not finite for 3 consecutive steps"):
        train_toy_task(tmp_path, replace(SETTINGS, steps=3), nan_steps=range(3))


def test_a_full_disk_leaves_the_last_checkpoint_intact(tmp_path, uninterrupted, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(HrvrlError, match="No space left"):
        train_toy_task(tmp_path, on_step=call_at_step(15, lambda: monkeypatch.setattr(Path, "write_bytes", write_half)))
    monkeypatch.undo()
    assert {path.name for path in tmp_path.iterdir()} == {CHECKPOINT_FILE, METRICS_FILE}
    assert_same_state(train_toy_task(tmp_path), uninterrupted)


def test_running_out_of_device_memory_suggests_a_fix(tmp_path):
    def raise_out_of_memory(step):
        raise torch.OutOfMemoryError

    with pytest.raises(HrvrlError, match="ran out of memory; use a smaller batch, or --amp"):
        train_toy_task(tmp_path, on_step=raise_out_of_memory)


def test_a_checkpoint_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"task": Touch()}, tmp_path / CHECKPOINT_FILE)
    with pytest.raises(HrvrlError, match="not a checkpoint"):
        train_toy_task(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_a_truncated_checkpoint_is_named(tmp_path, fraction):
    train_toy_task(tmp_path, replace(SETTINGS, steps=1))
    content = (tmp_path / CHECKPOINT_FILE).read_bytes()
    (tmp_path / CHECKPOINT_FILE).write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(HrvrlError, match=r"checkpoint\.pt: damaged"):
        train_toy_task(tmp_path)


def test_the_best_validated_state_is_kept_across_a_resume(tmp_path):
    settings, scores = replace(SETTINGS, validate_every=7), {7: math.nan, 14: 0.9, 21: 0.5, 28: math.nan, 30: 0.8}
    with pytest.raises(Crash):
        train_toy_task(tmp_path, settings, scores=scores, on_step=call_at_step(22, raise_crash))
    task = ToyTask(scores=scores)
    history = train_task(task, tmp_path, settings, CPU_PLAN)
    assert history.best == {"step": 14, "score": 0.9}
    assert [row["step"] for row in history.validation] == list(scores)
    assert task.steps_done == 14


def test_fp16_scales_the_loss_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "get_native_dtype", lambda device: torch.float16)
    runtime = replace(CPU, amp=True)
    expected = train_toy_task(tmp_path / "uninterrupted", runtime=runtime)
    assert 1 < load_checkpoint(tmp_path / "uninterrupted")["scaler"]["scale"] < 2**16
    assert read_log(tmp_path / "uninterrupted")[-1]["loss"] < 1
    with pytest.raises(Crash):
        train_toy_task(tmp_path / "interrupted", runtime=runtime, on_step=call_at_step(16, raise_crash))
    assert_same_state(train_toy_task(tmp_path / "interrupted", runtime=runtime), expected)
