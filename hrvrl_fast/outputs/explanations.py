"""The tables and images of `explain`, and the scores of the cohort."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.data.lesions import LesionDirectory
from hrvrl_fast.data.photos import PhotoFile
from hrvrl_fast.data.png import encode_map
from hrvrl_fast.data.provenance import describe_mask_mismatch
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.explain import lesions
from hrvrl_fast.explain.deletion import FRACTIONS, compute_curve_area, summarize_deletion
from hrvrl_fast.explain.maps import MAP_NAMES
from hrvrl_fast.explain.shapley import QUARTILES, SUBSETS, summarize_shares
from hrvrl_fast.inference.explanation import Explanation
from hrvrl_fast.outputs.bulk_job import BulkJob, write_table
from hrvrl_fast.regions import BACKGROUND, REGIONS
from hrvrl_fast.reports.explanation import write_report
from hrvrl_fast.reports.gallery import PAGE_PATTERN, REPORT_FILE, SCORES_FILE
from hrvrl_fast.reports.montages import render_explanation_montage
from hrvrl_fast.runtime.files import escape_cell, format_number, open_table_writer, unescape_cell, write_json
from hrvrl_fast.runtime.redaction import redact_message
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.tables.label_map import apply_label_map, check_categorical, check_label_scale
from hrvrl_fast.tables.label_table import match_labels
from hrvrl_fast.tables.labels import Columns, read_table, sort_classes
from hrvrl_fast.tables.predictions import format_prediction_row, get_prediction_columns
from hrvrl_fast.tables.records import ExplanationRecord, LesionScores

TABLE_FILE, SHARES_FILE, LESIONS_FILE, DELETION_FILE = "explanations.csv", "shares.csv", "lesions.csv", "deletion.csv"
SUMMARIES = TABLE_FILE, SHARES_FILE, LESIONS_FILE, DELETION_FILE, SCORES_FILE, REPORT_FILE, PAGE_PATTERN
GROUPINGS = {"classification": "Predicted class", "multilabel": "Explained label", "regression": "Target"}


def get_image_names(stem: str) -> list[str]:
    """Return the names of a photograph's montage and maps."""
    return [f"pictures/{stem}.jpg", *(f"maps/{name}/{stem}.png" for name in MAP_NAMES)]


def read_other_run(directory: Path, photos: list[PhotoFile]) -> dict[str, LesionScores]:
    """Read the lesion scores, by photograph name, in `directory`. They must include one of `photos`."""
    path = directory / LESIONS_FILE
    if not path.is_file():
        raise HrvrlError(f"{directory}: has no {LESIONS_FILE}; it must be the output of a finished `explain --lesions`")
    scores: dict[str, LesionScores] = defaultdict(dict)
    columns = read_table(path, Columns()).columns
    try:
        for image, name, *cells in zip(*(columns[key] for key in ("image", "lesion", *lesions.COLUMNS)), strict=True):
            values = (float(cell.replace(",", ".") or "nan") for cell in cells)
            scores[unescape_cell(image)][unescape_cell(name)] = dict(zip(lesions.COLUMNS, values, strict=True))
    except (KeyError, ValueError) as error:
        raise HrvrlError(f"{path}: not as `explain --lesions` wrote it ({error!r})") from error
    if not any(photo.name in scores for photo in photos):
        raise HrvrlError(f"{path}: scores none of these photographs, such as {photos[0].name}")
    return dict(scores)


def read_photo_labels(path: Path, photos: list[PhotoFile], columns: Columns | None, spec: ClassifierSpec) -> list[str]:
    """Return each photograph's label in the table `path`, or "". A label that is not a class is a group of its own.

    Raises `HrvrlError` if no photograph has a label, or if the labels could be mistaken for the classes of `spec`.
    """
    columns = columns or Columns()
    match = match_labels([photo.name for photo in photos], path, columns, "the input")
    table_labels = apply_label_map(match.table.labels, columns.label_map)
    check_categorical(table_labels, columns.label_map, path, spec.classes)
    if spec.task == "classification":
        referable = spec.referral.classes if spec.referral else ()
        check_label_scale(table_labels, spec.classes, columns.label_map, path, referable, spec.display_names)
    if not any(labels := match.select_cells(table_labels)):
        raise HrvrlError(f"{path}: labels none of the photographs, such as {photos[0].name}; is it the right table?")
    return labels


