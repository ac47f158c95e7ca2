import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

from hrvrl_fast.cli import main
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.runtime.environment import get_environment
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, SegmenterSpec
from tools.random_weights import create_random_network
from tools.synthetic import write_av_data

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HRVRL_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    get_environment.cache_clear()


@pytest.fixture
def set_environment(monkeypatch):
    """Return a function that sets environment variables for one test, and makes the package read them again."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        get_environment.cache_clear()

    yield set_variables
    get_environment.cache_clear()


@pytest.fixture(scope="session")
def real_data():
    """The public data sets, where a copy lies beside the checkout or at HRVRL_FAST_DATA."""
    directory = Path(os.environ.get("HRVRL_FAST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real data: set HRVRL_FAST_DATA")
    return directory


@pytest.fixture(scope="session")
def cli():
    """Run a command in this process and check its exit status. A traceback fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def _saved(directory, spec):
    save_model(create_random_network(spec), directory / "model")
    return directory / "model"


@pytest.fixture(scope="session")
def classifier_model(tmp_path_factory):
    spec = ModelSpec("atto", ClassifierSpec(("0", "1", "2"), input_size=128))
    return _saved(tmp_path_factory.mktemp("classifier"), spec)


@pytest.fixture(scope="session")
def segmenter_model(tmp_path_factory):
    return _saved(tmp_path_factory.mktemp("segmenter"), ModelSpec("atto", segmenter=SegmenterSpec(256)))


@pytest.fixture(scope="session")
def av_data(tmp_path_factory):
    return write_av_data(tmp_path_factory.mktemp("av"), 3, width=360, height=320)
