"""The two `study` jobs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hrvrl_fast.datasets.layouts import Dataset
from hrvrl_fast.outputs.study_run import Arm, Study, list_pretrained_arms
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ModelSpec, locate_model
from hrvrl_fast.training.finetuning_options import FinetuneOptions
from hrvrl_fast.training.settings import Runtime


def study_label_efficiency(
    dataset: Dataset,
    output: str | Path,
    options: FinetuneOptions,
    runtime: Runtime | None = None,
    fractions: Sequence[float] = (0.1, 0.2, 0.5, 1.0),
    repeats: int = 1,
) -> dict[str, Any]:
    """Train `repeats` times on each of the nested `fractions` of the training set, and compare each with the largest.

    The other arguments and the errors are those of `finetune`. Returns the results in the study's run.json.
    """
    arms = [Arm(f"labels-{100 * f:g}", f"{100 * f:g}%", options.init, f) for f in sorted(set(fractions))]
    return Study("label-efficiency", Path(output), arms, arms[-1], repeats, options).run_arms(dataset, runtime)


def study_ablation(
    dataset: Dataset, output: str | Path, options: FinetuneOptions, runtime: Runtime | None = None, repeats: int = 1
) -> dict[str, Any]:
    """Train `repeats` times from random weights, ImageNet's and each stage of `options.init`; ImageNet is the baseline.

    The other arguments and the errors are those of `finetune`. Returns the results in the study's run.json.
    """
    arms = [Arm("random", "Random", "random"), Arm("imagenet", "ImageNet", "imagenet")]
    if options.init in ("random", "imagenet"):
        log.warning("Only random and ImageNet weights are compared; give a pretraining run as --init to add its stages")
    else:
        arms += list_pretrained_arms(model := locate_model(options.init))
        options = replace(options, size=options.size or ModelSpec.read(model).size)
    return Study("ablation", Path(output), arms, arms[1], repeats, options).run_arms(dataset, runtime)
