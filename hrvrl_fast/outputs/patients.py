"""The assignment of photographs to patients for `predict --patients`, and each patient's referral decision."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hrvrl_fast.data.photos import PhotoFile
from hrvrl_fast.errors import HrvrlError, UnreadableError, format_names
from hrvrl_fast.inference.results import Prediction
from hrvrl_fast.runtime.files import unescape_cell
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.runtime.threads import map_parallel
from hrvrl_fast.tables.labels import Columns, find_image_column, normalize_labels, read_table
from hrvrl_fast.tables.names import match_names
from hrvrl_fast.tables.patients import MAX_PATIENT_PHOTO_COUNT, NO_PATIENTS, identify_photos

# What anonymisers and cameras write for every patient.
_PLACEHOLDER_ID = re.compile(r"\W*(anon(ymous|ymi[sz]ed)?|de-?identified|removed|unknown|none|null|n/?a)?\W*", re.I)


@dataclass(frozen=True)
class Patients:
    ids: list[str]  # one for each photograph
    missing_counts: Counter[str] = field(default_factory=Counter)  # by patient: in the table, but not in the input


def find_patients(
    photos: Sequence[PhotoFile], source: str | Path, columns: Columns, write_patient_ids: bool = False
) -> Patients:
    """Assign `photos` to patients by `source`: a table, "names" such as `10_left.jpg`, "folders" or "dicom".

    Raises `HrvrlError` if a photograph has no patient, since it might be the one that refers its patient.
    """
    if source == "dicom":
        return Patients(_read_dicom_patients(photos, write_patient_ids))
    if source == "names":
        names, pattern = [photo.name for photo in photos], columns.patient_pattern
        patients = Patients(
            names if pattern == NO_PATIENTS else [item.patient for item in identify_photos(names, pattern)]
        )
        cause = "its name has no identifier beside an eye, as 10_left has; give --patient-pattern, or a table"
    elif source == "folders":
        patients = Patients([photo.name.rpartition("/")[0] or photo.path.absolute().parent.name for photo in photos])
        cause = "it has no parent directory"
    else:
        patients, cause = _read_patient_table(photos, Path(source), columns), f"{source} gives none; add it there"
    if "" in patients.ids:
        raise HrvrlError(f"{photos[patients.ids.index('')].path}: has no patient, since {cause}")
    return patients


def _read_patient_table(photos: Sequence[PhotoFile], path: Path, columns: Columns) -> Patients:
    table = read_table(path, columns)
    image_column, cells = find_image_column(path, table, columns), table.columns
    patient_column = columns.find_heading(path, "patient", [heading for heading in cells if heading != image_column])
    if patient_column is None:
        raise HrvrlError(f"{path}: has no patient column; give --patient-column, one of {format_names([*cells])}")
    by_name: dict[str, str] = {}
    names = map(unescape_cell, cells[image_column])
    for name, patient in zip(names, normalize_labels(cells[patient_column]), strict=True):
        if name and by_name.setdefault(name, patient) != patient:
            raise HrvrlError(f"{path}: {name!r} has two patients, {by_name[name]!r} and {patient!r}")
    table_ids, rows = list(by_name.values()), match_names([photo.name for photo in photos], list(by_name), table=path)
    ids = ["" if row is None else table_ids[row] for row in rows]
    return Patients(ids, Counter(table_ids) - Counter(ids))


def _read_dicom_patients(photos: Sequence[PhotoFile], write_patient_ids: bool) -> list[str]:
    """Group `photos` by PatientID and its issuer. A group's label is its first photograph's name, or its PatientID.

    A digest of the PatientID is no alternative: the identifiers are few enough to try them all.
    """
    from hrvrl_fast.data.dicom import DicomPatient, read_dicom_patient  # pydicom is slow to import

    def read_patient(photo: PhotoFile) -> DicomPatient:
        try:
            patient = read_dicom_patient(photo.path)
            if _PLACEHOLDER_ID.fullmatch(patient.patient_id):
                raise UnreadableError("its PatientID is empty or a placeholder")
        except UnreadableError as error:
            raise HrvrlError(
                f"{photo.path}: has no patient, since {error}; move it out of the input, or give --patients TABLE"
            ) from None
        return patient

    keys: list[tuple[str, str]] = []
    first_names: dict[tuple[str, str], str] = {}
    birth_dates: dict[tuple[str, str], tuple[str, str]] = {}  # and the photograph that gave it
    for photo, patient in zip(photos, map_parallel(read_patient, photos), strict=True):
        keys.append(key := (patient.patient_id, patient.issuer))
        first_names.setdefault(key, photo.name)
        if digits := re.sub(r"\D", "", patient.birth_date):
            first_digits, name = birth_dates.setdefault(key, (digits, photo.name))
            if digits != first_digits:
                raise HrvrlError(
                    f"{photo.path}: has the PatientID of {name} but another birth date; give --patients TABLE"
                )
    for key, count in Counter(keys).items():
        if count > MAX_PATIENT_PHOTO_COUNT:
            log.warning("%d photographs have the PatientID of %s, and count as one patient.", count, first_names[key])
    if not write_patient_ids:
        return [first_names[key] for key in keys]
    issuer_counts = Counter(patient_id for patient_id, _ in first_names)
    return [f"{number} ({issuer})" if issuer and issuer_counts[number] > 1 else number for number, issuer in keys]


@dataclass
class PatientDecision:
    """A row of the patient table. `refer_left` and `refer_right` are None without a known photograph of that eye."""

    patient: str
    refer: bool
    reason: str
    referral_score: float | None
    ok: int
    ungradable: int
    unreadable: int
    missing: int
    refer_left: bool | None
    refer_right: bool | None


def decide_patients(
    patients: Patients, names: Sequence[str], predictions: Iterable[Prediction]
) -> Iterator[PatientDecision]:
    """`refer` is False only if every photograph of the patient was graded, and none is referable.

    A photograph's eye is its DICOM laterality, or else the eye token of its item in `names`.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    max_scores: dict[str, float] = {}
    eye_decisions: dict[tuple[str, str], bool] = {}
    for patient, identity, result in zip(patients.ids, identify_photos(names), predictions, strict=True):
        counts[patient][result.status] += 1
        eye = patient, result.eye or identity.eye
        eye_decisions[eye] = eye_decisions.get(eye, False) or bool(result.refer)
        if result.referral_score is not None:
            counts[patient]["referable"] += bool(result.refer)
            max_scores[patient] = max(max_scores.get(patient, 0.0), result.referral_score)
    for patient, count in counts.items():
        count["missing"] = patients.missing_counts[patient]
        causes = "referable", "ungradable", "unreadable", "missing"
        reason = ", ".join(f"{count[cause]} {cause}" for cause in causes if count[cause])
        yield PatientDecision(
            patient=patient,
            refer=bool(reason),
            reason=reason,
            referral_score=max_scores.get(patient),
            **{name: count[name] for name in ("ok", *causes[1:])},
            refer_left=eye_decisions.get((patient, "left")),
            refer_right=eye_decisions.get((patient, "right")),
        )
