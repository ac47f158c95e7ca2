"""Local contrast, the segmenter's input: each pixel relative to its local mean, which cancels lighting and tint."""

import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.spec import MEAN, STD

POOL_SIZE, WINDOW_SIZE = 8, 5  # the mean is over 5 x 5 pools of 8 x 8 pixels, about three times the widest vessel
DARK_OFFSET = 0.04  # fraction of full scale added to a pixel and its mean, so that dark regions' noise is not amplified
CONTRAST_GAIN, CONTRAST_LIMIT = 10.0, 4.0  # scale vessels to the contrast of ImageNet's images, and clamp the rim


def local_contrast(x: Tensor) -> Tensor:
    """Map normalised pixels `x` [B, H, W, 3] to CONTRAST_GAIN (pixel / local mean - 1), clamped."""
    planes = torch.stack([x[..., c].float() + (MEAN[c] + DARK_OFFSET) / STD[c] for c in range(3)], 1)
    pooled = functional.avg_pool2d(planes, POOL_SIZE)
    local_mean = functional.avg_pool2d(pooled, WINDOW_SIZE, 1, WINDOW_SIZE // 2, count_include_pad=False)
    scale = functional.interpolate(CONTRAST_GAIN / local_mean, scale_factor=float(POOL_SIZE), mode="bilinear")
    return torch.stack(scale.mul_(planes).sub_(CONTRAST_GAIN).clamp_(-CONTRAST_LIMIT, CONTRAST_LIMIT).unbind(1), 3)
