"""`import`, on checkpoints in the layout of HRVRL's authors."""

import argparse
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tools.random_weights import randomize_parameters


@pytest.fixture(scope="module")
def reference_model():
    """The authors' classifier, built from torchvision's layers."""
    torch.manual_seed(0)
    head = nn.LayerNorm(384, 1e-6), nn.Flatten(), nn.Linear(384, 384), nn.BatchNorm1d(384), nn.GELU(), nn.Linear(384, 3)
    features = torchvision.models.convnext_tiny().features[:6]
    return randomize_parameters(nn.ModuleDict({"sn_unet": features, "head": nn.Sequential(*head)}))


def test_imported_classifier_matches_torchvision(tmp_path, cli, reference_model):
    torch.save(
        {"model": reference_model.state_dict(), "args": argparse.Namespace(lr=5e-4), "epoch": 3}, tmp_path / "best.pth"
    )
    cli("import", tmp_path / "best.pth", "-o", tmp_path / "m", "--classes", "a,b,c", "--framing", "pad")
    network, x = load_model(tmp_path / "m"), torch.randn(2, 48, 48, 3)
    expected = reference_model.head(reference_model.sn_unet(x.permute(0, 3, 1, 2)).mean((2, 3)))
    torch.testing.assert_close(network.compute_scores(network.encoder(x))[0], expected, atol=1e-4, rtol=1e-4)
    assert network.spec.classifier == ClassifierSpec(("a", "b", "c"), "mlp", "pad")
    assert (
        "3 outputs" in cli("import", tmp_path / "best.pth", "-o", tmp_path / "n", "--classes", "a,b", status=1).output
    )


def test_pretraining_checkpoint_imports_as_an_encoder(tmp_path, cli, reference_model):
    state = {f"sn_unet.{name}": value for name, value in reference_model.sn_unet.state_dict().items()}
    torch.save(state | {"decoder.weight": torch.ones(1)}, tmp_path / "g.pkl")
    assert "no classifier" in cli("import", tmp_path / "g.pkl", "-o", tmp_path / "m").output
    assert torch.equal(load_model(tmp_path / "m").encoder.stem.conv.weight, reference_model.sn_unet[0][0].weight)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_import_runs_no_code_and_reports_invalid_files(tmp_path, cli):
    torch.save({"model": FileCreatingPickle(tmp_path / "touched")}, tmp_path / "code.pth")
    torch.save({"weight": torch.ones(5000)}, tmp_path / "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:9000])
    for name, message in {"code": "could run code", "other": "not an HRVRL", "cut": "truncated"}.items():
        assert message in cli("import", tmp_path / f"{name}.pth", "-o", tmp_path / "m", status=1).output
    assert not (tmp_path / "touched").exists() and not (tmp_path / "m").exists()


@pytest.mark.parametrize("numpy_module", [b"numpy.core", b"numpy._core"])
def test_stage_1_checkpoint_with_numpy_values_imports_as_an_encoder(tmp_path, cli, reference_model, numpy_module):
    head = nn.Sequential(nn.LayerNorm(384), nn.Flatten(), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 128))
    model = nn.ModuleDict({"sn_unet": reference_model.sn_unet, "head": head, "head2": nn.Linear(384, 2)})
    optimizer, schedule = torch.optim.AdamW(model.parameters()), np.linspace(4e-3, 0, 5)
    optimizer.param_groups[0].update(lr=schedule[1], weight_decay=np.float32(0.05))
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "schedule": schedule}
    torch.save(content | {"args": argparse.Namespace(input_size=256), "epoch": np.int64(3)}, tmp_path / "saved.pth")
    with zipfile.ZipFile(tmp_path / "saved.pth") as source, zipfile.ZipFile(tmp_path / "stage1.pth", "w") as target:
        for name in source.namelist():  # NumPy 1 names its module `core`
            target.writestr(name, source.read(name).replace(b"numpy._core", numpy_module))
    assert "no classifier" in cli("import", tmp_path / "stage1.pth", "-o", tmp_path / "m").output
    assert torch.equal(load_model(tmp_path / "m").encoder.stem.conv.weight, reference_model.sn_unet[0][0].weight)
    assert (
        "omit --input-size"
        in cli("import", tmp_path / "stage1.pth", "-o", tmp_path / "n", "--input-size=256", status=1).output
    )


@pytest.mark.parametrize(
    ("saved", "options", "expected", "warning"),
    [
        ({"input_size": 224, "data_path": "/data/APTOS2019/"}, [], ("pad", 224), ""),
        ({"input_size": 384, "data_path": "/laptop/IDRID/"}, [], ("center", 384), ""),
        ({"input_size": 224, "data_path": "APT"}, ["--framing=center"], ("center", 224), "trained with --framing pad"),
        ({}, ["--framing=pad", "--input-size=448"], ("pad", 448), ""),
        ({}, [], ("center", 512), "does not record --input-size"),
    ],
)
def test_preprocessing_follows_the_saved_options(tmp_path, cli, reference_model, saved, options, expected, warning):
    torch.save({"model": reference_model.state_dict(), "args": argparse.Namespace(**saved)}, tmp_path / "best.pth")
    result = cli("import", tmp_path / "best.pth", "-o", tmp_path / "m", *options)
    spec = ModelSpec.read(tmp_path / "m")
    assert (spec.framing, spec.input_size) == expected
    assert "{1} px with {0} framing".format(*expected) in result.stdout
    assert warning in result.stderr and bool(warning) == bool(result.stderr)


@pytest.mark.parametrize("input_size", [299, "224"])
def test_unsupported_saved_input_size_is_an_error(tmp_path, cli, reference_model, input_size):
    args = argparse.Namespace(input_size=input_size, data_path="IDRID")
    torch.save({"model": reference_model.state_dict(), "args": args}, tmp_path / "best.pth")
    assert "set --input-size" in cli("import", tmp_path / "best.pth", "-o", tmp_path / "m", status=1).output
    assert not (tmp_path / "m").exists()


def test_code_inside_a_numpy_array_is_not_run(tmp_path, cli, reference_model):
    array = np.array([FileCreatingPickle(tmp_path / "touched")])
    torch.save({"model": reference_model.state_dict(), "optimizer": array}, tmp_path / "code.pth")
    assert "could run code" in cli("import", tmp_path / "code.pth", "-o", tmp_path / "m", status=1).output
    assert not (tmp_path / "touched").exists()
