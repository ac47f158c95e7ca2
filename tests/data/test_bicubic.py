import os

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hrvrl_fast.data.bicubic import Span, resize_bicubic
from hrvrl_fast.data.kernels import get_kernels
from hrvrl_fast.runtime.jit import jit_kernel


@settings(max_examples=300)
@given(
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
    st.tuples(st.floats(-200, 200), st.floats(-200, 200)),
    st.floats(1, 400),
    st.integers(1, 70),
    st.booleans(),
)
def test_bicubic_equals_pillow_for_any_window(shape, corner, side, size, integer_aligned):
    pixels = np.random.default_rng(size).choice(np.uint8([0, 3, 128, 250, 255]), (*shape, 3))
    x_extent, y_extent = (
        Span(int(offset), int(side), 0.0, float(int(side)))
        if integer_aligned
        else Span.create_around(offset, side, size)
        for offset in corner
    )
    window = x_extent.offset, y_extent.offset, x_extent.offset + x_extent.length, y_extent.offset + y_extent.length
    box = x_extent.start, y_extent.start, x_extent.stop, y_extent.stop
    expected = Image.fromarray(pixels).crop(window).resize((size, size), Image.BICUBIC, box)
    for resize in resize_bicubic, get_kernels(compiled=True).resize_bicubic:
        assert np.array_equal(resize(pixels, x_extent, y_extent, size), expected)


def test_kernels_run_without_a_writable_cache(monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "makedirs", raise_permission_error)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(lambda x: x)
    assert jit_kernel(lambda x: x + 1)(1) == 2
