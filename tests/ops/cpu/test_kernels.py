"""The fused CPU kernels against `ops.reference.block`, which tests/models checks against timm and torchvision."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from hrvrl_fast.engines.pytorch.cpu import CpuBackend, quantize_encoder
from hrvrl_fast.engines.pytorch.cpu_segmenter import CpuSegmenter
from hrvrl_fast.models.folding import fold_encoder
from hrvrl_fast.ops.cpu import backward, features, simd, threads
from hrvrl_fast.ops.cpu.gelu import gelu
from hrvrl_fast.ops.cpu.memory import BufferPool
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.ops.reference.block import block_reference
from hrvrl_fast.regions import mask_subsets, normalize_pixels
from hrvrl_fast.spec import ModelSpec, SegmenterSpec
from tools.random_weights import create_random_network
from tools.synthetic import draw_fundus

FLOAT_PRECISIONS = ["fp32", *["bf16"] * features.HAS_BF16]
RELATIVE_ERROR = {"fp32": 2e-5, "bf16": 0.015, "int8": 0.05}


@pytest.fixture(scope="module", params=["atto", "tiny"])
def encoder(request):
    return create_random_network(ModelSpec(request.param)).encoder


@pytest.fixture
def three_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_gelu_and_derivative_have_fp32_accuracy():
    @numba.njit
    def apply_gelu(x, out):
        for index in range(0, len(x), features.LANES):
            value, derivative = gelu(simd.load(x, (index,)))
            simd.store(out, (0, index), value)
            simd.store(out, (1, index), derivative)

    x = torch.cat([torch.linspace(-9, 9, 4090), torch.tensor([-1e30, -2e3, 0, 2e3, 1e30, torch.nan])])
    out = np.empty((2, len(x)), np.float32)
    apply_gelu(x.numpy(), out)
    exact = torch.nn.functional.gelu(x64 := x.double().requires_grad_())
    np.testing.assert_allclose(out[0], exact.detach(), atol=2e-6, rtol=1e-6)
    np.testing.assert_allclose(out[1, :-1], torch.autograd.grad(exact.sum(), x64)[0][:-1], atol=1e-5)


@pytest.mark.parametrize("precision", [*FLOAT_PRECISIONS, *["int8"] * features.SUPPORTED])
@torch.no_grad()
def test_encoder_matches_reference(encoder, precision, three_threads):
    rng = np.random.default_rng(0)
    photos = rng.integers(0, 256, (4, 48, 272, 3), np.uint8)
    regions = rng.choice(np.uint8([1, 2, 3, 4]), (4, 48, 272))
    subsets = (0, 1, 6, 7)
    inputs = mask_subsets(photos, regions, subsets).reshape(-1, 48, 272, 3)
    folded = fold_encoder(encoder)
    backend = CpuBackend(folded, precision, quantize_encoder(folded, inputs[8:]) if precision == "int8" else ())
    actual = backend(torch.from_numpy(photos[:2]), torch.from_numpy(regions[:2]), subsets)
    assert (
        compute_relative_error(actual, encoder(torch.from_numpy(normalize_pixels(inputs[:8]))))
        < RELATIVE_ERROR[precision]
    )
    assert torch.equal(backend(torch.from_numpy(photos[:1]), None, (7,)), actual[3:4])  # independent of batching


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
@pytest.mark.parametrize(("size", "contrast"), [("atto", True), ("tiny", False)])
@torch.no_grad()
def test_segmenter_matches_reference(size, contrast, precision, three_threads):
    network = create_random_network(ModelSpec(size, segmenter=SegmenterSpec(local_contrast=contrast)))
    photos = np.stack([draw_fundus(seed, 304, 304)[0][100:148] for seed in range(4)])
    folded = fold_encoder(network.encoder)
    segment = CpuSegmenter(CpuBackend(folded, precision), folded, network.segmenter)
    actual = np.stack(segment(photos))
    expected = network.segment_vessels(torch.from_numpy(normalize_pixels(photos)))[0].sigmoid()
    assert expected.std() > 0.1
    np.testing.assert_allclose(actual, expected, atol={"fp32": 1e-4, "bf16": 0.03}[precision])
    assert np.array_equal(segment(photos[:1])[0], actual[0])  # independent of the batch, threads and buffer contents


def test_buffer_pool_reuses_only_unreferenced_memory():
    allocate = BufferPool()
    first = allocate((4, 8), np.float32)
    address, view = first.ctypes.data, torch.from_numpy(first[1:].T)
    del first
    second = allocate((4, 8), np.float32)
    assert second.ctypes.data != address
    del view
    assert allocate((64,), np.int16).ctypes.data == address


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
def test_gradients_match_reference_and_are_deterministic(encoder, precision, three_threads):
    torch.manual_seed(0)
    x = torch.randn(3, 48, 80, 3, requires_grad=True)
    output_gradient, path_scales = (
        torch.randn_like(encoder(x)),
        [torch.tensor([0, 1.5, 1.5]), None, torch.tensor([2.0, 0, 0])],
    )

    def compute_gradients(block, dtype):
        loss = (fold_encoder(encoder).compute_pyramid(x, dtype, block, path_scales)[-1] * output_gradient).sum()
        return torch.autograd.grad(loss, [x, *encoder.parameters()])

    actual = compute_gradients(backward.run_differentiable_block, DTYPES[precision])
    assert (
        max(map(compute_relative_error, actual, compute_gradients(block_reference, torch.float32)))
        < 1.5 * RELATIVE_ERROR[precision]
    )
    assert all(map(torch.equal, actual, compute_gradients(backward.run_differentiable_block, DTYPES[precision])))


@pytest.mark.parametrize("openmp", [True, False])
def test_worker_exception_propagates_to_caller(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "load_openmp", lambda: None)
    tasks = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        threads.run_on_threads(lambda: [1 / task for task in tasks], 2)


@pytest.mark.skipif(features.LANES == 8, reason="the other tests here already run on AVX2")
def test_kernels_match_reference_on_avx2():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "atto"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
