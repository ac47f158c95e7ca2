import csv
import shutil
from dataclasses import replace

import pytest

from hrvrl_fast import Screener
from hrvrl_fast.inference import pipeline
from hrvrl_fast.spec import ModelSpec, Referral
from tools.synthetic import write_av_data

PHOTO_COUNT = 6


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def approximate_floats(values):
    """Return a copy of the dictionary `values` whose floats, also in nested dictionaries, compare within 1e-4."""
    return {
        key: pytest.approx(value, abs=1e-4) if isinstance(value, float | dict) else value
        for key, value in values.items()
    }


def with_settings(model, directory, **changes):
    """Copy `model` to `directory`, with `changes` to its classifier spec."""
    shutil.copytree(model, directory, dirs_exist_ok=True)
    spec = ModelSpec.read(model)
    replace(spec, classifier=replace(spec.classifier, **changes)).write(directory)
    return directory


@pytest.fixture(scope="session")
def eyes(tmp_path_factory):
    return write_av_data(tmp_path_factory.mktemp("eyes"), PHOTO_COUNT, width=320, height=280, grade=2)


@pytest.fixture(scope="session")
def photos(eyes):
    return sorted((eyes / "images").iterdir())


@pytest.fixture(scope="session")
def masks(eyes):
    return sorted((eyes / "av").iterdir())


@pytest.fixture
def own_eyes(eyes, tmp_path):
    """A copy of `eyes` that a test may change."""
    return shutil.copytree(eyes, tmp_path / "eyes")


@pytest.fixture(scope="session")
def model(classifier_model, tmp_path_factory):
    """A calibrated classifier with a referral threshold that no graded photograph reaches."""
    referral = Referral(("2",), 0.999, 0.9)
    return with_settings(classifier_model, tmp_path_factory.mktemp("referring"), temperature=1.7, referral=referral)


@pytest.fixture(scope="session")
def screener(model, segmenter_model):
    with Screener(model, "cpu", "fp32", segmenter_model) as screener:
        yield screener


@pytest.fixture
def loaded(monkeypatch):
    """The names of the photographs that get decoded."""
    names, open_image = [], pipeline.open_image
    monkeypatch.setattr(pipeline, "open_image", lambda path: names.append(path.name) or open_image(path))
    return names
