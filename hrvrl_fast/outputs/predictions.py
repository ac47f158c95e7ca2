"""The files that `predict` writes, as CSV or JSON Lines: a row for each photograph, and one for each patient."""

from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.inference.results import Prediction, create_predictions, get_ungraded_fields
from hrvrl_fast.outputs.bulk_job import BulkJob, write_table
from hrvrl_fast.outputs.patients import PatientDecision, Patients, decide_patients
from hrvrl_fast.runtime.files import escape_cell, open_table_writer, write_json_lines
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.tables.predictions import format_prediction_row, get_prediction_columns
from hrvrl_fast.tables.records import PredictionRecord

SUFFIXES = ".csv", ".jsonl"
RECORD_BATCH_SIZE = 1024


def get_patient_file_name(path: Path) -> str:
    return f"{path.stem}.patients{path.suffix.lower()}"


def create_prediction_record(result: Prediction) -> PredictionRecord:
    return PredictionRecord(
        result.status,
        result.reason,
        probabilities=result.outputs,
        quality_score=result.quality_score,
        eye=result.eye or "",
    )


@dataclass(frozen=True)
class PredictionWriter:
    """Writes the records of `job`, and with `patients` the patient table, in the format of the output's suffix."""

    job: BulkJob[PredictionRecord]
    classifier: ClassifierSpec
    patients: Patients | None
    model_name: str
    model_hash: str

    def write_summaries(self, directory: Path) -> str:
        """Write the files to `directory`, and return the name of the main one."""
        name, patient_file = self.job.output.summaries
        is_json = Path(name).suffix.lower() == ".jsonl"
        if is_json:
            write_json_lines(directory / name, self._generate_json_rows())
        else:
            self._write_csv(directory / name)
        if self.patients:
            names = [photo.name for photo in self.job.photos]
            decisions = decide_patients(self.patients, names, self._read_predictions())
            if is_json:
                write_json_lines(directory / patient_file, map(asdict, decisions))
            else:
                rows = (map(_format_flag, astuple(decision)) for decision in decisions)
                write_table(directory / patient_file, [item.name for item in fields(PatientDecision)], rows)
            log.info("Wrote %s.", self.job.output.directory / patient_file)
        return name

    def _read_predictions(self) -> Iterator[Prediction]:
        """Yield the results that the records were made from, without their paths and plans."""
        ungraded = Prediction(**get_ungraded_fields(self.classifier))
        for records in batched(self.job.read_records(), RECORD_BATCH_SIZE):
            outputs = np.array([record.probabilities for record in records if record.status == "ok"], np.float64)
            graded = iter(create_predictions(self.classifier, outputs.reshape(-1, len(self.classifier.classes))))
            for record in records:
                values: dict[str, Any] = {"status": record.status, "reason": record.reason, "eye": record.eye or None}
                yield replace(
                    next(graded) if record.status == "ok" else ungraded,
                    **values,
                    quality_score=record.quality_score,
                    model_name=self.model_name,
                    model_hash=self.model_hash,
                )

    def _generate_json_rows(self) -> Iterator[dict[str, Any]]:
        for index, result in enumerate(self._read_predictions()):
            patient = {"patient": self.patients.ids[index]} if self.patients else {}
            yield result.to_dict() | {"image": self.job.photos[index].name} | patient

    def _write_csv(self, path: Path) -> None:
        has_eyes = any(record.eye for record in self.job.read_records())
        columns = get_prediction_columns(self.classifier) + ["eye"] * has_eyes + ["patient"] * bool(self.patients)
        with open_table_writer(path, columns) as write_row:
            for index, row in enumerate(self.job.read_records()):
                cells = format_prediction_row(
                    self.classifier, row.name, row.status, row.reason, row.probabilities, row.quality_score
                )
                patient = [escape_cell(self.patients.ids[index])] if self.patients else []
                write_row(cells + [row.eye] * has_eyes + patient)


def _format_flag(value: object) -> object:
    return ("yes" if value else "no") if isinstance(value, bool) else value
