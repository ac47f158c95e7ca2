import copy
import io
import pickle
import subprocess
import sys

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from hrvrl_fast import HrvrlError, Screener, load_encoder
from hrvrl_fast.models.conversion import convert_timm_weights
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.ops.cpu import backward, features
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tools.random_weights import create_random_network, randomize_parameters
from tools.synthetic import draw_fundus, save_image


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def convnext():
    torch.manual_seed(0)
    return randomize_parameters(timm.create_model("convnext_atto"))


@pytest.fixture(scope="module")
def model(convnext, tmp_path_factory):
    network, directory = Network(ModelSpec("atto")), tmp_path_factory.mktemp("backbone") / "model"
    network.encoder.load_state_dict(convert_timm_weights(convnext.state_dict()))
    save_model(network, directory)
    return directory


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    return [save_image(directory / f"class{i % 2}" / f"{i}.png", draw_fundus(i, 320, 288)[0]) for i in (0, 2, 1)]


def compute_timm_features(convnext, x):
    return convnext.stages[:3](convnext.stem(x))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("shape", [(48, 80), (61, 35)])
def test_outputs_and_gradients_match_timm(convnext, model, fused, shape):
    encoder, x = load_encoder(model, fused=fused), torch.randn(2, 3, *shape, requires_grad=True)
    expected, direction = compute_timm_features(convnext, x), torch.randn(2, encoder.num_features)
    torch.testing.assert_close(encoder.forward_features(x), expected, atol=1e-4, rtol=1e-4)
    assert encoder.forward_features(x).is_contiguous()
    convnext.zero_grad()
    (expected.mean((2, 3)) * direction).sum().backward()
    expected_input_gradient, x.grad = x.grad, None
    (encoder(x) * direction).sum().backward()
    torch.testing.assert_close(x.grad, expected_input_gradient, atol=1e-4, rtol=1e-3)
    gradients = {name: p.grad for name, p in convnext.named_parameters() if p.grad is not None}
    actual = {name: p.grad for name, p in encoder.encoder.named_parameters()}
    torch.testing.assert_close(actual, convert_timm_weights(gradients), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not features.supports_dtype(torch.float32), reason="this CPU has no fused kernels")
@pytest.mark.parametrize(("fused", "training", "call_count"), [(True, True, 10), (True, False, 10), (False, True, 0)])
def test_fused_selects_the_kernels_in_both_modes(model, monkeypatch, fused, training, call_count):
    calls, run_block = [], backward.run_differentiable_block
    monkeypatch.setattr(backward, "run_differentiable_block", lambda *args: calls.append(1) or run_block(*args))
    with torch.inference_mode():
        load_encoder(model, fused=fused).train(training)(torch.randn(1, 3, 32, 32))
    assert len(calls) == call_count


def test_an_optimizer_trains_it_inside_another_module(model):
    encoder = load_encoder(model, drop_path=0.1)
    network, x = nn.Sequential(encoder, nn.Linear(encoder.num_features, 2)).train(), torch.randn(4, 3, 32, 32)
    network[1].requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(encoder.parameters(), 3e-4), []
    for _ in range(10):
        losses.append(nn.functional.cross_entropy(network(x), torch.tensor([0, 1, 0, 1])))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.2 * losses[0]
    assert not torch.equal(network(x), network(x)) and torch.equal(network.eval()(x), network(x))


def test_copies_are_equal_and_independent(model):
    encoder, x, buffer = load_encoder(model), torch.randn(1, 3, 32, 32), io.BytesIO()
    expected = encoder(x)
    torch.save(encoder.state_dict(), buffer)
    restored = load_encoder("random", size="atto")
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    copies = copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder)), restored
    encoder.encoder.stages[2].blocks[0].scale.data.zero_()
    assert not torch.equal(encoder(x), expected)
    assert all(torch.equal(other(x), expected) and other.transform == encoder.transform for other in copies)


def test_compiles_to_one_graph(convnext, model):
    encoder, x = load_encoder(model).train(), torch.randn(2, 3, 32, 32)
    actual = torch.compile(encoder, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(actual, compute_timm_features(convnext, x).mean((2, 3)), atol=1e-4, rtol=1e-4)
    actual.sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02), (torch.float64, 1e-5)])
def test_converts_to_another_dtype(model, dtype, tolerance):
    encoder, x = load_encoder(model), torch.randn(1, 3, 32, 32)
    expected = encoder(x).to(dtype)
    torch.testing.assert_close(encoder.to(dtype)(x.to(dtype)), expected, atol=tolerance, rtol=tolerance)


def test_a_hook_on_feature_map_receives_the_gradient(model):
    encoder, maps = load_encoder(model), []
    encoder.feature_map.register_forward_hook(lambda module, inputs, output: maps.append(output))
    (gradient,) = torch.autograd.grad(encoder(torch.randn(1, 3, 32, 32)).sum(), maps)
    assert torch.equal(gradient, torch.full((1, 160, 2, 2), 0.25))


@pytest.mark.parametrize("framing", ["disc", "pad"])
def test_transform_in_workers_gives_the_embeddings_of_screener(photos, tmp_path, framing):
    spec = ModelSpec("atto", ClassifierSpec(("0", "1"), framing=framing, input_size=64))
    save_model(create_random_network(spec), tmp_path / "model")
    encoder = load_encoder(tmp_path / "model")
    with Screener(tmp_path / "model", "cpu", precision="fp32", gate=False) as screener:
        expected = torch.stack([torch.from_numpy(result.embedding) for result in screener.embed(photos)])
    dataset = ImageFolder(photos[0].parents[1], pickle.loads(pickle.dumps(encoder.transform)))
    context = "fork" if sys.platform == "linux" else None  # the other start methods import torch in each worker
    ((x, _),) = DataLoader(dataset, batch_size=3, num_workers=1, multiprocessing_context=context, timeout=120)
    assert x.shape == (3, 3, 64, 64)
    torch.testing.assert_close(encoder(x), expected, atol=1e-4, rtol=1e-4)


def test_transform_accepts_every_source(model, photos):
    transform, pixels = load_encoder(model).transform, draw_fundus(0, 320, 288)[0]
    expected = transform(photos[0])
    sources = photos[0].read_bytes(), Image.fromarray(pixels), pixels, torch.from_numpy(pixels).permute(2, 0, 1)
    assert expected.shape == (3, 512, 512) and all(torch.equal(transform(source), expected) for source in sources)


def test_invalid_inputs_are_named(model, tmp_path):
    encoder = load_encoder(model)
    for x in (
        torch.zeros(1, 32, 32, 3),
        torch.zeros(3, 32, 32),
        torch.zeros(1, 3, 8, 8),
        torch.zeros(1, 3, 32, 32).byte(),
    ):
        with pytest.raises(HrvrlError, match=r"float tensor \[B, 3, H, W\]"):
            encoder(x)
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(HrvrlError, match=r"broken\.png: "):
        encoder.transform(tmp_path / "broken.png")
    with pytest.raises(HrvrlError, match="uint8 tensor"):
        encoder.transform(torch.zeros(3, 64, 64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"size": "tiny"}, "is of size atto"), ({"size": "huge"}, "size must be"), ({"drop_path": 1}, "drop_path must")],
)
def test_invalid_arguments_are_named(model, arguments, message):
    with pytest.raises(HrvrlError, match=message):
        load_encoder(model, **arguments)


def test_importing_load_encoder_does_not_import_torch():
    code = "import sys; from hrvrl_fast import load_encoder; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
