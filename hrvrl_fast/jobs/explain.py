"""`hrvrl-fast explain`: Shapley values and maps for each photograph, and a report."""

from functools import partial
from pathlib import Path

from hrvrl_fast.data.lesions import LesionDirectory
from hrvrl_fast.data.photos import EXTENSIONS, assign_output_stems, list_files
from hrvrl_fast.inference.screener import Screener, choose_segmenter
from hrvrl_fast.inference.segmenter import DEFAULT_SEGMENTER
from hrvrl_fast.outputs.bulk_job import (
    BulkJob,
    Outcome,
    Paths,
    find_input_photos,
    find_paired_masks,
    get_file_identity,
    get_model_identity,
    to_path_list,
)
from hrvrl_fast.outputs.explanations import (
    SUMMARIES,
    ExplanationWriter,
    get_image_names,
    read_other_run,
    read_photo_labels,
)
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.runtime.plan import Precision
from hrvrl_fast.runtime.redaction import redact_path
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.spec import ModelSpec, locate_model, require_classifier
from hrvrl_fast.tables.labels import Columns
from hrvrl_fast.tables.records import ExplanationRecord


def explain(
    inputs: Paths,
    model: str | Path,
    output: str | Path,
    *,
    av: str | Path | None = None,
    av_convention: str = "rite",
    segmenter: str | Path | None = None,
    class_name: str | None = None,
    labels: str | Path | None = None,
    columns: Columns | None = None,
    lesions: str | Path | None = None,
    against: str | Path | None = None,
    deletion: bool = False,
    device: str = "auto",
    precision: Precision = "auto",
    gate: bool = True,
    overwrite: bool = False,
) -> Outcome:
    """Write each photograph's Shapley values and maps, and a report. Repeating an interrupted call resumes it.

    Args:
        inputs: A file or a directory of photographs, or an iterable of them.
        model: A model directory, a finished run or a bundled model's name. It must have a classifier.
        output: The directory for the report, the tables and the maps.
        av: A directory of artery/vein masks. Without it, a segmenter finds the vessels.
        av_convention: The colour convention of the masks in `av`.
        segmenter: The segmenter to use. The default is that of `model` if it has one, or else "av-atto".
        class_name: The class or label to explain, "predicted" or "referral". The default is "referral" if the model has
            a referral threshold, and otherwise "predicted".
        labels: A label table. The shares are then grouped by label, not by predicted class.
        columns: The image and label columns of the table `labels`.
        lesions: A directory of lesion masks or LabelMe files to score the maps against.
        against: The output directory of another call with `lesions`, whose scores are compared with these.
        deletion: Whether to run the deletion test.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The type of the matrix products. "auto" is the fastest float type that agrees with fp32.
        gate: Whether an image that shows no gradable fundus is `ungradable`.
        overwrite: Whether to replace or remove files that this command did not write for these inputs, or that were
            changed since. An input is never replaced.

    Returns:
        The number of rows with each status, and the content of `scores.json` as `scores`.

    Raises:
        HrvrlError: An argument is invalid, writing the output would lose data, or no photograph is usable.
    """
    classifier = require_classifier(ModelSpec.read(locate_model(model)), model)
    segmenter = choose_segmenter(model, segmenter or DEFAULT_SEGMENTER)
    destination = Output.for_directory(Path(output), "explain", SUMMARIES, overwrite)
    photos = find_input_photos(inputs := to_path_list(inputs), destination)
    stems, masks = assign_output_stems(photos), find_paired_masks(photos, av) if av else []
    annotations = LesionDirectory(Path(lesions), photos) if lesions else None
    photo_labels = read_photo_labels(Path(labels), photos, columns, classifier) if labels else []
    other_scores = read_other_run(Path(against), photos) if against else {}

    vessels = av_convention if av else get_model_identity(segmenter)
    lesion_files = lesions and [get_file_identity(path) for path in list_files(Path(lesions), EXTENSIONS | {".json"})]
    settings = get_model_identity(model), precision, gate, vessels, class_name, lesion_files, deletion
    job = BulkJob(destination, ExplanationRecord, photos, settings, stems, masks, get_image_names)
    job.check_output(inputs, [av, lesions, labels])
    writer = ExplanationWriter(job, classifier, photo_labels, annotations, redact_path(against or ""), other_scores)
    source = f"the masks in {redact_path(av)}" if av else f"the segmenter {redact_path(segmenter)}"
    description = f"Model {redact_path(model)}, with vessels from {source}"
    with Screener(model, device, precision, segmenter, gate) as screener:
        pending_masks = writer.select_pending_masks() if av else None
        results = screener.explain(job.pending_paths, pending_masks, class_name, av_convention)
        items = (
            (index, result, screener.deletion_curves(result).tolist() if deletion and result.ok else [])
            for index, result in job.enumerate_results(results)
        )
        records = map_parallel(writer.write_images, items)
        return job.run("Explaining", records, partial(writer.write_summaries, description))
