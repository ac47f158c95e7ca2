# mypy: disable-error-code="no-untyped-def"
"""GELU, x Phi(x), in fp32 and in packed fp16.

In fp32, log2 Phi(-|x|) is nearly a parabola, so a polynomial of degree 5 and one `exp2` give the tail of the normal
distribution at a third of the cost of `erf`. The coefficients are a minimax fit: GELU and Phi are within 1e-6
everywhere. The polynomial falls without bound, so large inputs need no clamp.

In fp16, x (1 + tanh(a x + b x^3)) / 2 is within 3e-4 before rounding, and each instruction handles two values. Where
x^3 overflows, tanh is 1 or -1, which is still correct.
"""

import triton
import triton.language as tl


@triton.jit
def _compute_tail(magnitude):
    """Return Phi(-magnitude), for magnitude >= 0."""
    cubic = ((-0.0005028708275 * magnitude + 0.007300679825) * magnitude - 0.05238806504) * magnitude - 0.4593681843
    return tl.exp2((cubic * magnitude - 1.151070165) * magnitude - 1.0)


@triton.jit
def gelu(x):
    return tl.maximum(x, 0.0) - tl.abs(x) * _compute_tail(tl.abs(x))


@triton.jit
def gelu_derivative(x):
    """Phi(x) + x phi(x). The constants are 1 / sqrt(2 pi) and log2(e) / 2."""
    tail = _compute_tail(tl.abs(x))
    return tl.where(x > 0, 1.0 - tail, tail) + x * 0.3989422804 * tl.exp2(-0.7213475204 * x * x)


@triton.jit
def activate_hidden(sums, bias):
    """Return GELU(sums + bias) for fp32 `sums` [pixels, units]: in packed fp16 if `bias` is fp16, otherwise in fp32."""
    if bias.dtype == tl.float16:
        x = sums.to(tl.float16) + bias[None, :]
        inner = x * tl.fma(x * x, tl.full((1, 1), 0.03470, tl.float16), tl.full((1, 1), 0.80016, tl.float16))
        tanh = tl.inline_asm_elementwise("tanh.approx.f16x2 $0, $1;", "=r,r", [inner], tl.float16, True, 2)
        half = x * tl.full((1, 1), 0.5, tl.float16)
        y = tl.fma(half, tanh, half)
    else:
        y = gelu(sums + bias[None, :])
    return y
