import pytest
import timm
import torch

from hrvrl_fast.models.conversion import convert_timm_weights
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.heads import ProjectionHead
from hrvrl_fast.models.initialization import initialize_network
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, SegmenterSpec
from tools.random_weights import create_random_network, randomize_parameters


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", ["tiny", "atto"])
def test_encoder_matches_timm(size):
    reference = randomize_parameters(timm.create_model(f"convnext_{size}"))
    encoder = Encoder(size).eval()
    encoder.load_state_dict(convert_timm_weights(reference.state_dict()))
    x = torch.randn(2, 48, 80, 3)
    expected = reference.stages[:3](reference.stem(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
    torch.testing.assert_close(encoder(x), expected, atol=1e-4, rtol=1e-4)


def test_tiny_parameter_count_matches_the_paper():
    assert sum(parameter.numel() for parameter in Encoder("tiny").parameters()) == 12_348_000


def test_autocast_keeps_the_residual_stream_in_fp32():
    encoder, x = randomize_parameters(Encoder("atto")), torch.randn(1, 32, 32, 3)
    with torch.autocast("cpu", torch.bfloat16):
        maps = encoder.compute_pyramid(x)
    assert {level.dtype for level in maps} == {torch.float32}
    assert torch.equal(maps[0], encoder.compute_pyramid(x)[0])
    assert 0 < (maps[-1] - encoder(x)).abs().mean() < 0.03


def test_drop_path_rises_linearly_and_applies_only_in_training():
    encoder, x = randomize_parameters(Encoder("tiny")), torch.randn(1, 16, 16, 3).expand(4, -1, -1, -1)
    encoder.set_drop_path(0.8)
    assert encoder.drop_path_rates == pytest.approx(torch.linspace(0, 0.8, 18)[:15].tolist())
    assert encoder(x).std(0).max() < 1e-5
    assert encoder.train()(x).std(0).mean() > 0.1


@pytest.mark.parametrize("head_type", ["probe", "mlp"])
def test_head_gradient_matches_autograd(head_type):
    head = create_random_network(ModelSpec("atto", ClassifierSpec(("a", "b", "c"), head_type))).head
    embedding = 3 * torch.randn(4, 160) + 1
    expected = torch.autograd.functional.jacobian(lambda e: head(e).sum(0), embedding).transpose(0, 1)
    torch.testing.assert_close(head.compute_gradient(embedding), expected, atol=1e-5, rtol=1e-4)


def test_projection_head_returns_unit_vectors():
    vectors, logits = ProjectionHead(160)(torch.randn(5, 160))
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(5))
    assert (vectors.shape, logits.shape) == ((5, 128), (5, 2))


def test_context_has_no_initial_effect_and_gets_no_gradient():
    network = initialize_network("random", "atto", segmenter=SegmenterSpec(context=True))
    x, context = torch.randn(2, 2, 32, 32, 3)
    logits, distance = network.segment_vessels(x, context)
    assert (logits.shape, distance.shape) == ((2, 3, 32, 32), (2, 3, 16, 16))
    assert torch.equal(logits, network.segment_vessels(x, -context)[0])
    logits.square().mean().backward()
    assert network.segmenter.fusion.scales.grad.abs().min() > 0
    assert all(parameter.grad is None for parameter in network.segmenter.context_encoder.parameters())
    randomize_parameters(network)
    assert not torch.allclose(network.segment_vessels(x, context)[0], network.segment_vessels(x, -context)[0])


def test_context_encoder_is_a_moving_average():
    network = initialize_network("random", "atto", segmenter=SegmenterSpec(context=True))
    current, average = network.encoder.stem.conv.weight, network.segmenter.context_encoder.stem.conv.weight
    assert torch.equal(current, average)
    current.data += 1
    network.update_context(0.9)
    torch.testing.assert_close(average, current.detach() - 0.9)
