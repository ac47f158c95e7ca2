"""The encoder as plain tensors, with LayerNorm's weight and bias and the layer scale folded into linear layers.

Training, every engine and the export use this form. Folding is differentiable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hrvrl_fast.ops.reference.block import (
    STEM_PATCH,
    Affine,
    BlockWeights,
    StemWeights,
    block_reference,
    downsample_reference,
    stem_reference,
)

if TYPE_CHECKING:
    from hrvrl_fast.models.encoder import Block, Encoder

BlockFunction = Callable[[Tensor, BlockWeights, torch.dtype, Tensor | None], Tensor]


@dataclass(frozen=True)
class FoldedStage:
    downsample: Affine | None  # on 2 x 2 patches of the normalised feature map; the first stage has none
    blocks: tuple[BlockWeights, ...]


@dataclass(frozen=True)
class FoldedEncoder:
    stem: StemWeights
    stages: tuple[FoldedStage, ...]

    def compute_pyramid(
        self,
        x: Tensor,
        dtype: torch.dtype,
        block: BlockFunction = block_reference,
        drop_path_scales: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        """Return the fp32 feature maps [B, h, w, C] after the stem and after each stage.

        Args:
            x: Normalised pixels [B, H, W, 3].
            dtype: The type of the matrix products.
            block: The implementation of a residual block.
            drop_path_scales: For each block, the factors [B] of its residual branch, or None. Empty for inference.
        """
        scales = iter(drop_path_scales)
        feature_maps = [x := stem_reference(_crop_to_patches(x, STEM_PATCH), self.stem)]
        for stage in self.stages:
            if stage.downsample is not None:
                x = downsample_reference(_crop_to_patches(x, 2), stage.downsample, dtype)
            for weights in stage.blocks:
                x = block(x, weights, dtype, next(scales, None))
            feature_maps.append(x)
        return feature_maps


def _crop_to_patches(x: Tensor, side: int) -> Tensor:
    """Drop the last rows and columns of `x` [B, H, W, C] that fill no patch of `side`, like a strided convolution."""
    _, height, width, _ = x.shape
    return x[:, : height - height % side, : width - width % side] if height % side or width % side else x


def fold_encoder(encoder: "Encoder") -> FoldedEncoder:
    """Fold the current parameters of `encoder`, in fp32. For inference, call it under `torch.no_grad()`."""
    norm = encoder.stem.norm
    stem = StemWeights(_to_affine(encoder.stem.conv), norm.weight.float(), norm.bias.float())
    stages = []
    for stage in encoder.stages:
        downsample = stage.downsample
        linear = None if downsample is None else _fold_layer_norm(_to_affine(downsample.conv), downsample.norm)
        stages.append(FoldedStage(linear, tuple(_fold_block(block) for block in stage.blocks)))
    return FoldedEncoder(stem, tuple(stages))


def _to_affine(layer: nn.Linear | nn.Conv2d) -> Affine:
    assert layer.bias is not None
    return Affine(layer.weight.movedim(1, -1).flatten(1).float(), layer.bias.float())


def _fold_layer_norm(linear: Affine, norm: nn.LayerNorm) -> Affine:
    """Fold the weight g and bias s of `norm` into `linear`: W (g y + s) + b = (W g) y + (W s + b)."""
    weight = linear.weight.unflatten(1, (-1, len(norm.weight)))
    return Affine((weight * norm.weight.float()).flatten(1), (weight * norm.bias.float()).sum((1, 2)) + linear.bias)


def _fold_block(block: "Block") -> BlockWeights:
    assert block.depthwise.bias is not None
    scale = block.scale.float()
    project = Affine(block.project.weight.float() * scale[:, None], block.project.bias.float() * scale)
    expand = _fold_layer_norm(_to_affine(block.expand), block.norm)
    return BlockWeights(block.depthwise.weight.float(), block.depthwise.bias.float(), expand, project)
