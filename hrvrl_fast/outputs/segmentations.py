"""The files that `segment` writes."""

from dataclasses import dataclass
from pathlib import Path

from hrvrl_fast.data.masks import apply_frame_to_labels, read_av, restore_labels, restore_strips
from hrvrl_fast.data.png import encode_mask
from hrvrl_fast.data.provenance import compute_photo_fingerprint, describe_mask_mismatch
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.results import Segmentation
from hrvrl_fast.outputs.bulk_job import BulkJob, write_table
from hrvrl_fast.outputs.journal import compute_digest
from hrvrl_fast.reports.gallery import PAGE_PATTERN, REPORT_FILE, SCORES_FILE
from hrvrl_fast.reports.montages import render_segmentation_montage
from hrvrl_fast.reports.segmentation import write_report
from hrvrl_fast.runtime.files import write_json
from hrvrl_fast.runtime.redaction import redact_path
from hrvrl_fast.stats.means import estimate_mean
from hrvrl_fast.stats.segmentation import SCORES, compute_segmentation_scores
from hrvrl_fast.tables.records import SegmentationRecord

TABLE_FILE = "segmentations.csv"
SUMMARIES = TABLE_FILE, SCORES_FILE, REPORT_FILE, PAGE_PATTERN


def get_image_names(stem: str) -> tuple[str, str]:
    """Return the names of a mask and its overlay. `explain --av` would pair an overlay that contained `stem`."""
    return f"{stem}.png", f"overlays/{compute_digest(stem)[:16]}.jpg"


@dataclass(frozen=True)
class SegmentationWriter:
    """Writes the files of `job`, whose `masks` are the true masks in the convention `av_convention`."""

    job: BulkJob[SegmentationRecord]
    av_convention: str
    has_overlays: bool

    def write_images(self, item: tuple[int, Segmentation]) -> SegmentationRecord:
        """Write and score one photograph's mask and overlay. `item` is its index and its result."""
        job, (index, result) = self.job, item
        frame, probabilities, (mask, overlay) = result.frame, result.probabilities, get_image_names(job.stems[index])
        record, contents = SegmentationRecord(result.status, result.reason), dict.fromkeys((mask, overlay))
        if frame and probabilities is not None and result.photo is not None:
            record.mask, compiled, truth = mask, bool(result.plan and result.plan.compiled_loading), None
            path, strips = job.photos[index].path, restore_strips(probabilities, frame, compiled)
            contents[mask] = encode_mask(frame.shape, strips, compiled, compute_photo_fingerprint(path))
            if job.masks and (true_mask := job.masks[index]):
                try:
                    if mismatch := describe_mask_mismatch(path, true_mask):
                        raise HrvrlError(mismatch)
                    truth = read_av(true_mask, self.av_convention, frame.shape, path)
                    labels = restore_labels(probabilities, frame, compiled=compiled)
                    is_artery = frame.restore(probabilities[0] - probabilities[1]) >= 0
                    record.scores = compute_segmentation_scores(labels, is_artery, truth)
                except HrvrlError as error:
                    record.annotation_error = str(error)
            elif job.masks:
                record.annotation_error = "has no true mask"
            if self.has_overlays:
                record.montage, planes = overlay, [restore_labels(probabilities, frame, frame)]
                planes += [] if truth is None else [apply_frame_to_labels(truth, frame)]
                contents[overlay] = render_segmentation_montage(result.photo, frame.compute_fundus_mask(), planes)
        record.files = job.output.write_files(contents)
        return record

    def write_summaries(self, model: str | Path, directory: Path) -> str:
        """Write the table, the scores and the report to `directory`, and return the name of the main file."""
        job, columns = self.job, SCORES if self.job.masks else ()
        rows = (
            [row.name, row.status, row.reason or row.annotation_error, row.mask, *map(row.scores.get, columns)]
            for row in job.read_records()
        )
        write_table(directory / TABLE_FILE, ["image", "status", "reason", "mask", *columns], rows)
        if job.masks:
            scored = [record.scores for record in job.read_records() if record.scores]
            job.outcome.scores = {
                "photographs": len(scored),
                "not_scored": len(job.photos) - len(scored),
                **{name: estimate_mean([scores[name] for scores in scored]) for name in SCORES},
                "notes": job.describe_annotation_errors("against the truth"),
            }
            write_json(directory / SCORES_FILE, job.outcome.scores)
        if self.has_overlays:
            headline = f"Model {redact_path(model)}. Photographs: {job.outcome.format_counts()}."
            values = {"headline": headline, "image_directory": job.output.directory}
            write_report(directory, job.read_records(), len(job.photos), job.outcome.scores, **values)
        return REPORT_FILE if self.has_overlays else TABLE_FILE
