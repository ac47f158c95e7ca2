"""`hrvrl-fast segment`: an artery/vein mask for each photograph, and its scores where the truth is known."""

from functools import partial
from pathlib import Path

from hrvrl_fast.data.photos import assign_output_stems
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.segmenter import DEFAULT_SEGMENTER, Segmenter
from hrvrl_fast.outputs.bulk_job import (
    BulkJob,
    Outcome,
    Paths,
    find_input_photos,
    find_paired_masks,
    get_model_identity,
    to_path_list,
)
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.outputs.segmentations import SUMMARIES, SegmentationWriter, get_image_names
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.tables.records import SegmentationRecord


def segment(
    inputs: Paths,
    output: str | Path,
    model: str | Path = DEFAULT_SEGMENTER,
    *,
    truth: str | Path | None = None,
    av_convention: str = "rite",
    overlays: bool = False,
    device: str = "auto",
    gate: bool = True,
    overwrite: bool = False,
) -> Outcome:
    """Write an artery/vein mask for each photograph. Repeating an interrupted call resumes it.

    Args:
        inputs: A file or a directory of photographs, or an iterable of them.
        output: The directory for the masks and `segmentations.csv`.
        model: A model directory, a finished run or a bundled model's name. It must have a segmenter.
        truth: A directory of true masks to score against. It implies `overlays`.
        av_convention: The colour convention of the masks in `truth`.
        overlays: Whether to write `report.html`, with each mask drawn over its photograph.
        device: "auto", "cpu", "cuda" or "cuda:N".
        gate: Whether an image that shows no gradable fundus is `ungradable`.
        overwrite: Whether to replace or remove files that this command did not write for these inputs, or that were
            changed since. An input is never replaced.

    Returns:
        The number of rows with each status and, with `truth`, the content of `scores.json` as `scores`.

    Raises:
        HrvrlError: An argument is invalid, writing the output would lose data, or no photograph or true mask is usable.
    """
    destination, overlays = Output.for_directory(Path(output), "segment", SUMMARIES, overwrite), overlays or bool(truth)
    photos = find_input_photos(inputs := to_path_list(inputs), destination)
    stems, masks = assign_output_stems(photos), find_paired_masks(photos, truth) if truth else []
    settings = get_model_identity(model), gate, overlays, bool(truth), av_convention
    job = BulkJob(destination, SegmentationRecord, photos, settings, stems, masks, get_image_names)
    job.check_output(inputs, [truth])
    writer = SegmentationWriter(job, av_convention, overlays)
    with Segmenter(model, device, gate) as segmenter:
        records = map_parallel(writer.write_images, job.enumerate_results(segmenter.segment(job.pending_paths)))
        outcome = job.run("Segmenting", records, partial(writer.write_summaries, model))
    if outcome.scores and not outcome.scores["photographs"]:
        raise HrvrlError(f"{truth}: none of its masks could be used; the predicted masks are in {output}")
    return outcome
