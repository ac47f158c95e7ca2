"""The outputs of a fine-tuning run: the calibrated model, its prediction tables and its loss curves."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.outputs.runs import Run, list_differences, open_run, read_run_record
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.calibration import fit_temperature
from hrvrl_fast.stats.outputs import compute_outputs
from hrvrl_fast.stats.referral import fit_referral
from hrvrl_fast.stats.thresholds import fit_multilabel
from hrvrl_fast.tables.label_map import resolve_display_names
from hrvrl_fast.tables.predictions import STATUSES, write_predictions
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.finetuning import Finetuning, InitialEncoder
from hrvrl_fast.training.finetuning_options import FinetuneOptions

SPLIT_DIRECTORIES = {"val": "validation", "test": "test"}
PREDICTIONS_FILE = "predictions.csv"
DEFAULT_SENSITIVITY = 0.9  # of a referral threshold


def train_classifier(run: Run, initial: InitialEncoder, data: PreparedDataset, options: FinetuneOptions) -> None:
    """Train from `initial`, and write the calibrated model and its validation and test predictions into `run`."""
    training = Finetuning(initial, data, options.resolve_recipe(), options.seed)
    training.run_phases(run.directory)
    run.results.update(training.to_summary())
    test_rows = [row for row in np.flatnonzero(data.cases["split"] == "test") if row in data.store.slots]
    scored_rows = np.array([*data.get_rows("val"), *test_rows])
    logits = np.full((len(data.cases), len(data.classes)), np.nan)
    logits[scored_rows] = training.compute_logits(scored_rows)
    if not np.isfinite(logits[scored_rows]).all():
        raise HrvrlError(f"{run.directory}: the model's outputs are not finite; try a lower --rate, or without --amp")
    run_on_rank_zero(lambda: _write_outputs(run, training, logits, options))


def train_nested_run(
    directory: Path,
    title: str,
    settings: dict[str, Any],
    initial: InitialEncoder,
    data: PreparedDataset,
    options: FinetuneOptions,
) -> None:
    """Start or resume one of the runs of a study or of cross-validation in `directory`, unless it is finished."""
    if (saved := run_on_rank_zero(lambda: read_run_record(directory))).get("finished"):
        if list_differences(saved["plan"], settings):
            raise HrvrlError(f"{directory}: was trained with other settings; repeat its command, or remove it")
        return
    log.info("%s: %d photographs", title, len(data.get_rows("train")))
    with open_run(directory, "finetune", settings, initial.plan.device) as run:
        run_on_rank_zero(lambda: data.write_manifest(directory))
        train_classifier(run, initial, data, options)
        run.results["calibration"] = options.describe_calibration()


def _write_outputs(run: Run, training: Finetuning, logits: np.ndarray, options: FinetuneOptions) -> None:
    spec, classifier = training.network.spec, _calibrate_classifier(training, logits, options)
    origin = {**training.to_summary(), "seed": options.seed, "recipe": asdict(training.recipe)}
    training.network.spec = replace(spec, classifier=classifier, origin={**spec.origin, "finetuning": origin})
    save_model(training.network, run.model_directory)
    for split, name in SPLIT_DIRECTORIES.items():
        _write_table(run.directory / name / PREDICTIONS_FILE, classifier, training.data, split, logits)
    if training.history.training:
        from hrvrl_fast.reports.curves import save_loss_curves

        save_loss_curves(run.directory / "curves.png", training.history.training, training.history.validation)


def _calibrate_classifier(training: Finetuning, logits: np.ndarray, options: FinetuneOptions) -> ClassifierSpec:
    """Fit the temperature and the thresholds on the validation rows of `logits`. Regression has neither."""
    data, rows = training.data, training.data.get_rows("val")
    logits, targets, patients = logits[rows], data.get_targets(rows), data.cases["patient"].to_numpy()[rows]
    spec = replace(training.classifier, display_names=resolve_display_names(options.class_names, data.classes))
    if spec.task == "regression":
        return spec
    if spec.task == "multilabel":
        return fit_multilabel(spec, logits, targets, options.sensitivity, patients)
    spec = replace(spec, temperature=fit_temperature(logits, targets))
    if not (referable := options.resolve_referable(data.classes)):
        return spec
    sensitivity = options.sensitivity or DEFAULT_SENSITIVITY
    referral = fit_referral(compute_outputs(spec, logits), targets, spec.classes, referable, sensitivity, patients)
    return replace(spec, referral=referral)


def _write_table(path: Path, spec: ClassifierSpec, data: PreparedDataset, split: str, logits: np.ndarray) -> None:
    """Write the predictions of `split`, with rows for ungraded photographs and for unlabelled test photographs."""
    cases = data.cases.copy()
    cases.loc[~np.isnan(logits[:, 0]), ["status", "reason"]] = "ok", ""
    cases = cases[(cases["split"] == split) & cases["status"].isin(STATUSES)]
    if len(cases):
        images, statuses, reasons, patients = (
            cases[name].tolist() for name in ("image", "status", "reason", "patient")
        )
        labels = cases["label"].tolist() if data.values is None else data.values[cases.index]
        outputs = compute_outputs(spec, logits[cases.index])
        write_predictions(path, spec, images, outputs, statuses, reasons, labels, patients if any(patients) else None)
