"""Post-training int8 quantisation of a linear layer, calibrated on sample inputs.

A few channels are far larger than the rest, so each input channel has its own step and zero point, which are folded
into the weights. Weights are rounded one input channel at a time, and the remaining channels compensate for each
rounding error (GPTQ: Frantar et al. 2023). The bias is then corrected to restore the mean output.

The integers respect `PARTIAL_SUM_LIMIT` on every CPU, so a quantised layer has the same products with and without VNNI.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.ops.cpu.matmul import (
    PARTIAL_SUM_LIMIT,
    PARTIAL_SUM_WORDS,
    WORD_BYTES,
    Linear,
    pack_panels,
    pad_to_vectors,
)
from hrvrl_fast.ops.reference.block import Affine
from hrvrl_fast.runtime.jit import jit_kernel

MAX_LEVEL, MAX_WEIGHT = 255, 127
HEADROOM = 1.25  # multiplies each calibrated range, for activations that exceed it
MIN_RELATIVE_RANGE = 0.5  # a range's lower bound relative to the median: a channel may be small only in the sample
SAMPLE_ROW_COUNT = 256  # pixels sampled from each input to estimate the covariance
DAMPING = 0.01
GROUP_SIZE = 64  # input channels that are rounded between two matrix products


@dataclass(frozen=True)
class QuantizedLayer:
    """What turns a float layer W into y = Q round(x / step + zero_point) scale + bias, with an integer matrix Q.

    Q is round(W step / scale) + corrections. Most corrections are 0, so they compress far better than Q.
    """

    corrections: Tensor  # int8 [out, in]
    step: Tensor  # [in]
    zero_point: Tensor
    scale: Tensor  # [out]
    bias: Tensor

    def pack_weights(self, layer: Affine) -> Linear:
        """Pack the quantised form of `layer`, the layer that this was calibrated for."""
        integers = _round_to_nearest(layer.weight, self.step, self.scale) + self.corrections
        vectors = 1 / self.step, self.zero_point + 0.5, self.scale, self.bias
        return Linear(pack_panels(integers), *map(pad_to_vectors, vectors))


class Observer:
    """Collects the range of each input channel of a layer, the mean of each input, and a sample of its rows."""

    def __init__(self) -> None:
        self._lows: list[Tensor] = []
        self._highs: list[Tensor] = []
        self._means: list[Tensor] = []
        self._rows: list[Tensor] = []

    def record_inputs(self, inputs: Tensor) -> None:
        """Add the activations `inputs` [..., in] of one network input to the statistics."""
        rows = inputs.flatten(0, -2)
        self._lows.append(rows.amin(0))
        self._highs.append(rows.amax(0))
        self._means.append(rows.mean(0))
        indices = torch.randperm(len(rows), generator=torch.Generator().manual_seed(len(self._rows)))[:SAMPLE_ROW_COUNT]
        self._rows.append(rows[indices])

    def quantize_layer(self, layer: Affine, lower_bound: float = -np.inf) -> QuantizedLayer:
        """Quantise `layer` for the recorded inputs. `lower_bound` is a known minimum of every input."""
        low, high = torch.stack(self._lows).amin(0), torch.stack(self._highs).amax(0)
        span = (high - low).clamp_min(max(MIN_RELATIVE_RANGE * (high - low).median().item(), 1e-3)) * HEADROOM
        low = ((low + high - span) / 2).clamp_min(lower_bound)
        step = span / MAX_LEVEL
        zero_point = (-low / step).round()  # so that 0, the most frequent output of GELU, is exact
        rows, mean = torch.cat(self._rows), torch.stack(self._means).mean(0)
        levels = (rows / step + zero_point).round().clamp(0, MAX_LEVEL)
        mean_levels = levels.mean(0) + (mean - rows.mean(0)) / step

        weight = layer.weight * step
        scale = (_compute_partial_sum_bounds(weight) / PARTIAL_SUM_LIMIT).clamp_min(1e-30)
        scale = scale.maximum(weight.abs().amax(1) / MAX_WEIGHT)
        rounded = _round_weights(weight / scale[:, None], levels.T.cov(correction=0))
        bias = layer(mean).double() - rounded.double() @ mean_levels.double() * scale
        corrections = rounded.to(torch.int8) - _round_to_nearest(layer.weight, step, scale)
        return QuantizedLayer(corrections, step, zero_point, scale, bias.float())


def _round_to_nearest(weight: Tensor, step: Tensor, scale: Tensor) -> Tensor:
    """Use only elementwise operations, whose results IEEE 754 defines, so that every CPU gets the same integers."""
    return (weight * step).div_(scale[:, None]).round_().to(torch.int8)


def _get_partial_sum_indices(channel_count: int) -> Tensor:
    """Return for each input channel the index of the 16-bit partial sum that its product is added to."""
    channels = torch.arange(channel_count)
    return channels // (PARTIAL_SUM_WORDS * WORD_BYTES) * 2 + channels // 2 % 2


def _compute_partial_sum_bounds(weight: Tensor) -> Tensor:
    """Return for each row of `weight` [out, in] the largest total of the weights of one sign in one partial sum."""
    terms = weight.T[_get_partial_sum_indices(weight.shape[1]).argsort()].unflatten(0, (-1, 2 * PARTIAL_SUM_WORDS))
    return (terms.abs().sum(1) + terms.sum(1).abs()).amax(0) / 2


def _round_weights(weight: Tensor, covariance: Tensor) -> Tensor:
    """Round `weight` [out, in] to integers, minimising the error of its product with inputs of `covariance`."""
    order = covariance.diagonal().argsort(descending=True)  # the channels with the largest variance are rounded first
    covariance = covariance[order][:, order]
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1 / 12)
    # With covariance = U U^T and U upper triangular, channel j compensates for error e_i with e_i U_ij / U_jj.
    upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    feedback = upper / upper.diagonal()
    exact, sum_indices = weight.T[order].contiguous(), _get_partial_sum_indices(len(order))[order].numpy()
    rounded = exact.clone()
    limits = np.full((sum_indices.max() + 1, 2, len(weight)), PARTIAL_SUM_LIMIT, np.float32)
    for start in range(0, len(exact), GROUP_SIZE):
        group = slice(start, start + GROUP_SIZE)
        rounded[group] += feedback[:start, group].T @ (exact[:start] - rounded[:start])
        group_feedback = feedback[group, group].contiguous().numpy()
        _round_group(exact[group].numpy(), group_feedback, sum_indices[group], limits, rounded[group].numpy())
    return rounded[order.argsort()].T


@jit_kernel
def _round_group(
    exact: np.ndarray, feedback: np.ndarray, sum_indices: np.ndarray, limits: np.ndarray, rounded: np.ndarray
) -> None:
    """`limits` [partial sums, 2, out] holds what remains of each sum's limit for positive and for negative weights."""
    for current in range(len(exact)):
        remaining = limits[sum_indices[current]]
        for out in range(exact.shape[1]):
            value = min(max(np.rint(rounded[current, out]), -remaining[1, out]), remaining[0, out], MAX_WEIGHT)
            remaining[int(value < 0), out] -= abs(value)
            rounded[current, out] = value
        for pending in range(current + 1, len(exact)):
            coefficient = feedback[current, pending]
            for out in range(exact.shape[1]):
                rounded[pending, out] += coefficient * (exact[current, out] - rounded[current, out])
