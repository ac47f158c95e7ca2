"""The training loop: prefetching, logging, validation, checkpoints, and a clean stop on a signal."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.runtime.progress import log, track_progress
from hrvrl_fast.training.checkpoints import History, LogRow, append_log, load_checkpoint, rewrite_log, save_checkpoint
from hrvrl_fast.training.distributed import all_reduce_any, broadcast_buffers, run_on_rank_zero
from hrvrl_fast.training.events import EventLog
from hrvrl_fast.training.plan import TrainingPlan
from hrvrl_fast.training.settings import Settings
from hrvrl_fast.training.stepper import Stepper
from hrvrl_fast.training.task import Task

MAX_LOG_INTERVAL = 20  # steps; logging synchronises with the device. A short run logs more often
MAX_NONFINITE_STEPS = 25  # consecutive ones that end a run; fp16's loss scale needs up to 16 to converge
PREFETCH_BATCH_COUNT = 2


def train_task(task: Task, directory: Path, settings: Settings, plan: TrainingPlan) -> History:
    """Train `task` to `settings.steps`, from the checkpoint in `directory` if there is one.

    The task is left on `plan.device` in evaluation mode, in its best validated state or else its last. Several ranks
    must call this inside `join_process_group`.

    Raises:
        HrvrlError: On SIGINT or SIGTERM, a persistently non-finite loss, or a lack of device memory or disk space.
    """
    with _capture_stop_signals() as stop_signals, closing(_TrainingLoop(task, directory, settings, plan)) as loop:
        try:
            loop.run_steps(stop_signals)
        except torch.OutOfMemoryError as error:
            advice = "use a smaller batch" + ("" if plan.runtime.amp else ", or --amp")
            raise HrvrlError(f"{directory}: {plan.device} ran out of memory; {advice}") from error
    if loop.best_state:
        task.load_state_dict(loop.best_state)
    task.eval()
    return loop.history


class _TrainingLoop:
    def __init__(self, task: Task, directory: Path, settings: Settings, plan: TrainingPlan) -> None:
        self.task, self.directory, self.settings, self.runtime = task, directory, settings, plan.runtime
        state = load_checkpoint(directory)
        self.history, self.progress_note = History(**state["history"]) if state else History(), ""
        self.best_state: dict[str, Tensor] | None = state["best"] if state else None
        self.stepper = Stepper(task, settings, plan, self.history.step)
        self.logged_at = self.saved_at = time.monotonic()
        if state:
            self.stepper.load_state_dict(state)
            if self.history.step < settings.steps:
                log.info("%s: resuming at step %d of %d", task.title, self.history.step, settings.steps)
        run_on_rank_zero(lambda: rewrite_log(directory, self.history))
        has_event_log = plan.runtime.tensorboard and get_world().is_rank_zero
        self.event_log = EventLog(directory, self.history) if has_event_log else None

    def close(self) -> None:
        if self.event_log:
            self.event_log.close()

    def run_steps(self, stop_signals: list[int]) -> None:
        task, steps, batch_size = self.task, range(self.history.step, self.settings.steps), self.task.batch_size
        with (
            track_progress(task.title, steps.stop * batch_size, task.unit, steps.start * batch_size) as advance,
            closing(prefetch_batches(task, steps, pin=self.stepper.device.type == "cuda")) as batches,
        ):
            for step, batch in zip(steps, batches, strict=True):
                self.stepper(step, batch)
                self.history.step = step + 1
                self._finish_step(bool(stop_signals))
                advance(batch_size, self.progress_note)

    def _finish_step(self, has_stop_signal: bool) -> None:
        step, settings = self.history.step, self.settings
        is_overdue = time.monotonic() - self.saved_at >= self.runtime.checkpoint_seconds
        should_stop, is_overdue = all_reduce_any(has_stop_signal, is_overdue)
        is_last = step == settings.steps
        should_save = should_stop or is_overdue or is_last or step % self.runtime.checkpoint_steps == 0
        should_validate = settings.validate_every > 0 and (is_last or step % settings.validate_every == 0)
        if should_save or should_validate or step % min(MAX_LOG_INTERVAL, math.ceil(settings.steps / 100)) == 0:
            self._log_training()
        if should_validate:
            self._run_validation()
        # Weights whose loss is not finite must not replace the last good checkpoint.
        if should_save and (is_last or not self.stepper.consecutive_nonfinite_steps):
            self._save_checkpoint()
        if should_stop:
            advice = "repeat the command to resume"
            raise HrvrlError(f"{self.directory}: stopped at step {step} of {settings.steps}; {advice}")

    def _log_training(self) -> None:
        history, item_count = self.history, len(self.stepper.step_metrics) * self.task.batch_size
        metrics, now = self.stepper.pop_mean_metrics(), time.monotonic()
        seconds, self.logged_at, self.progress_note = now - self.logged_at, now, f"loss {metrics['loss']:.4f}"
        history.seconds += seconds
        metrics |= {"rate": self.settings.get_rate_at(history.step - 1), "per_second": item_count / max(seconds, 1e-9)}
        self._append_row("training", metrics)
        count = int(self.stepper.consecutive_nonfinite_steps)
        if count >= MAX_NONFINITE_STEPS or (count == self.settings.steps and not self.stepper.scales_loss):
            raise HrvrlError(
                f"{self.directory}: the loss or its gradient was not finite for {count} consecutive steps, up to step "
                f"{history.step}; the last good checkpoint is kept. Try a lower learning rate, or without --amp"
            )

    def _run_validation(self) -> None:
        history = self.history
        broadcast_buffers(self.task)
        with torch.no_grad():
            metrics = self.task.eval().run_validation()
        self.task.train()
        self._append_row("validation", run_on_rank_zero(lambda: {k: float(v) for k, v in metrics.items()}))
        if history.validation[-1].get("score", math.nan) >= (history.best["score"] if history.best else -math.inf):
            history.best = history.validation[-1]
            self.best_state = {name: value.to("cpu", copy=True) for name, value in self.task.state_dict().items()}

    def _append_row(self, split: str, metrics: dict[str, float]) -> None:
        row: LogRow = {"step": self.history.step, **metrics}
        getattr(self.history, split).append(row)
        run_on_rank_zero(lambda: append_log(self.directory, row))
        if self.event_log:
            self.event_log.append_row(split, row)

    def _save_checkpoint(self) -> None:
        broadcast_buffers(self.task)
        state = {**self.stepper.state_dict(), "history": vars(self.history), "best": self.best_state}
        run_on_rank_zero(lambda: save_checkpoint(self.directory, state))
        self.saved_at = time.monotonic()


def prefetch_batches(task: Task, steps: range, pin: bool) -> Generator[dict[str, Tensor], None, None]:
    """Yield the batch of each of `steps`, created ahead in another thread, in page-locked memory if `pin`."""

    def load_batch(step: int) -> dict[str, Tensor]:
        batch = {name: torch.as_tensor(value) for name, value in task.create_batch(step).items()}
        return {name: value.pin_memory() for name, value in batch.items()} if pin else batch

    device_index = torch.cuda.current_device() if pin else -1  # a new thread starts on GPU 0
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device_index,)) as pool:
        pending = deque(pool.submit(load_batch, step) for step in steps[:PREFETCH_BATCH_COUNT])
        for step in steps:
            if step + PREFETCH_BATCH_COUNT in steps:
                pending.append(pool.submit(load_batch, step + PREFETCH_BATCH_COUNT))
            yield pending.popleft().result()


@contextmanager
def _capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM. A second SIGINT raises `KeyboardInterrupt`."""
    received: list[int] = []

    def handle_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
