import shutil
from dataclasses import replace

import pytest

from hrvrl_fast.jobs.export import export_model
from hrvrl_fast.spec import ModelSpec
from tests.engines.tensorrt.conftest import sample_inputs  # noqa: F401
from tests.models.graph_cache import cache_exported_graphs  # noqa: F401


@pytest.fixture(scope="package")
def exported_directory(classifier_model, model, segmenter_model, tmp_path_factory):
    """An export of `classifier_model` that was then given the temperature and the referral threshold of `model`."""
    directory = tmp_path_factory.mktemp("export") / "exported"
    export_model(classifier_model, directory, segmenter=segmenter_model)
    replace(ModelSpec.read(directory), classifier=ModelSpec.read(model).classifier).write(directory)
    return directory


@pytest.fixture
def directory_copy(exported_directory, tmp_path):
    return shutil.copytree(exported_directory, tmp_path / "exported")
