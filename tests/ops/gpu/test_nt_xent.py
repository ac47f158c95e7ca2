import math

import pytest
import torch
from torch.nn import functional

from hrvrl_fast.ops.nt_xent import nt_xent
from tests.ops.gpu.helpers import DEVICE, assert_tensors_close, compute_with_gradients


def draw_vectors(inputs, n, m, width):
    return [functional.normalize(inputs.draw_normal(rows, width)) for rows in (n, n, m)]


def run_both_backends(tensors, temperature):
    return [
        compute_with_gradients(lambda *given, backend=backend: nt_xent(*given, temperature, backend), *tensors)
        for backend in ("triton", "reference")
    ]


def test_reference_follows_the_formula(inputs):
    first, second, negatives = draw_vectors(inputs, 3, 4, 5)
    terms = []
    for anchor, sibling in [*zip(first, second, strict=True), *zip(second, first, strict=True)]:
        positive = math.exp(anchor @ sibling / 0.1)
        terms.append(-math.log(positive / (positive + sum(math.exp(anchor @ other / 0.1) for other in negatives))))
    assert nt_xent(first, second, negatives, backend="reference").item() == pytest.approx(sum(terms) / 6, rel=1e-5)


def test_reference_stays_in_fp32_under_autocast(inputs):
    tensors = draw_vectors(inputs, 8, 8, 32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        mixed = nt_xent(*tensors, backend="reference")
    assert torch.equal(mixed, nt_xent(*tensors, backend="reference"))


@pytest.mark.parametrize(("n", "m", "width"), [(1, 1, 3), (9, 67, 128), (17, 5, 40)])
def test_kernel_matches_reference(inputs, n, m, width):
    assert_tensors_close(*run_both_backends(draw_vectors(inputs, n, m, width), 0.1), 2e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_kernel_is_stable_with_similarities_that_overflow_exp(inputs, sign):
    """At T = 0.005 they reach 200. With sign 1 the task is solved; with -1 it could not be worse."""
    first = functional.normalize(inputs.draw_normal(1, 16) + 0.01 * inputs.draw_normal(5, 16))
    actual, expected = run_both_backends([first, sign * first, -sign * first[:3]], 0.005)
    assert_tensors_close(actual, expected, 1e-3, absolute=1e-4)


def test_kernel_takes_strided_and_half_inputs(inputs):
    first, second, negatives = draw_vectors(inputs, 6, 14, 24)
    actual, expected = run_both_backends([first.half(), second.T.contiguous().T, negatives[::2]], 0.1)
    assert_tensors_close(actual, expected, 1e-3)
    assert actual[1].dtype == torch.float16


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernel_propagates_nan(inputs):
    tensors = draw_vectors(inputs, 2, 3, 8)
    tensors[2][1, 0] = math.nan
    assert nt_xent(*tensors, backend="triton").isnan()


def test_kernel_saves_no_similarity_matrix(inputs):
    sizes = []
    tensors = [tensor.requires_grad_() for tensor in draw_vectors(inputs, 16, 32, 4)]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        nt_xent(*tensors, backend="triton")
    assert max(sizes) == 32 * 4


def test_mismatched_views_are_rejected(inputs):
    with pytest.raises(ValueError, match="expected"):
        nt_xent(inputs.draw_normal(3, 8), inputs.draw_normal(4, 8), inputs.draw_normal(3, 8))
