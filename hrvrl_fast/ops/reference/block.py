"""The encoder's operations in plain PyTorch: the reference of every GPU and CPU kernel.

    block(x) = x + W2 gelu(W1 norm(depthwise(x)) + b1) + b2

`norm` is LayerNorm without its affine, which is folded into W1 and b1, as the layer scale is into W2 and b2. Maps are
[B, H, W, C]. The stem, the residual stream and LayerNorm's statistics stay in fp32; `dtype` is that of the products.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.spec import NORM_EPS

KERNEL_SIZE = 7
STEM_PATCH = 4


class Affine(NamedTuple):
    """A linear layer. On square patches, its inputs run over (row, column, channel)."""

    weight: Tensor  # [out, in]
    bias: Tensor  # [out]

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class StemWeights(NamedTuple):
    linear: Affine  # 48 -> C
    norm_weight: Tensor  # [C], LayerNorm's affine, which the residual connection prevents from being folded
    norm_bias: Tensor


class BlockWeights(NamedTuple):
    depthwise: Tensor  # [C, 1, 7, 7]
    depthwise_bias: Tensor
    expand: Affine  # C -> 4C
    project: Affine  # 4C -> C


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Normalise the last axis of `x` in fp32, with an optional affine."""
    return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, NORM_EPS)


def extract_patches(x: Tensor, side: int) -> Tensor:
    """[B, H, W, C] to [B, H / side, W / side, side * side * C]."""
    _, height, width, channels = x.shape
    rows, columns = height // side, width // side
    split = x.reshape(-1, side, columns, side * channels)
    return split.transpose(1, 2).reshape(-1, rows, columns, side * side * channels)


def stem_reference(x: Tensor, weights: StemWeights) -> Tensor:
    """Normalised pixels [B, H, W, 3] to the first fp32 map."""
    return layer_norm(weights.linear(extract_patches(x.float(), STEM_PATCH)), weights.norm_weight, weights.norm_bias)


def downsample_reference(x: Tensor, linear: Affine, dtype: torch.dtype) -> Tensor:
    """Map `x` [B, H, W, C] to fp32 [B, H / 2, W / 2, 2 C], with the product in `dtype`."""
    return linear(extract_patches(layer_norm(x).to(dtype), 2)).float()


def depthwise_norm_reference(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Convolve `x` [B, H, W, C] with `weight` [C, 1, 7, 7] in `dtype`, and normalise each pixel."""
    planes = x.to(dtype).permute(0, 3, 1, 2)
    planes = functional.conv2d(planes, weight.to(dtype), bias.to(dtype), padding=KERNEL_SIZE // 2, groups=x.shape[-1])
    return layer_norm(planes.permute(0, 2, 3, 1)).to(dtype)


def mlp_reference(y: Tensor, expand: Affine, project: Affine) -> Tensor:
    """The block's branch, in the type of `y`."""
    return project(functional.gelu(expand(y)))


def block_reference(
    x: Tensor, weights: BlockWeights, dtype: torch.dtype, drop_path_scale: Tensor | None = None
) -> Tensor:
    """Return the block's output for `x` [B, H, W, C]. `drop_path_scale` [B] multiplies each image's branch."""
    y = depthwise_norm_reference(x, weights.depthwise, weights.depthwise_bias, dtype)
    branch = mlp_reference(y, weights.expand, weights.project)
    return x + (branch if drop_path_scale is None else branch * drop_path_scale[:, None, None, None])
