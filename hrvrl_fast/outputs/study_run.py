"""A study: several fine-tuning runs on one decoding and one split, compared on the same photographs."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np

from hrvrl_fast.datasets.layouts import Dataset
from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.outputs.finetuning_data import prepare_run_data
from hrvrl_fast.outputs.finetuning_run import PREDICTIONS_FILE, SPLIT_DIRECTORIES, train_nested_run
from hrvrl_fast.outputs.runs import open_run, read_run_record
from hrvrl_fast.reports.study import write_study
from hrvrl_fast.spec import RUN_FILE, ModelSpec
from hrvrl_fast.stats.scores import Bootstrap, ClassificationScorer
from hrvrl_fast.tables.evaluation import run_bootstrap
from hrvrl_fast.tables.prediction_reader import read_predictions
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.finetuning import InitialEncoder
from hrvrl_fast.training.finetuning_options import FinetuneOptions, count_training_photos, read_training_cases
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.settings import Runtime

METRICS = ("auroc_macro", "aupr_macro", "accuracy")


@dataclass(frozen=True)
class Arm:
    """One condition of a study: training from `init` on a `fraction` of the labels, in the subdirectory `name`."""

    name: str
    title: str
    init: str | Path
    fraction: float = 1.0


def list_pretrained_arms(model: Path) -> list[Arm]:
    """Return an arm for each stage of the pretraining run that holds `model`, or one arm for any other model."""
    if not ((model.parent / "stage1").is_dir() and (model.parent / RUN_FILE).is_file()):
        return [Arm("pretrained", "Pretrained", model)]
    both_stages = [Arm("both-stages", "Both stages", model)] if ModelSpec.read(model).segmenter else []
    return [Arm("stage1", "Stage 1", model.parent / "stage1"), *both_stages]


@dataclass(frozen=True)
class Study:
    """Trains each of `arms` `repeat_count` times under `directory`, and compares it with `baseline`."""

    kind: str
    directory: Path
    arms: list[Arm]
    baseline: Arm
    repeat_count: int
    options: FinetuneOptions

    def run_arms(self, dataset: Dataset, runtime: Runtime | None) -> dict[str, Any]:
        """Start or resume the study, and return the results that its run.json then holds."""
        if self.options.task != "classification" or self.options.folds:
            raise HrvrlError("a study compares classifiers on one split, so it takes neither `task` nor `folds`")
        plan = create_training_plan(runtime)
        cases, options = read_training_cases(dataset, self.directory, self.options)
        # Every initial encoder is loaded now, so that none can fail after hours of training.
        inits = dict.fromkeys(arm.init for arm in self.arms)
        encoders = {init: InitialEncoder(init, options.size, options.seed, plan) for init in inits}
        size = encoders[self.baseline.init].network.spec.size
        saved, photo_count = read_run_record(self.directory).get("plan", {}), count_training_photos(cases)
        arm_options = {
            arm: replace(options, init=arm.init).adapt_to_run(saved, round(arm.fraction * photo_count))
            for arm in self.arms
        }
        settings = {arm: arm_options[arm].describe_run(cases, size) for arm in self.arms}
        with open_run(self.directory, f"study {self.kind}", settings[self.arms[-1]], plan.device) as run:
            data = run_on_rank_zero(lambda: prepare_run_data(run, cases, dataset, options, plan.device))
            for repeat, arm in product(range(self.repeat_count), self.arms):
                self._train_arm(arm, repeat, encoders[arm.init], data, arm_options[arm], settings[arm])
            split = "test" if len(data.get_rows("test")) else "val"
            run.results.update(run_on_rank_zero(lambda: self._compare_arms(SPLIT_DIRECTORIES[split], options.refer)))
        return run.results

    def _get_directory(self, arm: Arm, repeat: int) -> Path:
        return self.directory / arm.name / f"repeat-{repeat + 1}"

    def _train_arm(
        self,
        arm: Arm,
        repeat: int,
        initial: InitialEncoder,
        data: PreparedDataset,
        options: FinetuneOptions,
        settings: dict[str, Any],
    ) -> None:
        """Train one repeat, with its own sample of the labels and its own batches, unless it is finished."""
        directory, seed = self._get_directory(arm, repeat), options.seed + repeat
        settings = {**settings, "fraction": arm.fraction, "repeat": repeat}
        title, data = f"{arm.title}, repeat {repeat + 1} of {self.repeat_count}", data.with_fraction(arm.fraction, seed)
        train_nested_run(directory, title, settings, initial, data, replace(options, seed=seed))

    def _compare_arms(self, split_name: str, referable: tuple[str, ...] | None) -> dict[str, Any]:
        """Score every run on the same resamples, which gives intervals for the means over repeats and differences."""
        means, rows = {}, []
        names = ("auroc_referral", *METRICS) if referable else METRICS
        for arm in self.arms:
            directories = [self._get_directory(arm, repeat) for repeat in range(self.repeat_count)]
            tables = [read_predictions(directory / split_name / PREDICTIONS_FILE) for directory in directories]
            repeats = [run_bootstrap(table.with_referable(referable)) for table in tables]
            metrics = {name: np.mean([repeat.metrics[name] for repeat in repeats], 0) for name in repeats[0].metrics}
            means[arm] = Bootstrap(repeats[0].scorer, metrics)
            photo_count = round(np.mean([read_run_record(path)["results"]["photographs"] for path in directories]))
            estimates = {name: value for name, value in means[arm].summarize_overall().items() if name in names}
            aurocs = [repeat.summarize_overall()["auroc_macro"]["value"] for repeat in repeats]
            rows.append({"title": arm.title, "photographs": photo_count, **estimates, "repeats": aurocs})
        baseline = means[self.baseline]
        for row, mean in zip(rows, means.values(), strict=True):
            row["difference"] = None if mean is baseline else mean.estimate_difference(baseline)["auroc_macro"]
        results = {
            "study": self.kind,
            "scored_on": split_name,
            "scored": len(cast(ClassificationScorer, baseline.scorer).targets),
        }
        results |= {"frozen": self.options.frozen, "baseline": self.baseline.title, "arms": rows}
        write_study(self.directory, results)
        return results
