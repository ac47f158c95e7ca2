"""The `finetune` job."""

from functools import partial
from pathlib import Path
from typing import Any

from hrvrl_fast.datasets.layouts import Dataset
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.outputs.cross_validation import cross_validate
from hrvrl_fast.outputs.finetuning_data import prepare_run_data
from hrvrl_fast.outputs.finetuning_run import PREDICTIONS_FILE, SPLIT_DIRECTORIES, train_classifier
from hrvrl_fast.outputs.int8 import calibrate_run_int8
from hrvrl_fast.outputs.runs import CROSS_VALIDATION_DIRECTORY, open_run, read_resumed_settings
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.finetuning import InitialEncoder
from hrvrl_fast.training.finetuning_options import FinetuneOptions, count_training_photos, read_training_cases
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Runtime

__all__ = ["EVALUATION_DIRECTORIES", "Dataset", "FinetuneOptions", "Runtime", "finetune"]

EVALUATION_DIRECTORIES = (SPLIT_DIRECTORIES["val"], CROSS_VALIDATION_DIRECTORY, SPLIT_DIRECTORIES["test"])


def finetune(
    dataset: Dataset, output: str | Path, options: FinetuneOptions | None = None, runtime: Runtime | None = None
) -> dict[str, Any]:
    """Train a model on labelled photographs, calibrate it on the validation set, and score it.

    Args:
        dataset: The photographs and their labels.
        output: The run's directory. An unfinished run with the same settings is resumed.
        options: What to train. The default is `FinetuneOptions()`.
        runtime: The device, precision and checkpoint interval. The default is `Runtime()`.

    Returns:
        The results in run.json. `validation`, `test` and, with `options.folds`, `cross_validation` hold what
        `evaluate` returns for those predictions.

    Raises:
        HrvrlError: If an input or option is invalid, `output` cannot be used, or training stops early.
    """
    output, options, plan = Path(output), options or FinetuneOptions(), create_training_plan(runtime)
    cases, options = read_training_cases(dataset, output, options)
    options = options.adapt_to_run(read_resumed_settings(output), count_training_photos(cases))
    initial = InitialEncoder(options.init, options.size, options.seed, plan)
    settings = options.describe_run(cases, initial.network.spec.size)
    with open_run(output, "finetune", settings, plan.device) as run:
        data = run_on_rank_zero(lambda: prepare_run_data(run, cases, dataset, options, plan.device))
        if options.folds:
            cross_validate(run, initial, data, options, settings)
            log.info("Final model: %d photographs", len(data.get_rows("train")))
        train_classifier(run, initial, data, options)
        run_on_rank_zero(
            lambda: calibrate_run_int8(run.model_directory, data, options.segmenter, options.seed, plan.device)
        )

        def evaluate_splits() -> dict[str, Any]:
            subgroups: dict[str, list[str]] = {CROSS_VALIDATION_DIRECTORY: ["fold"]} if options.folds else {}
            subgroups |= {name: [] for split, name in SPLIT_DIRECTORIES.items() if len(data.get_rows(split))}
            evaluate_split = partial(evaluate, referable=options.refer, overwrite=True)  # the run owns its directory
            return {
                name: evaluate_split(output / name / PREDICTIONS_FILE, output=output / name, by=columns)
                for name, columns in subgroups.items()
            }

        run.results.update(run_on_rank_zero(evaluate_splits))
    return run.results
