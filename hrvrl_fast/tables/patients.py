"""The patient and the eye that a photograph's name encodes, by an eye token or by `--patient-pattern`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hrvrl_fast.data.photos import strip_extension
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables.names import normalize_text

# In order of precedence, for a name with several tokens such as `12_OD_r1`. OI is the Spanish "ojo izquierdo".
EYE_TOKENS: dict[str, Literal["left", "right"]] = {
    "left": "left",
    "right": "right",
    "os": "left",
    "oi": "left",
    "od": "right",
    "le": "left",
    "re": "right",
    "l": "left",
    "r": "right",
}
NO_PATIENTS = "none"  # the pattern that makes each photograph its own patient
MAX_PATIENT_PHOTO_COUNT = 50  # an identifier with more photographs is more likely a site, a camera or a year

# A token touches no letter, and only digits may follow it within its field.
_EYE_TOKEN = re.compile(rf"(?<![^\W\d_])({'|'.join(EYE_TOKENS)})(?:[ _-]?eye)?(?=(\d*)(?:[\W_]|$))")
_NEXT_IDENTIFIER = re.compile(r"[\W_]*(?:(?:fundus|patient|id)[\W_]+)*([^\W\d_]*\d[^\W_]*)")
_PRECEDENCE = {token: index for index, token in enumerate(EYE_TOKENS)}
_SEPARATORS = " _-.,([#"


@dataclass(frozen=True)
class PhotoIdentity:
    """The `patient`, in lower case with its leading zeros, and the `eye` of a photograph. Each is "" if unknown."""

    patient: str = ""
    eye: Literal["left", "right", ""] = ""


def normalize_path(name: str) -> str:
    """Return `name` in lower case, with "/" between its directories and without its extension."""
    return strip_extension(normalize_text(name).replace("\\", "/"))


def compile_patient_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `--patient-pattern`. Raises HrvrlError if it is invalid, or if its patient group is ambiguous."""
    try:
        regex = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise HrvrlError(f"--patient-pattern '{pattern}' is not a valid regular expression: {error}") from error
    if regex.groups > 1 and "patient" not in regex.groupindex:
        raise HrvrlError(
            f"--patient-pattern '{pattern}' has {regex.groups} groups; write the patient's as (?P<patient>...)"
        )
    return regex


def _search_patient(name: str, pattern: str) -> str:
    """Return the group `patient` of `pattern` in `name`, else its only group, else the whole match."""
    regex, text = compile_patient_pattern(pattern), normalize_text(name).replace("\\", "/")
    if "/" not in pattern:  # otherwise `(\d+)` would match a class directory
        text = text.rpartition("/")[2]
    match = regex.search(strip_extension(text)) or regex.search(text)
    if not match or not (patient := match[regex.groupindex.get("patient", regex.groups)]):
        raise HrvrlError(f"{name}: --patient-pattern '{pattern}' finds no patient in '{strip_extension(text)}'")
    return patient


def _split_at_eye(stem: str) -> tuple[str, Literal["left", "right", ""], str]:
    """Return the text before the eye token of `stem`, the eye, and the identifier that follows the token."""
    for match in sorted(_EYE_TOKEN.finditer(stem), key=lambda match: _PRECEDENCE[match[1]]):
        token, digit_count, prefix = match[1], len(match[2]), stem[: match.start()].rstrip(_SEPARATORS)
        follows_digit, following = re.search(r"\d", prefix), _NEXT_IDENTIFIER.match(stem, match.end())
        if len(token) == 1 and (digit_count > 2 if follows_digit else digit_count == 1):
            continue  # `2021r007` is one identifier, and `r2_007` has a retinopathy grade
        if len(token) > 2 or follows_digit or following or match.end() == len(stem):  # not `re_scan` or `le_mans`
            return prefix, EYE_TOKENS[token], following[1] if following else ""
    return "", "", ""


def parse_photo_name(name: str, pattern: str | None = None) -> PhotoIdentity:
    """Return the patient and the eye of one photograph. For a list of names, use `identify_photos`.

    The patient is the text before the eye token if that has a digit (`0149_OD_f_1`, `RET002OD`). Otherwise it extends
    to the identifier after the token (`left_12`). A directory such as `left/` gives the eye, but no patient.

    Args:
        name: A file name, with or without directories and an extension.
        pattern: A regular expression that gives the patient instead, or `NO_PATIENTS`. It is searched for in the file
            name, or in the whole of `name` if it contains "/", and ignores letter case.

    Raises:
        HrvrlError: `pattern` is invalid or does not match `name`.
    """
    identity = _parse_path(normalize_path(name))
    if pattern is None:
        return identity
    return PhotoIdentity("" if pattern == NO_PATIENTS else _search_patient(name, pattern), identity.eye)


def _parse_path(path: str) -> PhotoIdentity:
    """Return the identity that the eye token of the normalised `path` gives."""
    *directories, stem = path.split("/")
    prefix, eye, following = _split_at_eye(stem)
    if not eye and directories:
        eye = EYE_TOKENS.get(directories[-1].removesuffix("eye").rstrip(_SEPARATORS), "")
    if re.search(r"\d", prefix):
        return PhotoIdentity(prefix, eye)
    return PhotoIdentity(following and f"{prefix}_{following}".lstrip("_"), eye)


def identify_photos(names: Sequence[str], pattern: str | None = None) -> list[PhotoIdentity]:
    """Apply `parse_photo_name` to `names`, and discard the patients that the list as a whole contradicts.

    The 1 of `OD_1` is a counter if several directories have that name. The prefix of `site1_OD_0149` is not a patient
    if more than MAX_PATIENT_PHOTO_COUNT names share it. An empty name has no patient.
    """
    if pattern is not None:
        return [parse_photo_name(name, pattern) if name else PhotoIdentity() for name in names]
    paths = [normalize_path(name) for name in names]
    identities = [_parse_path(path) for path in paths]
    directory_counts = Counter(path.rpartition("/")[2] for path in set(paths))
    photo_counts = Counter(identity.patient for identity in identities)
    for index, (identity, path) in enumerate(zip(identities, paths, strict=True)):
        is_repeated = directory_counts[stem := path.rpartition("/")[2]] > 1
        is_frequent = photo_counts[identity.patient] > MAX_PATIENT_PHOTO_COUNT
        if identity.patient and (is_repeated or is_frequent):
            prefix, _, following = _split_at_eye(stem)
            if (is_repeated and identity.patient != prefix) or (is_frequent and len(following) > 2):
                identities[index] = replace(identity, patient="")
    return identities


def fill_patients(names: Sequence[str], patients: Sequence[str], pattern: str | None = None) -> list[str]:
    """Return the patients of `names` by `pattern` if given, else `patients` if any is known, else by eye tokens."""
    if pattern is None and any(patients):
        return list(patients)
    return [identity.patient for identity in identify_photos(names, pattern)]


def extend_patients(names: Sequence[str], patients: Sequence[str], eligible: Sequence[bool]) -> list[str]:
    """Give each `eligible` photograph with no patient that of the others whose names encode the same patient.

    A label table often omits an unreadable file such as `10_right`, which still counts for the patient of `10_left`.
    """
    rows = [row for row, patient in enumerate(patients) if eligible[row] and not patient]
    extended = list(patients)
    if rows and any(patients):
        parsed = [identity.patient for identity in identify_photos(names)]
        stated: dict[str, str] = {}
        for key, patient in zip(parsed, patients, strict=True):
            if key and patient and stated.setdefault(key, patient) != patient:
                stated[key] = ""  # the names do not identify the patients
        for row in rows:
            extended[row] = stated.get(parsed[row], "")
    return extended
