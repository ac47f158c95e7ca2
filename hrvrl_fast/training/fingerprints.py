"""Digests of a run's inputs. They let the data of an unfinished run move, but not change."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.spec import BUNDLED_DIRECTORY, WEIGHTS_FILE, locate_model

REPLACED_MODELS = {"a16557e88278722e": "dr-atto"}  # the fingerprints of earlier releases' bundled weights


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a digest of the contents of `paths`, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def fingerprint_model(model: str | Path) -> str:
    """Return a digest of the weights of `model`. "imagenet" and "random" are returned unchanged."""
    return str(model) if model in ("imagenet", "random") else fingerprint_files([locate_model(model) / WEIGHTS_FILE])


def is_replaced_model(saved: object, current: object) -> bool:
    """Return whether the fingerprint `saved` is of a bundled model that the model with fingerprint `current` replaced.

    A run that started from it continues with the weights in its checkpoint.
    """
    name = REPLACED_MODELS.get(str(saved))
    return name is not None and current == fingerprint_model(BUNDLED_DIRECTORY / name)


def fingerprint_cases(cases: Any) -> str:
    """Return a digest of a DataFrame's names, labels and file sizes. Reading the files would delay every resumption."""
    sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in cases["path"]]
    table = cases[["image", "label", "patient", "split"]].assign(bytes=sizes)
    return hashlib.sha256(table.to_csv().encode()).hexdigest()[:16]


def require_disjoint_photos(held_out: Sequence[Path], training: Sequence[Path]) -> None:
    """Raise `HrvrlError` if a file in `held_out` is an exact copy of one in `training`."""
    path_by_digest = {fingerprint_files([path]): path for path in training if held_out}
    for path in held_out:
        if duplicate := path_by_digest.get(fingerprint_files([path])):
            raise HrvrlError(f"{path}: cannot be held out, since it is trained on as {duplicate}")
