# mypy: disable-error-code="no-untyped-def"
"""The segmentation loss in one pass over the logits and the distances, and one more for their gradients.

A program writes six sums for each channel; a second kernel adds them up and forms the loss. With N the counted
pixels, I = sum(p y), U = sum(p + y), s the smoothing and M the pixels whose distance target t is positive:

    d loss / d logit    = w (5 (p - y) / N + p (1 - p) ((2 I + s) / (U + s) - 2 y) / (U + s))
    d loss / d distance = w clamp(distance - t, -1, 1) / (t M)

Tensors are [b, 3, pixels] with any strides. A tile is [pixels, 4]: the fourth channel is padding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast import regions
from hrvrl_fast.ops.gpu.launch import launch_kernel
from hrvrl_fast.ops.reference import segmentation_loss as definition

PIXELS = tl.constexpr(512)  # per tile
SUMS = tl.constexpr(6)  # cross-entropy, N, I, U, distance error, M
WARPS = 8
ARTERY, VEIN, UNKNOWN = map(tl.constexpr, (regions.ARTERY, regions.VEIN, regions.UNKNOWN))
ARTERY_WEIGHT, VEIN_WEIGHT, VESSEL_WEIGHT = map(tl.constexpr, definition.CHANNEL_WEIGHTS)
BCE_WEIGHT, SMOOTHING = map(tl.constexpr, (definition.BCE_WEIGHT, definition.SMOOTHING))


@triton.jit
def _locate_pixels():
    return tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]


@triton.jit
def _locate_tile(base, strides, count):
    """Pointers to this program's tile, and which of them exist."""
    image, channel, pixel = tl.program_id(1).to(tl.int64), tl.arange(0, 4).to(tl.int64)[None, :], _locate_pixels()
    return base + image * strides[0] + channel * strides[1] + pixel * strides[2], (pixel < count) & (channel < 3)


@triton.jit
def _load_tile(base, strides, count):
    pointers, mask = _locate_tile(base, strides, count)
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_targets(labels, count):
    """Whether each value of the tile is counted, and its target."""
    channel, pixel = tl.arange(0, 4)[None, :], _locate_pixels()
    label = tl.load(labels + tl.program_id(1).to(tl.int64) * count + pixel, pixel < count, other=0).to(tl.int32)
    counted = (pixel < count) & ((channel == 2) | ((channel < 2) & ((label & UNKNOWN) == 0)))
    bits = tl.where(channel == 0, ARTERY, tl.where(channel == 1, VEIN, 255))
    return counted, (counted & ((label & bits) != 0)).to(tl.float32)


@triton.jit
def _invert_target(t):
    """1 / t inside a vessel, and 0 outside."""
    return (t > 0).to(tl.float32) / tl.where(t > 0, t, 1.0)


@triton.jit
def _get_weights(channel):
    return tl.where(channel == 0, ARTERY_WEIGHT, tl.where(channel == 1, VEIN_WEIGHT, VESSEL_WEIGHT))


