"""The segmenter's decoder, whose reference is `models.segmenter`. A task is one row of a feature map.

A feature map is [1 + H + 1, 1 + W + REGISTER_ROWS, C], with C a multiple of LANES and a border of zeros. One row of a
3 x 3 convolution's taps then reads 3 C adjacent values, so the feature map itself, with overlapping rows, is the left
matrix of the product.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.ops.cpu.contrast import get_bilinear_taps
from hrvrl_fast.ops.cpu.features import LANES
from hrvrl_fast.ops.cpu.gelu import SQUARINGS, evaluate_power
from hrvrl_fast.ops.cpu.matmul import PANEL, REGISTER_ROWS, multiply_panel, pack_panels, pad_to_vectors
from hrvrl_fast.ops.cpu.simd import allocate_scratch, fma, jit, load, load_channels, maximum, minimum, store
from hrvrl_fast.ops.cpu.threads import Launcher, claim_task
from hrvrl_fast.ops.cpu.tiles import compute_moments, load_normalized
from hrvrl_fast.ops.reference.block import STEM_PATCH
from hrvrl_fast.runtime.jit import jit_kernel

CHUNK_WIDTH = 64  # pixels of a row that are processed together, in the L1 cache
_EXP_SERIES = tuple((-(0.5**SQUARINGS)) ** power / math.factorial(power) for power in range(6, -1, -1))
_NO_MAP = np.empty((0, 0, 0), np.float32)


class Conv(NamedTuple):
    panels: np.ndarray  # the packed weights of each row of taps
    bias: np.ndarray
    lower_bound: float  # of the output: 0 for a ReLU, otherwise -inf


def pack_conv(weight: Tensor, bias: Tensor, relu: bool, dtype: torch.dtype, map_count: int = 1) -> Conv:
    """Pack `weight` [out, in, k, k], whose input is the concatenation of `map_count` feature maps of equal width."""
    parts = weight.permute(2, 0, 3, 1).unflatten(3, (map_count, -1))
    rows = functional.pad(parts, (0, -parts.shape[4] % LANES)).flatten(2).to(dtype)
    return Conv(np.stack([pack_panels(row) for row in rows]), pad_to_vectors(bias), 0.0 if relu else -math.inf)


@jit_kernel
def _layer_norm_kernel(counter: np.ndarray, x: np.ndarray, offset: int, out: np.ndarray) -> None:
    _, height, width, channel_count = x.shape
    values, moments = allocate_scratch(CHUNK_WIDTH, channel_count), allocate_scratch(2, CHUNK_WIDTH)
    while True:
        y = claim_task(counter)
        if y >= height:
            return
        for left in range(0, width, CHUNK_WIDTH):
            row_count = min(CHUNK_WIDTH, width - left)
            for row in range(row_count):
                for channel in range(0, channel_count, LANES):
                    store(values, (row, channel), load_channels(x, (0, y, left + row, channel)))
            compute_moments(values, row_count, channel_count, moments)
            for row in range(row_count):
                for channel in range(0, channel_count, LANES):
                    value = load_normalized(values, moments, row, channel)
                    store(out, (1 + y, 1 + left + row, offset + channel), value)


def normalize_maps(maps: Sequence[np.ndarray], dtype: np.dtype, launcher: Launcher) -> np.ndarray:
    """Apply LayerNorm to each of the encoder's `maps` [1, H, W, C], and concatenate. The border is uninitialised."""
    _, height, width, channel_count = maps[0].shape
    channel_count += -channel_count % LANES
    out = launcher.allocate((height + 2, width + 1 + REGISTER_ROWS, len(maps) * channel_count), dtype)
    for index, x in enumerate(maps):
        launcher.run_kernel(_layer_norm_kernel, x, index * channel_count, out)
    return out


