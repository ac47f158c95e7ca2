import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

from hrvrl_fast.ops.autotune import inference_cases, training_cases
from hrvrl_fast.ops.gpu import depthwise, launch
from hrvrl_fast.ops.gpu.gelu import activate_hidden, gelu, gelu_derivative
from hrvrl_fast.ops.gpu.mlp import get_mlp_kernels
from hrvrl_fast.ops.gpu.norm import normalize_patches
from hrvrl_fast.ops.gpu.packed_depthwise import run_packed_depthwise
from hrvrl_fast.ops.gpu.stem import STEM_TILES, pack_stem, run_stem
from hrvrl_fast.ops.reference import block
from tests.ops.gpu.helpers import DEVICE, HALF_DTYPES, assert_tensors_close, compute_with_gradients

WIDTHS = [40, 80, 160, 96, 192, 384]
parametrize_half_dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES)


@pytest.fixture(autouse=True)
def include_tma_tiles(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(launch, "has_tma", lambda: True)


def check_kernels(case, tolerance, arguments=None, kernels=slice(None)):
    arguments = arguments or case.create_arguments(DEVICE)
    expected = case.bind_arguments(case.reference, arguments)()
    for kernel in list(case.kernels.values())[kernels]:
        assert_tensors_close(case.bind_arguments(kernel, arguments)(), expected, tolerance)


def get_epsilon(dtype):
    return torch.finfo(dtype).eps


@triton.jit
def apply_gelu(x, values, derivatives, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(values + index, gelu(tl.load(x + index)))
    tl.store(derivatives + index, gelu_derivative(tl.load(x + index)))


def test_gelu_matches_erf_gelu():
    x = torch.cat([torch.linspace(-12, 12, 4091), torch.tensor([0, 300, -300, 6e4, -6e4])]).to(DEVICE)
    values, derivatives = torch.empty(2, 4096, device=DEVICE)
    apply_gelu[(1,)](x, values, derivatives, 4096)
    exact, tripled = compute_with_gradients(functional.gelu, x.double())
    torch.testing.assert_close(values.double(), exact, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(derivatives.double(), tripled / 3, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("shape", "subsets"), [((14, 36, 44, 96), range(1, 8)), ((3, 4, 12, 40), None)])
def test_stem_is_as_exact_as_fp32(shape, subsets):
    check_kernels(inference_cases.create_stem_case(shape, torch.float32, subsets), 5e-6)
    check_kernels(inference_cases.create_stem_case(shape, torch.float16, subsets), get_epsilon(torch.float16))


def test_sides_with_partial_patches_are_rejected(inputs):
    with pytest.raises(ValueError, match="even sides"):
        normalize_patches(inputs.draw_normal(1, 2, 3, 40), torch.float16)
    weights = block.StemWeights(inputs.draw_layer(48, 40), *inputs.draw_normal(2, 40))
    with pytest.raises(ValueError, match="multiples of 4"):
        run_stem(inputs.draw_bytes(1, 6, 8, 3), None, (7,), pack_stem(weights), torch.float16, STEM_TILES[0])


@triton.jit
def apply_packed_gelu(x, bias, out, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(out + index[None, :], activate_hidden(tl.load(x + index[None, :]), tl.load(bias + index)))


@pytest.mark.filterwarnings("ignore:overflow")
def test_packed_gelu_is_within_fp16_rounding_even_where_the_cube_overflows():
    x = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([100, -100, 300, -300, 6e4, -6e4])]).half().to(DEVICE)
    out = torch.empty_like(x)
    apply_packed_gelu[(1,)](x.float(), torch.zeros_like(x), out, 4096)
    torch.testing.assert_close(out.double(), functional.gelu(x.double()), rtol=1e-3, atol=1e-3)


def convolve_in_fp64(x, weight, bias):
    planes = functional.conv2d(x.double().movedim(3, 1), weight.double(), bias.double(), padding=3, groups=x.shape[3])
    return planes.movedim(1, 3)


@pytest.mark.parametrize("shape", [(1, 1, 1, 40), (2, 2, 3, 8), (1, 5, 4, 24), (1, 10, 7, 16), (3, 4, 9, 6)])
def test_packed_depthwise_with_partial_strips_and_bands(inputs, shape):
    """Each of the 49 additions is rounded to fp16."""
    arguments = [tensor.half() for tensor in (inputs.draw_normal(*shape), *inputs.draw_block(shape[3])[:2])]
    expected = convolve_in_fp64(*arguments)
    assert_tensors_close([run_packed_depthwise(*arguments)], [expected], 3 * get_epsilon(torch.float16))


def check_depthwise_norm(arguments, dtype, tile_index):
    width = arguments[0].shape[3]
    actual = depthwise.run_depthwise_norm(*arguments, dtype, depthwise.get_depthwise_tiles(width)[tile_index])
    expected = functional.layer_norm(convolve_in_fp64(*arguments), [width], eps=1e-6)
    assert_tensors_close([actual], [expected], get_epsilon(dtype))


@parametrize_half_dtypes
@pytest.mark.parametrize(
    ("shape", "tile_index"),
    [
        ((1, 1, 1, 40), 1),
        ((2, 3, 9, 80), 1),
        ((1, 7, 5, 160), 0),
        ((1, 11, 3, 96), 0),
        ((1, 2, 7, 192), 1),
        ((1, 5, 6, 384), 1),
    ],
)
def test_depthwise_norm(inputs, shape, tile_index, dtype):
    check_depthwise_norm((inputs.draw_normal(*shape), *inputs.draw_block(shape[3])[:2]), dtype, tile_index)


@parametrize_half_dtypes
@pytest.mark.parametrize(("offset", "spread"), [(0, 1e6), (2000, 1), (0, 0)], ids=["huge", "far from 0", "constant"])
def test_depthwise_norm_keeps_its_statistics_in_fp32(inputs, offset, spread, dtype):
    taps, bias, *_ = inputs.draw_block(96)
    check_depthwise_norm((inputs.draw_normal(1, 3, 4, 96) * spread, taps, bias * spread + offset), dtype, 1)


def check_mlp_kernels(inputs, z, dtype, offset=0.0, packed=False):
    """With `packed`, `z` is not normalised, and the residual stream and GELU are in fp16."""
    (w1, b1), (w2, b2) = inputs.draw_block(z.shape[3])[2:]
    stream = torch.float16 if packed else torch.float32
    z, x = z.to(dtype), (inputs.draw_normal(*z.shape) / 4 + offset).to(stream)
    layers = block.Affine(w1.to(dtype), b1.to(stream)), block.Affine(w2.to(dtype), b2)
    expected = x - offset + block.mlp_reference(block.layer_norm(z) if packed else z.float(), *layers)
    for kernel in get_mlp_kernels(z.shape[3], dtype).values():
        actual = kernel(z, x, *layers, normalize=packed)
        assert actual.dtype == stream
        assert_tensors_close([actual - offset], [expected], (1 + packed) * get_epsilon(dtype))


@parametrize_half_dtypes
@pytest.mark.parametrize("width", [40, 160])
def test_mlp_keeps_an_fp32_residual_stream_in_fp32(inputs, width, dtype):
    check_mlp_kernels(inputs, inputs.draw_normal(1, 2, 3, width), dtype, offset=2000)


@pytest.mark.parametrize("width", WIDTHS)
def test_packed_mlp(inputs, width):
    z = inputs.draw_normal(*(3, 5, 9) if width < 100 else (1, 3, 5), width)
    check_mlp_kernels(inputs, 3 * z + 1, torch.float16, packed=True)


@pytest.mark.parametrize(("offset", "spread"), [(0, 1e4), (200, 4), (0, 0)], ids=["huge", "far from 0", "constant"])
def test_packed_mlp_keeps_layer_norm_statistics_in_fp32(inputs, offset, spread):
    check_mlp_kernels(inputs, inputs.draw_normal(1, 2, 3, 40) * spread + offset, torch.float16, packed=True)


@parametrize_half_dtypes
def test_every_block_candidate(dtype):
    check_kernels(inference_cases.create_block_case((1, 3, 5, 96), dtype), 2 * get_epsilon(dtype))


@parametrize_half_dtypes
@pytest.mark.parametrize("shape", [(3, 6, 10, 40), (1, 2, 2, 80), (2, 4, 6, 96), (1, 2, 6, 192)])
def test_downsample(shape, dtype):
    check_kernels(inference_cases.create_downsample_case(shape, dtype), get_epsilon(dtype))


@parametrize_half_dtypes
def test_training_block_and_every_gradient(dtype):
    """Two images with their own drop-path scales, and more pixels than one tile of the hidden gradient holds."""
    check_kernels(training_cases.create_block_case(dtype, 96, 2, (5, 13)), 2 * get_epsilon(dtype))


def test_depthwise_gradients_across_tiles(inputs, monkeypatch):
    monkeypatch.setattr(depthwise, "GRADIENT_THREAD_COUNT", 1000)  # two groups share the three images
    x, weight, gradient = (
        inputs.draw_normal(3, 9, 19, 32),
        inputs.draw_normal(32, 1, 7, 7),
        inputs.draw_normal(3, 9, 19, 32).half(),
    )

    def apply_convolution(x, weight):
        return functional.conv2d(x.movedim(3, 1), weight, padding=3, groups=32).movedim(1, 3) * gradient / 3

    _, input_gradient, weight_gradient = compute_with_gradients(apply_convolution, x.double(), weight.double())
    assert_tensors_close([depthwise.compute_weight_gradient(gradient, x)], [weight_gradient], 1e-5)
    assert_tensors_close(
        [depthwise.compute_input_gradient(gradient[:1], weight, x[:1])], [(input_gradient + x)[:1]], 1e-5
    )