@triton.jit
def segmentation_loss_forward(
    logits, logit_strides, labels, count, distance, distance_strides, target, target_strides, distance_count, partial
):
    out = partial + (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * SUMS * 4 + tl.arange(0, 4)
    x = _load_tile(logits, logit_strides, count)
    counted, y = _load_targets(labels, count)
    entropy = tl.maximum(x, 0.0) - x * y + tl.log(1 + tl.exp(-tl.abs(x)))
    p = tl.where(counted, tl.sigmoid(x), 0.0)
    tl.store(out, tl.sum(tl.where(counted, entropy, 0.0), 0))
    tl.store(out + 4, tl.sum(counted.to(tl.float32), 0))
    tl.store(out + 8, tl.sum(p * y, 0))
    tl.store(out + 12, tl.sum(p + y, 0))
    errors, inside = tl.zeros((4,), tl.float32), tl.zeros((4,), tl.float32)
    if tl.program_id(0).to(tl.int64) * PIXELS < distance_count:
        t = _load_tile(target, target_strides, distance_count)
        error = tl.abs(_load_tile(distance, distance_strides, distance_count) - t)
        errors = tl.sum(tl.where(error < 1, 0.5 * error * error, error - 0.5) * _invert_target(t), 0)
        inside = tl.sum((t > 0).to(tl.float32), 0)
    tl.store(out + 16, errors)
    tl.store(out + 20, inside)


@triton.jit
def _load_totals(sums, channel):
    entropy, counted = tl.load(sums + channel), tl.maximum(tl.load(sums + 4 + channel), 1.0)
    overlap, area = 2 * tl.load(sums + 8 + channel) + SMOOTHING, tl.load(sums + 12 + channel) + SMOOTHING
    return entropy, counted, overlap, area, tl.load(sums + 16 + channel), tl.maximum(tl.load(sums + 20 + channel), 1.0)


@triton.jit
def segmentation_loss_reduce(sums, loss):
    channel = tl.arange(0, 4)
    entropy, counted, overlap, area, errors, inside = _load_totals(sums, channel)
    parts = BCE_WEIGHT * entropy / counted + 1 - overlap / area + errors / inside
    tl.store(loss, tl.sum(tl.where(channel < 3, _get_weights(channel) * parts, 0.0), 0))


@triton.jit
def segmentation_loss_backward(
    logits, logit_strides, labels, count, distance, distance_strides, target, target_strides, distance_count,
    sums, loss_gradient, logit_gradient, logit_gradient_strides, distance_gradient, distance_gradient_strides,
):  # fmt: skip
    channel = tl.arange(0, 4)[None, :]
    _entropy, pixels, overlap, area, _errors, inside = _load_totals(sums, channel)
    weight = _get_weights(channel) * tl.load(loss_gradient)
    p = tl.sigmoid(_load_tile(logits, logit_strides, count))
    counted, y = _load_targets(labels, count)
    gradient = BCE_WEIGHT / pixels * (p - y) + p * (1 - p) * (overlap / area - 2 * y) / area
    pointers, mask = _locate_tile(logit_gradient, logit_gradient_strides, count)
    tl.store(pointers, tl.where(counted, weight * gradient, 0.0), mask)
    if tl.program_id(0).to(tl.int64) * PIXELS < distance_count:
        t = _load_tile(target, target_strides, distance_count)
        error = _load_tile(distance, distance_strides, distance_count) - t
        clamped = tl.where(error > 1, 1.0, tl.where(error < -1, -1.0, error))
        distance_pointers, present = _locate_tile(distance_gradient, distance_gradient_strides, distance_count)
        tl.store(distance_pointers, weight / inside * clamped * _invert_target(t), present)


def _compute_grid(logits: Tensor, distance: Tensor) -> tuple[int, int]:
    return triton.cdiv(max(logits.shape[2], distance.shape[2]), PIXELS.value), len(logits)


def _launch_tiles(kernel: Any, logits: Tensor, labels: Tensor, distance: Tensor, target: Tensor, *rest: Any) -> None:
    distances = distance, distance.stride(), target, target.stride(), distance.shape[2]
    pixels = logits, logits.stride(), labels, logits.shape[2]
    launch_kernel(kernel, _compute_grid(logits, distance), *pixels, *distances, *rest, num_warps=WARPS)


@torch.library.custom_op("hrvrl::segmentation_loss", mutates_args=())
def _run_forward(logits: Tensor, labels: Tensor, distance: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the sums [6, 4]."""
    partial = logits.new_empty(*_compute_grid(logits, distance), SUMS.value, 4, dtype=torch.float32)
    _launch_tiles(segmentation_loss_forward, logits, labels, distance, target, partial)
    sums, loss = partial.sum((0, 1)), partial.new_empty(())
    launch_kernel(segmentation_loss_reduce, (1,), sums, loss, num_warps=1)
    return loss, sums


@torch.library.custom_op("hrvrl::segmentation_loss_backward", mutates_args=())
def _run_backward(
    logits: Tensor, labels: Tensor, distance: Tensor, target: Tensor, sums: Tensor, loss_gradient: Tensor
) -> tuple[Tensor, Tensor]:
    first, second = torch.empty_like(logits), torch.empty_like(distance)
    gradients = first, first.stride(), second, second.stride()
    _launch_tiles(segmentation_loss_backward, logits, labels, distance, target, sums, loss_gradient, *gradients)
    return first, second


def _save_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, loss_gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    logits, distance = _run_backward(*ctx.saved_tensors, loss_gradient)
    return logits, None, distance, None


_run_forward.register_fake(lambda x, *_: (x.new_empty(()).float(), x.new_empty(SUMS.value, 4).float()))
_run_backward.register_fake(lambda logits, _, distance, *rest: (torch.empty_like(logits), torch.empty_like(distance)))
_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def segmentation_loss_kernel(logits: Tensor, labels: Tensor, distance: Tensor | None, target: Tensor | None) -> Tensor:
    if distance is None or target is None:
        distance = target = logits.new_zeros(logits.shape[0], 3, 1, 1)  # no positive target, so the term is zero
    return _run_forward(logits.flatten(2), labels.contiguous(), distance.flatten(2), target.flatten(2))[0]
