"""The loss of artery/vein segmentation.

For each channel c (artery, vein, vessel), with p = sigmoid(logit), target y, and sums over the whole batch:

    BCE_c      = the mean cross-entropy of the counted pixels
    Dice_c     = 1 - (2 sum(p y) + 1) / (sum(p) + sum(y) + 1)
    distance_c = the mean of smooth_l1(predicted - t) / t over the pixels whose target t is positive
    loss       = sum_c w_c (5 BCE_c + Dice_c + distance_c),   w = (3, 3, 2) / 8

A vessel of unknown type is counted in the vessel channel only.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN

CHANNEL_WEIGHTS = (3 / 8, 3 / 8, 2 / 8)
BCE_WEIGHT = 5.0
SMOOTHING = 1.0


def segmentation_loss_reference(
    logits: Tensor, labels: Tensor, distance: Tensor | None, distance_target: Tensor | None
) -> Tensor:
    pixels = (0, 2, 3)
    known = labels & UNKNOWN == 0
    counted = torch.stack([known, known, torch.ones_like(known)], 1).float()
    target = torch.stack([labels & ARTERY != 0, labels & VEIN != 0, labels != 0], 1) * counted
    logits = logits.float()
    entropy = functional.binary_cross_entropy_with_logits(logits, target, counted, reduction="none")
    probability = logits.sigmoid() * counted
    overlap, area = (probability * target).sum(pixels), (probability + target).sum(pixels)
    loss = BCE_WEIGHT * entropy.sum(pixels) / counted.sum(pixels).clamp(min=1)
    loss = loss + 1 - (2 * overlap + SMOOTHING) / (area + SMOOTHING)
    if distance is not None and distance_target is not None:
        inside = distance_target > 0
        error = functional.smooth_l1_loss(distance.float(), distance_target.float(), reduction="none")
        weight = torch.where(inside, distance_target.float().reciprocal(), 0)
        loss = loss + (error * weight).sum(pixels) / inside.sum(pixels).clamp(min=1)
    return torch.stack([weight * part for weight, part in zip(CHANNEL_WEIGHTS, loss, strict=True)]).sum()
