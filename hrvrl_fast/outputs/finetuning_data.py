"""The data in a fine-tuning run's directory: the decoded photographs, and the manifest of the split."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hrvrl_fast.data.loading import load_framed, load_framings
from hrvrl_fast.data.masks import restore_labels
from hrvrl_fast.datasets.decoded_cache import DecodedCache, write_decoded_cache
from hrvrl_fast.datasets.folds import add_folds
from hrvrl_fast.datasets.layouts import Dataset
from hrvrl_fast.datasets.preparation import PreparedDataset, log_manifest, prepare_dataset
from hrvrl_fast.inference.quality import survey_photos
from hrvrl_fast.inference.segmenter import Segmenter
from hrvrl_fast.outputs.runs import Run
from hrvrl_fast.regions import compute_region_bits
from hrvrl_fast.runtime.plan import should_compile_loading
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import Modality
from hrvrl_fast.training.finetuning import MAX_MASKED_PHOTOS
from hrvrl_fast.training.finetuning_options import FinetuneOptions

MAX_SURVEY_PHOTO_COUNT = 200


def prepare_run_data(
    run: Run, cases: pd.DataFrame, dataset: Dataset, options: FinetuneOptions, device: str
) -> PreparedDataset:
    """Decode `cases` into the scratch directory of `run`, audit and split them, and write data.csv. For rank 0 only."""
    directory = run.scratch_directory / "photographs"
    if not directory.exists():
        _decode_cases(cases, directory, options, device)
    source = dataset.labels or dataset.photos
    data = prepare_dataset(cases, DecodedCache.open(directory), options.seed, source, options.task)
    options.resolve_referable(data.classes)  # again, since a class may have lost all of its photographs
    if options.folds:
        data = add_folds(data, options.folds, options.seed, source)
    data.write_manifest(run.directory)
    log_manifest(data)
    return replace(data, modalities=_find_modalities(data, options.seed, device))


def _find_modalities(data: PreparedDataset, seed: int, device: str) -> tuple[Modality, ...]:
    """Return the modalities of a sample of the training photographs, which the model's gate will accept."""
    rows = np.random.default_rng(seed).permutation(data.get_rows("train"))[:MAX_SURVEY_PHOTO_COUNT]
    survey = survey_photos((data.store.read(row)[..., :3] for row in rows), device)
    if survey.modalities != ("color",):
        log.info("The model will accept the modalities of its training photographs: %s", ", ".join(survey.modalities))
    if survey.refused_fraction:
        log.info(
            "The quality gate of `predict` would refuse about %.0f%% of the training photographs; they are used here",
            max(100 * survey.refused_fraction, 1),
        )
    return survey.modalities


def _decode_cases(cases: pd.DataFrame, directory: Path, options: FinetuneOptions, device: str) -> None:
    recipe, paths = options.resolve_recipe(), cases["path"].tolist()
    size, has_regions = recipe.input_size, bool(recipe.augmentation.regions)
    is_used = (cases["status"] == "ok") | ((cases["split"] == "test") & (cases["path"] != ""))
    is_trained = is_used & cases["split"].isin(["train", "val"] if options.folds else ["train"])
    shuffled = np.random.default_rng(options.seed).permutation(np.flatnonzero(is_trained))
    segmented_rows = set(shuffled if recipe.epochs else shuffled[:MAX_MASKED_PHOTOS])  # a probe needs only a sample
    compiled = should_compile_loading(int(is_used.sum()))
    with Segmenter(options.segmenter, device, gate=False) if has_regions else nullcontext() as segmenter:

        def decode_row(row: int) -> np.ndarray:
            """Return RGB and, for a segmented row, the region bits that an explanation would use."""
            if not (segmenter and row in segmented_rows):
                return load_framed(paths[row], "disc", size, compiled=compiled).pixels
            photo, framed = load_framings(paths[row], [("disc", size), segmenter.framing], compiled=compiled)
            (probabilities,) = segmenter.compute_probabilities([framed], segmenter.plan_job(len(segmented_rows)))
            labels = restore_labels(probabilities, framed.frame, photo.frame, compiled)
            return np.dstack([photo.pixels, compute_region_bits(labels)])

        write_decoded_cache(directory, np.flatnonzero(is_used).tolist(), (size, size, 3 + has_regions), decode_row)
