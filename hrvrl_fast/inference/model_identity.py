"""The name and the hash by which a result identifies its model."""

import hashlib
import json
import os
from pathlib import Path

from hrvrl_fast.engines import get_weights_hash
from hrvrl_fast.engines.base import BaseEngine, SegmenterEngine
from hrvrl_fast.spec import RUN_FILE


def get_model_name(directory: Path) -> str:
    """Return the last component of the model `directory`, or of the run that contains it."""
    path = Path(os.path.abspath(directory))
    is_run = path.name == "model" and (path.parent / RUN_FILE).is_file()
    return os.fsencode((path.parent if is_run else path).name).decode(errors="backslashreplace")


def compute_model_hash(directory: Path, engine: BaseEngine) -> str:
    """Return a SHA-256 digest of the weights, classes and calibration that `engine` has loaded from `directory`."""
    is_segmenter = isinstance(engine, SegmenterEngine)
    values: list[object] = [get_weights_hash(directory, is_segmenter)]
    if not is_segmenter and (classifier := engine.spec.classifier):
        referral = classifier.referral and (classifier.referral.classes, classifier.referral.threshold)
        values += [classifier.classes, classifier.temperature, classifier.thresholds, referral]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
