"""The loss of detail in a low-resolution JPEG, for a batch of views with static shapes.

Each view is reduced into the top left corner of its own canvas, compressed there, and enlarged again as framing would
enlarge the file. Compression rounds the 8 x 8 DCT coefficients of Y, Cb and Cr to multiples of

    step[u, v] = compression * (1 + FREQUENCY_SLOPE * (u + v)),

which is CHROMA_STEP times as large for Cb and Cr.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_SIZE = 8
FREQUENCY_SLOPE = 0.7  # with `compression` 10, the steps are near those of JPEG's quality 50
CHROMA_STEP = 2.0  # relative to luma; it stands in for chroma subsampling too
LUMA_WEIGHTS = 0.299, 0.587, 0.114
BLUE_RANGE, RED_RANGE = 1.772, 1.402  # Cb = (B - Y) / BLUE_RANGE, and Cr = (R - Y) / RED_RANGE


def compute_luma(images: Tensor) -> Tensor:
    """Return the luma [B, 1, H, W] of float RGB `images` [B, 3, H, W]."""
    red, green, blue = images.split(1, 1)
    return (LUMA_WEIGHTS[0] * red).add_(green, alpha=LUMA_WEIGHTS[1]).add_(blue, alpha=LUMA_WEIGHTS[2])


def degrade_views(views: Tensor, scales: Tensor, compression: Tensor) -> Tensor:
    """Return float `views` [B, 3, S, S] as files of `scales` times their size would show them.

    `scales` and `compression` are [B, 1, 1, 1]. S is a multiple of `BLOCK_SIZE`.
    """
    size = views.shape[2]
    centers = torch.arange(size, dtype=torch.float32, device=views.device) + 0.5
    weights = (1 - (centers * scales - centers[:, None]).abs()).clamp_(min=0)  # the triangle filter, [B, 1, S, S]
    weights = weights / weights.sum(3, keepdim=True).clamp_(min=1e-6)
    reduced = compress_images(weights @ views @ weights.mT, compression)
    coordinates = 2 * centers * scales[:, 0] / size - 1  # [B, 1, S]
    grid = torch.stack(torch.broadcast_tensors(coordinates, coordinates.mT), 3)
    return functional.grid_sample(reduced, grid, "bicubic", "border", align_corners=False)


def compress_images(images: Tensor, compression: Tensor) -> Tensor:
    """Quantise float RGB `images` [B, 3, S, S] by this module's formula, with `compression` [B, 1, 1, 1]."""
    frequencies = torch.arange(BLOCK_SIZE, dtype=torch.float32, device=images.device)
    cosines = torch.cos(math.pi / BLOCK_SIZE * frequencies[:, None] * (frequencies + 0.5))
    basis = functional.normalize(cosines)  # the orthonormal DCT-II
    basis = torch.kron(basis, basis)
    luma = compute_luma(images)
    blue, red = (images[:, 2:] - luma) / (BLUE_RANGE * CHROMA_STEP), (images[:, :1] - luma) / (RED_RANGE * CHROMA_STEP)
    blocks = functional.pixel_unshuffle(torch.stack([luma, blue, red], 1), BLOCK_SIZE)  # [B, 3, 64, S / 8, S / 8]
    steps = compression * (1 + FREQUENCY_SLOPE * (frequencies[:, None] + frequencies)).view(-1, 1)
    coefficients = (basis @ blocks.flatten(3)).div_(steps).round_().mul_(steps)
    luma, blue, red = functional.pixel_shuffle((basis.T @ coefficients).view(blocks.shape), BLOCK_SIZE).unbind(1)
    blue, red = blue * (BLUE_RANGE * CHROMA_STEP), red * (RED_RANGE * CHROMA_STEP)
    green = -(LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[2] * blue) / LUMA_WEIGHTS[1]
    return torch.cat([red, green, blue], 1).add_(luma)