@jit_kernel
def _convolution_kernel(counter: np.ndarray, x: np.ndarray, conv: Conv, coarse: np.ndarray, out: np.ndarray) -> None:
    height, width, channel_count, size = len(x) - 2, x.shape[1] - 1 - REGISTER_ROWS, out.shape[2], len(conv.panels)
    sums, origin = allocate_scratch(CHUNK_WIDTH, PANEL), 1 - size // 2
    while True:
        y = claim_task(counter)
        if y >= height:
            return
        for left in range(0, width, CHUNK_WIDTH):
            row_count = min(CHUNK_WIDTH, width - left)
            for start in range(0, channel_count, PANEL):
                for tap in range(size):
                    pixels = x[origin + y + tap, origin + left :]
                    channels = multiply_panel(pixels, row_count, conv.panels[tap], start, channel_count, sums, tap > 0)
                for row in range(row_count):
                    for channel in channels:
                        value = load(sums, (row, channel - start)) + load(conv.bias, (channel,))
                        value = maximum(conv.lower_bound, value)
                        if len(coarse):
                            value = value + load(coarse, (1 + y // 2, 1 + (left + row) // 2, channel))
                        store(out, (1 + y, 1 + left + row, channel), value)


def run_conv(x: np.ndarray, conv: Conv, dtype: Any, launcher: Launcher, coarse: np.ndarray = _NO_MAP) -> np.ndarray:
    """Convolve `x` into a feature map of `dtype`. After the ReLU, add the fp32 map `coarse`, upsampled 2 times."""
    out = launcher.allocate((*x.shape[:2], len(conv.bias)), dtype)
    out[0] = out[-1] = out[:, 0] = out[:, -REGISTER_ROWS:] = 0
    launcher.run_kernel(_convolution_kernel, x, conv, coarse, out)
    return out


@jit
def _sigmoid(x: Any) -> Any:
    """Accurate to 1e-6. exp(-x) is the 16th power of the Taylor series of exp(-x / 16)."""
    return 1.0 / (1.0 + evaluate_power(_EXP_SERIES, minimum(16.0, maximum(-16.0, x))))


@jit_kernel
def _probability_kernel(counter: np.ndarray, logits: np.ndarray, type_logits: np.ndarray, out: np.ndarray) -> None:
    type_count, (height, width) = len(type_logits), out.shape[1:]
    line = np.empty(width + LANES, np.float32)
    while True:
        y = claim_task(counter)
        if y >= height:
            return
        row, patch_y = divmod(y, STEM_PATCH)
        for column in range(width // STEM_PATCH):  # ascending, so that each overwrites the previous one's excess lanes
            store(line, (column * STEM_PATCH,), load(logits, (1 + row, 1 + column, patch_y * STEM_PATCH)))
        above, below, weight = get_bilinear_taps(y, STEM_PATCH, type_logits.shape[1])
        for x in range(0, width, LANES):
            vessel = _sigmoid(load(line, (x,)))
            store(out, (type_count, y, x), vessel)
            for plane in range(type_count):
                upper, lower = load(type_logits, (plane, above, x)), load(type_logits, (plane, below, x))
                store(out, (plane, y, x), vessel * _sigmoid(fma(lower - upper, weight, upper)))


def compute_probabilities(logits: np.ndarray, type_count: int, launcher: Launcher) -> np.ndarray:
    """Return fp32 [type_count + 1, H, W]: the probability of each vessel type, then that of any vessel.

    The channels of the feature map `logits` are a vessel logit for each pixel of a 4 x 4 patch, then the type logits.
    """
    coarse = logits[1:-1, 1:-REGISTER_ROWS, STEM_PATCH**2 :]
    out = np.empty((type_count + 1, STEM_PATCH * len(coarse), STEM_PATCH * coarse.shape[1]), np.float32)
    type_logits = np.stack([cv2.resize(coarse[..., plane], (out.shape[2], len(coarse))) for plane in range(type_count)])
    launcher.run_kernel(_probability_kernel, logits, type_logits, out)
    return out
