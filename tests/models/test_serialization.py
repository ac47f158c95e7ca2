import json
import shutil

import pytest
import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.models.serialization import load_model, save_model
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Referral, SegmenterSpec
from tools.random_weights import create_random_network


def test_model_round_trips_exactly(tmp_path):
    classifier = ClassifierSpec(("a", "é"), "mlp", "pad", 64, 1.5, Referral(("é",), 0.3, 0.9))
    network = create_random_network(ModelSpec("atto", classifier, SegmenterSpec(64, context=True), {"init": "random"}))
    save_model(network, tmp_path / "m")
    loaded = load_model(tmp_path / "m")
    assert loaded.spec == network.spec
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert not any(parameter.requires_grad for parameter in loaded.segmenter.context_encoder.parameters())
    with pytest.raises(HrvrlError, match="already exists"):
        save_model(network, tmp_path / "m")


def test_half_storage_keeps_the_head_in_fp32(tmp_path, classifier_model):
    network = load_model(classifier_model)
    save_model(network, tmp_path / "m", half=True)
    loaded = load_model(tmp_path / "m")
    assert torch.equal(loaded.head.out.weight, network.head.out.weight)
    assert torch.equal(loaded.encoder.stem.conv.weight, network.encoder.stem.conv.weight.half().float())


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda directory: edit_config(directory, format_version=99), "format version 99.*upgrade"),
        (lambda directory: edit_config(directory, size="tiny"), "do not fit the model"),
        (lambda directory: edit_config(directory, size="huge"), "damaged settings"),
        (lambda directory: (directory / "config.json").write_text("{"), "not valid JSON"),
        (lambda directory: (directory / "model.safetensors").open("r+b").truncate(10**6), "truncated.*copy the model"),
        (lambda directory: (directory / "model.safetensors").unlink(), "missing"),
    ],
)
def test_damaged_model_names_the_cause(tmp_path, classifier_model, damage, message):
    damage(shutil.copytree(classifier_model, tmp_path / "m"))
    with pytest.raises(HrvrlError, match=message):
        load_model(tmp_path / "m")


def test_initial_model_sets_the_size(segmenter_model):
    network = initialize_network(segmenter_model, classifier=ClassifierSpec(("a", "b")))
    assert (network.spec.size, network.segmenter) == ("atto", None)
    torch.testing.assert_close(network.encoder.state_dict(), load_model(segmenter_model).encoder.state_dict())
    with pytest.raises(HrvrlError, match="of size atto"):
        initialize_network(segmenter_model, "tiny")
