"""Cross-validation: a fine-tuning run for each fold on one decoding, and the table of out-of-fold predictions."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from hrvrl_fast.datasets.folds import select_fold
from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.outputs.finetuning_run import PREDICTIONS_FILE, SPLIT_DIRECTORIES, train_nested_run
from hrvrl_fast.outputs.runs import CROSS_VALIDATION_DIRECTORY, Run, list_differences, read_run_record
from hrvrl_fast.runtime.files import escape_cell, write_atomically
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.finetuning import InitialEncoder
from hrvrl_fast.training.finetuning_options import FinetuneOptions


def cross_validate(
    run: Run, initial: InitialEncoder, data: PreparedDataset, options: FinetuneOptions, settings: dict[str, Any]
) -> None:
    """Train the unfinished ones of `options.folds` folds of `data`, and join their test predictions in one table.

    `settings` are those of `run`. The folds share the embeddings of `initial`.
    """
    directory, fold_count = run.directory / CROSS_VALIDATION_DIRECTORY, options.folds or 0
    directories = {fold: directory / f"fold-{fold}" for fold in range(1, fold_count + 1)}
    for fold, fold_directory in directories.items():
        run_on_rank_zero(partial(_check_calibration, fold_directory, options))
        fold_data, title = select_fold(data, fold, options.seed, run.directory), f"Fold {fold} of {fold_count}"
        train_nested_run(fold_directory, title, {**settings, "fold": fold}, initial, fold_data, options)
    run_on_rank_zero(lambda: _join_predictions(directories, data, directory / PREDICTIONS_FILE))


def _check_calibration(directory: Path, options: FinetuneOptions) -> None:
    """Raise `HrvrlError` if the fold in `directory` is finished, with other thresholds or names than `options` give."""
    results = read_run_record(directory).get("results")
    if results and (differences := list_differences(results["calibration"], options.describe_calibration())):
        raise HrvrlError(
            f"{directory}: was finished with other options ({'; '.join(differences[:3])}); repeat its command, or "
            "remove it to train it again"
        )


def _join_predictions(directories: dict[int, Path], data: PreparedDataset, path: Path) -> None:
    """Copy the rows as text, in the order of `data`, so that each keeps its fold's calibration and decisions."""
    tables = [
        pd.read_csv(directory / SPLIT_DIRECTORIES["test"] / PREDICTIONS_FILE, dtype=str, keep_default_na=False).assign(
            fold=fold
        )
        for fold, directory in directories.items()
    ]
    order = {escape_cell(name): index for index, name in enumerate(data.cases["image"][data.cases["fold"] > 0])}
    with write_atomically(path) as temporary:
        pd.concat(tables).sort_values("image", key=lambda names: names.map(order)).to_csv(temporary, index=False)
