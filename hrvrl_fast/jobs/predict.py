"""`hrvrl-fast predict`: a table with one row for each photograph."""

from pathlib import Path

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.screener import Screener
from hrvrl_fast.outputs.bulk_job import BulkJob, Outcome, Paths, find_input_photos, get_model_identity, to_path_list
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.outputs.patients import find_patients
from hrvrl_fast.outputs.predictions import SUFFIXES, PredictionWriter, create_prediction_record, get_patient_file_name
from hrvrl_fast.runtime.plan import Precision
from hrvrl_fast.spec import ModelSpec, locate_model, require_classifier
from hrvrl_fast.tables.labels import Columns
from hrvrl_fast.tables.records import PredictionRecord


def predict(
    inputs: Paths,
    model: str | Path,
    output: str | Path,
    *,
    device: str = "auto",
    precision: Precision = "auto",
    gate: bool = True,
    patients: str | Path | None = None,
    columns: Columns | None = None,
    overwrite: bool = False,
    write_patient_ids: bool = False,
) -> Outcome:
    """Grade photographs, and write one row for each. Repeating an interrupted call resumes it.

    Args:
        inputs: A file or a directory of photographs, or an iterable of them.
        model: A model directory, a finished run or a bundled model's name. It must have a classifier.
        output: The table to write, `FILE.csv` or `FILE.jsonl`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The type of the matrix products. "auto" is the fastest float type that agrees with fp32.
        gate: Whether an image that shows no gradable fundus is `ungradable`.
        patients: A table, "names", "folders" or "dicom". `FILE.patients.csv` or `FILE.patients.jsonl` then has a
            referral decision for each patient.
        columns: The image and patient columns of the table `patients`, or the patient pattern for "names".
        overwrite: Whether to replace or remove files that this command did not write for these inputs, or that were
            changed since. An input is never replaced.
        write_patient_ids: Whether `patients="dicom"` labels a patient by PatientID, not by the first photograph's name.

    Returns:
        The number of rows with each status, and the elapsed time.

    Raises:
        HrvrlError: An argument is invalid, writing the output would lose data, or no photograph is usable.
    """
    destination = Output.for_file(Path(output), "predict", SUFFIXES, [get_patient_file_name(Path(output))], overwrite)
    classifier = require_classifier(ModelSpec.read(locate_model(model)), model)
    if patients and classifier.task != "classification":
        raise HrvrlError(f"{model}: is a {classifier.task} model, which makes no referral decision; omit --patients")
    if write_patient_ids and patients != "dicom":
        raise HrvrlError(f"write_patient_ids needs patients='dicom', not {patients!r}")
    if patients and not classifier.referral:
        raise HrvrlError(f"{model}: has no referral threshold; fit one with `hrvrl-fast calibrate`")
    if columns and columns.patient_pattern is not None and patients != "names":
        raise HrvrlError(f"columns.patient_pattern needs patients='names', not {patients!r}")
    photos = find_input_photos(inputs := to_path_list(inputs), destination)
    assignment = find_patients(photos, patients, columns or Columns(), write_patient_ids) if patients else None
    job = BulkJob(destination, PredictionRecord, photos, (get_model_identity(model), precision, gate))
    job.check_output(inputs, [patients])
    with Screener(model, device, precision, gate=gate) as screener:
        writer = PredictionWriter(job, classifier, assignment, screener.model_name, screener.model_hash)
        records = map(create_prediction_record, screener.predict(job.pending_paths))
        return job.run("Predicting", records, writer.write_summaries)