@dataclass(frozen=True)
class ExplanationWriter:
    """Writes the files of `job`. `labels` has one item for each photograph, or is empty without a label table."""

    job: BulkJob[ExplanationRecord]
    classifier: ClassifierSpec
    labels: list[str]
    annotations: LesionDirectory | None
    against: str  # the name of another run, whose lesion scores are `other_scores`
    other_scores: dict[str, LesionScores]
    _mask_errors: dict[int, str] = field(default_factory=dict, init=False)  # by photograph index

    def select_pending_masks(self) -> list[Path | None]:
        """Return each pending photograph's mask, or None if `segment` wrote that mask for another photograph."""
        job, indices = self.job, self.job.pending_indices
        errors = map_parallel(lambda index: describe_mask_mismatch(job.photos[index].path, job.masks[index]), indices)
        self._mask_errors.update((index, error) for index, error in zip(indices, errors, strict=True) if error)
        return [None if index in self._mask_errors else job.masks[index] for index in indices]

    def write_images(self, item: tuple[int, Explanation, list[list[float]]]) -> ExplanationRecord:
        """Write one photograph's montage and maps. `item` is its index, its result and its deletion curves."""
        index, result, curves = item
        record = ExplanationRecord(result.status, result.reason, refer=result.refer, deletion_curves=curves)
        record.quality_score, record.eye = result.quality_score, result.eye or ""
        names, view, outline = get_image_names(self.job.stems[index]), result.view, None
        if view is None or result.target is None or result.strength is None:
            if index in self._mask_errors:
                record.reason += f"; {self._mask_errors[index]}"
            self.job.output.write_files(dict.fromkeys(names))
            return record
        if self.annotations:
            photo, frame = self.job.photos[index], view.frame
            try:
                masks = self.annotations.read_masks(photo, frame.shape)
                shapes = self.annotations.read_shapes(photo, frame.shape)
                record.lesions = lesions.score_lesions(view.heatmap, frame, masks, shapes)
            except HrvrlError as error:
                record.annotation_error = redact_message(str(error), [self.annotations.directory, photo.path.parent])
            if record.lesions:
                outline = frame.apply(np.logical_or.reduce(list(masks.values())) * np.uint8(255))
        montage = render_explanation_montage(view, result.target, result.strength, outline)
        contents = [montage, *map(encode_map, view.levels.values())]
        record.montage, record.files = names[0], self.job.output.write_files(dict(zip(names, contents, strict=True)))
        record.probabilities, record.subset_scores = result.outputs, list(result.subset_scores)
        record.outcome, record.explained_class = result.target.outcome, result.target.name
        record.has_evidence, record.strength = result.has_evidence, result.strength
        record.shapley, record.shares = list(result.shapley.values()), list(result.shares.values())
        record.has_vessels = bool(view.regions.min() < BACKGROUND)
        return record

    def write_summaries(self, description: str, directory: Path) -> str:
        """Write the tables, the scores and the report to `directory`, and return the report's name."""
        job, classifier, outcome = self.job, self.classifier, ""
        self._write_explanations(directory / TABLE_FILE)
        groups, lesion_scores, curves, without_vessels = defaultdict(list), {}, {}, []
        for index, record in enumerate(job.read_records()):
            outcome = record.outcome or outcome
            if any(record.shares):
                groups[self._get_group(index, record)].append(record.shares)
            if record.lesions:
                lesion_scores[record.name] = record.lesions
            if record.deletion_curves:
                curves[record.name] = np.array(record.deletion_curves)
            if record.status == "ok" and not record.has_vessels:
                without_vessels.append(record.name)

        notes = job.describe_annotation_errors("on lesions")
        if without_vessels:  # empty masks, or an untrained segmenter, could be misread as "vessels do not matter"
            examples = f"{len(without_vessels):,}, such as {without_vessels[0]}"
            notes.append(f"Photographs with no vessel, whose evidence all goes to the background: {examples}")
        order = dict.fromkeys([*classifier.classes, *sort_classes(groups), ""])
        shares = {name or "(no label)": np.array(groups[name]) for name in order if name in groups}
        scores = job.outcome.scores = {
            "counts": dict(job.outcome.counts),
            "notes": notes,
            "outcome": outcome,
            "display_names": dict(zip(classifier.classes, classifier.display_names, strict=False)),
            "grouping": "Label" if self.labels else GROUPINGS[classifier.task],
            "no_evidence": job.outcome.counts["ok"] - sum(map(len, shares.values())),
            "shares": _write_shares(directory / SHARES_FILE, shares),
        }
        if lesion_scores:
            scores["lesions"] = _write_lesions(directory / LESIONS_FILE, lesion_scores)
        if self.other_scores:
            scores |= {"against": self.against, "comparison": lesions.compare_lesions(lesion_scores, self.other_scores)}
        if curves:
            scores["deletion"] = _write_deletion(directory / DELETION_FILE, curves, classifier.task != "regression")
        write_json(directory / SCORES_FILE, scores)
        headline = f"{description}. Photographs: {job.outcome.format_counts()}."
        values = {"headline": headline, "labels": self.labels, "image_directory": job.output.directory}
        write_report(directory, job.read_records(), classifier, scores, shares, **values)
        return REPORT_FILE

    def _get_group(self, index: int, record: ExplanationRecord) -> str:
        """Return the name under which the shares of `record`, of the photograph at `index`, are summarised."""
        if self.labels:
            return self.labels[index]
        if self.classifier.task == "classification":
            return self.classifier.classes[np.argmax(record.probabilities)]
        return record.explained_class

    def _write_explanations(self, path: Path) -> None:
        region_columns = [f"{kind}_{region}" for kind in ("shapley", "share") for region in REGIONS]
        columns = ["explained_class", "has_evidence", *region_columns, *(f"f_{subset}" for subset in SUBSETS)]
        columns += ["outcome", "strength"]
        has_eyes = any(record.eye for record in self.job.read_records())
        header = get_prediction_columns(self.classifier) + columns + ["eye"] * has_eyes + ["label"] * bool(self.labels)
        with open_table_writer(path, header) as write_row:
            for index, row in enumerate(self.job.read_records()):
                prediction = format_prediction_row(
                    self.classifier, row.name, row.status, row.reason, row.probabilities, row.quality_score
                )
                cells = [""] * len(columns)
                if row.status == "ok":
                    numbers = map(format_number, [*row.shapley, *row.shares, *row.subset_scores])
                    cells = [escape_cell(row.explained_class), "yes" if row.has_evidence else "no", *numbers]
                    cells += [row.outcome, format_number(row.strength)]
                label = map(escape_cell, self.labels[index : index + 1])
                write_row([*prediction, *cells, *[row.eye] * has_eyes, *label])


def _write_shares(path: Path, shares: dict[str, np.ndarray]) -> dict[str, Any]:
    pairs = product((summary := summarize_shares(shares)).items(), REGIONS)
    rows = ([name, region, group["photographs"], *group[region].values()] for (name, group), region in pairs)
    write_table(path, ["class", "region", "photographs", "mean", *QUARTILES], rows)
    return summary


def _write_lesions(path: Path, scores: dict[str, LesionScores]) -> dict[str, Any]:
    rows = ([image, name, *row.values()] for image, by_type in scores.items() for name, row in by_type.items())
    write_table(path, ["image", "lesion", *lesions.COLUMNS], rows)
    return lesions.summarize_lesions(scores.values())


def _write_deletion(path: Path, curves: dict[str, np.ndarray], are_probabilities: bool) -> dict[str, Any]:
    items = ((image, *item) for image, pair in curves.items() for item in zip(("map", "random"), pair, strict=True))
    rows = ([image, order, compute_curve_area(curve), *curve] for image, order, curve in items)
    write_table(path, ["image", "order", "area", *(f"at_{fraction:g}" for fraction in FRACTIONS)], rows)
    return summarize_deletion(np.stack(list(curves.values())), are_probabilities)
