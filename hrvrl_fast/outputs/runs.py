"""The directory of a training run. run.json holds its settings under `plan`: only equal settings resume the run."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hrvrl_fast import __version__
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import read_json, write_json
from hrvrl_fast.spec import RUN_FILE
from hrvrl_fast.training.checkpoints import CHECKPOINT_FILE, migrate_keys
from hrvrl_fast.training.distributed import join_process_group, run_on_rank_zero
from hrvrl_fast.training.fingerprints import is_replaced_model

LOCK_FILE = ".lock"
CROSS_VALIDATION_DIRECTORY = "cross_validation"
# The settings that a run of format version 1 lacks, with the values that describe it.
ADDED_SETTINGS: dict[str, Any] = dict.fromkeys(["saturation", "haze", "field", "compression", "dust"], 0)
ADDED_SETTINGS |= {"resolution": 1, "evidence_classes": []}
ADDED_SETTINGS |= {"task": "classification", "initial_maps": False}


@dataclass(frozen=True)
class Run:
    """An open run. `results` are saved in run.json when it finishes."""

    directory: Path
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def model_directory(self) -> Path:
        return self.directory / "model"

    @property
    def scratch_directory(self) -> Path:
        """Holds the decoded photographs. It survives an interruption, and is removed when the run finishes."""
        return self.directory / "scratch"


@contextmanager
def open_run(directory: Path, command: str, settings: Mapping[str, Any], device: str = "cpu") -> Iterator[Run]:
    """Join the other ranks on `device`, and start or resume a run. It finishes when the block exits without an error.

    Raises:
        HrvrlError: If `directory` holds other files, or a run that is finished, locked or has other `settings`.
    """
    run, record = Run(directory), {"command": command, "version": __version__, "finished": False, "plan": settings}
    with join_process_group(device), ExitStack() as stack:
        run_on_rank_zero(lambda: _acquire_run(run, record, stack))
        yield run
        run_on_rank_zero(lambda: _finish_run(run, record))


def read_run_record(directory: Path) -> dict[str, Any]:
    """Return the run.json in `directory` with its keys migrated, or an empty dictionary if there is none."""
    return migrate_keys(read_json(directory / RUN_FILE)) if (directory / RUN_FILE).is_file() else {}


def _has_progress(directory: Path) -> bool:
    """Return whether the run in `directory` has a checkpoint, or the model of a fold."""
    return any(directory.rglob(CHECKPOINT_FILE)) or any(directory.glob(f"{CROSS_VALIDATION_DIRECTORY}/*/model"))


def read_resumed_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the run in `directory` if it has trained anything, and otherwise an empty dictionary."""
    return read_run_record(directory).get("plan", {}) if _has_progress(directory) else {}


def has_recipe(directory: Path, recipe: Any) -> bool:
    """Return whether the run in `directory` was started with the dataclass `recipe`.

    Jobs do not scale such a recipe to the data set, so that a run which was started without scaling still resumes.
    """
    saved, fields = read_run_record(directory).get("plan", {}), asdict(recipe)
    return not list_differences({name: saved.get(name) for name in fields}, fields)


def list_differences(saved: Any, current: Any, key_path: str = "") -> list[str]:
    """Describe each value in which the settings `current` differ from the JSON value `saved`."""
    if not (isinstance(saved, dict) and isinstance(current, dict)):
        current = json.loads(json.dumps(current))
        is_equal = saved == current or is_replaced_model(saved, current)
        return [] if is_equal else [f"{key_path[1:]} was {saved!s:.40}, now {current!s:.40}"]
    saved = {key: value for key, value in ADDED_SETTINGS.items() if key in current} | saved
    return [line for k in saved | current for line in list_differences(saved.get(k), current.get(k), f"{key_path}.{k}")]


def _acquire_run(run: Run, record: dict[str, Any], stack: ExitStack) -> None:
    directory, path = run.directory, run.directory / RUN_FILE
    if directory.exists() and not path.is_file() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise HrvrlError(f"{directory}: already exists and is not a training run; choose another output")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
    except Timeout as error:
        raise HrvrlError(f"{directory}: another process is training this run") from error
    if path.is_file():
        _reopen_run(run, read_run_record(directory), record)
    write_json(path, record)


def _reopen_run(run: Run, saved: dict[str, Any], record: dict[str, Any]) -> None:
    if saved.get("finished") is not False:
        raise HrvrlError(f"{run.directory}: this run is finished; choose another output, or remove it to train again")
    differences = list_differences(saved.get("command"), record["command"], ".command")
    differences = differences or list_differences(saved["plan"], record["plan"])
    if differences and _has_progress(run.directory):
        raise HrvrlError(
            f"{run.directory}: holds an unfinished run with other settings ({'; '.join(differences[:3])}); "
            "repeat its command to resume it, or choose another output"
        )
    if differences:  # nothing was trained yet, for example because an input was refused
        for directory in (run.scratch_directory, run.directory / CROSS_VALIDATION_DIRECTORY):
            shutil.rmtree(directory, ignore_errors=True)
    shutil.rmtree(run.model_directory, ignore_errors=True)  # it is written again from the checkpoint


def _finish_run(run: Run, record: dict[str, Any]) -> None:
    write_json(run.directory / RUN_FILE, {**record, "finished": True, "results": run.results})
    shutil.rmtree(run.scratch_directory, ignore_errors=True)
    for checkpoint in list(run.directory.rglob(CHECKPOINT_FILE)):
        checkpoint.unlink()
