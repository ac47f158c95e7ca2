"""Adds the int8 calibration to a model directory, from photograph files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.data.loading import Framed, load_framings
from hrvrl_fast.datasets.preparation import PreparedDataset
from hrvrl_fast.engines.pytorch.int8_calibration import Example, calibrate_int8, get_unsupported_reason
from hrvrl_fast.errors import HrvrlError, UngradableError, UnreadableError
from hrvrl_fast.inference.segmenter import Segmenter
from hrvrl_fast.runtime.plan import INT8_CALIBRATION_PHOTO_COUNT, MIN_INT8_PHOTO_COUNT
from hrvrl_fast.runtime.progress import log, track_progress
from hrvrl_fast.runtime.threads import map_in_batches
from hrvrl_fast.spec import DEFAULT_SEGMENTER, ModelSpec

MAX_MASKED_PHOTO_COUNT = 160  # segmenting a photograph costs more than verifying it


def add_int8_calibration(
    directory: Path,
    paths: Sequence[str | Path],
    targets: Sequence[int | np.ndarray] | np.ndarray,
    segmenter_model: str | Path = DEFAULT_SEGMENTER,
    device: str = "cpu",
) -> bool:
    """Run `calibrate_int8` on the photographs at `paths`, in that order, skipping any that cannot be graded.

    `targets` holds each photograph's `Example.target`. `segmenter_model` finds the regions, on `device`.
    Raises `HrvrlError` if `get_unsupported_reason` gives a reason, or the segmenter cannot be opened.
    """
    spec = ModelSpec.read(directory)
    if reason := get_unsupported_reason(spec, len(paths), device):
        raise HrvrlError(f"int8 was not calibrated: {reason}")

    def generate_examples() -> Iterator[Example]:
        with (
            Segmenter(segmenter_model, device, gate=False) as segmenter,
            track_progress("Calibrating int8", len(paths), "photographs") as advance,
        ):
            plan = segmenter.plan_job(min(len(paths), MAX_MASKED_PHOTO_COUNT))
            framings, example_count = [(spec.framing, spec.input_size), segmenter.framing], 0

            def load_photo(index: int) -> tuple[list[Framed], Any] | None:
                with suppress(UnreadableError, UngradableError):
                    return load_framings(paths[index], framings, compiled=plan.compiled_loading), targets[index]
                return None

            for batch in map_in_batches(load_photo, range(len(paths)), plan.batch_size, plan.worker_count, False):
                loaded = list(filter(None, batch))
                pairs = [pair for pair, _ in loaded[: max(MAX_MASKED_PHOTO_COUNT - example_count, 0)]]
                regions = iter(np.asarray(segmenter.submit_regions(pairs, spec.framing, plan)) if pairs else ())
                for (framed, _), target in loaded:
                    yield Example(framed.pixels, next(regions, None), target)
                example_count += len(loaded)
                advance(len(batch))

    return calibrate_int8(directory, generate_examples())


def calibrate_run_int8(
    directory: Path, data: PreparedDataset, segmenter_model: str | Path, seed: int, device: str
) -> None:
    """Calibrate a run's model in `directory` on training photographs, and verify it on the whole validation set.

    Further training photographs supplement a small validation set. If this is not possible, the reason is only logged.
    """
    random = np.random.default_rng(seed)
    training, validation = (random.permutation(data.get_rows(split)) for split in ("train", "val"))
    training_count = max(INT8_CALIBRATION_PHOTO_COUNT, MIN_INT8_PHOTO_COUNT - len(validation))
    rows = np.concatenate([training[:training_count], validation])
    paths, targets = data.cases["path"].iloc[rows].tolist(), data.get_targets(rows)
    try:
        add_int8_calibration(directory, paths, targets, segmenter_model, device)
    except HrvrlError as error:
        log.info("%s", error)
