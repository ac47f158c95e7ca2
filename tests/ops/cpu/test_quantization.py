import numba
import numpy as np
import pytest
import torch

from hrvrl_fast.ops.cpu import features
from hrvrl_fast.ops.cpu.matmul import PANEL, multiply_panel
from hrvrl_fast.ops.cpu.quantization import Observer
from hrvrl_fast.ops.reference.block import Affine


@pytest.mark.skipif(not features.SUPPORTED, reason="this CPU has no fused kernels")
def test_integer_products_are_exact_for_the_largest_inputs():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(PANEL, 40, generator=generator)
    weight[0], weight[1] = 1.02, -1  # every partial sum is at its limit
    weight[2, 7] = 1000
    observer, layer = Observer(), Affine(weight, torch.zeros(PANEL))
    for _ in range(2):
        observer.record_inputs(torch.rand(500, 40, generator=generator) + torch.rand(500, 1, generator=generator))
    panels = observer.quantize_layer(layer).pack_weights(layer).panels
    integers = panels.reshape(10, PANEL, 4).transpose(1, 0, 2).reshape(PANEL, 40).astype(int)
    inputs = np.concatenate([integers > 0, integers < 0]).astype(np.uint8) * 255
    sums = np.empty((len(inputs), PANEL), np.float32)
    multiply = numba.njit(lambda left, right, out: len(multiply_panel(left, len(left), right, 0, PANEL, out)))
    multiply(inputs.view(np.int8), panels, sums)
    np.testing.assert_array_equal(sums, inputs.astype(int) @ integers.T)
    assert integers[2, 7] >= 120 and integers[0].mean() > 28

    halves = integers.reshape(PANEL, 5, 2, 2, 2)  # the limit that CPUs without VNNI need, on any CPU
    assert max(halves.clip(min=0).sum((2, 4)).max(), -halves.clip(max=0).sum((2, 4)).min()) * 255 < 2**15
