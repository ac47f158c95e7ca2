"""The exact GELU and its derivative, to fp32 accuracy, with no division or exponential.

With t = |x|, the normal density d and its upper tail Q: gelu(x) = max(x, 0) - t Q(t), and the derivative is
1/2 + sign(x) (1/2 - Q(t) + t d(t)). The 16th roots of Q and d are smooth, so each function is approximated by a
polynomial of degree 5 that is squared 4 times.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hrvrl_fast.ops.cpu.simd import copysign, fma, jit, maximum, minimum, splat

MAX_MAGNITUDE = 6.0  # t Q(t) < 1e-8 for larger t
SQUARINGS = 4


def _fit_root(function: Callable[[float], float]) -> tuple[float, ...]:
    """Fit the 16th root of `function`, weighted by the result's sensitivity to it. The highest degree comes first."""
    t = np.linspace(0, MAX_MAGNITUDE, 400)
    values = np.array([function(value) for value in t])
    root = values**0.5**SQUARINGS
    return tuple(np.polyfit(t, root, 5, w=values / root * (t + 0.5)).tolist())


_TAIL = _fit_root(lambda t: math.erfc(t / math.sqrt(2)) / 2)
_DENSITY = _fit_root(lambda t: math.exp(-t * t / 2) / math.sqrt(2 * math.pi))


@jit
def evaluate_power(coefficients: tuple[float, ...], t: Any) -> Any:
    """Return the 16th power of the polynomial with `coefficients`, highest degree first, at the vector `t`."""
    value = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, t, coefficient)
    for _ in range(SQUARINGS):
        value = value * value
    return value


@jit
def gelu(x: Any) -> tuple[Any, Any]:
    """Return the value and the derivative at the vector `x`. LLVM eliminates the derivative where it is unused."""
    t = minimum(copysign(x, 1.0), MAX_MAGNITUDE)
    tail = evaluate_power(_TAIL, t)
    derivative = copysign(fma(t, evaluate_power(_DENSITY, t), 0.5 - tail), x) + 0.5
    return fma(t * -1.0, tail, maximum(0.0, x)), derivative
