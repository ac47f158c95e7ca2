"""The encoder and its preprocessing for users' own PyTorch code, in the conventions of timm and torchvision."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hrvrl_fast.data.loading import Source, load_framed
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.ops.block import run_training_block
from hrvrl_fast.ops.reference.block import block_reference
from hrvrl_fast.regions import normalize_pixels
from hrvrl_fast.spec import STRIDE, WIDTHS, Framing


@dataclass(frozen=True)
class FundusTransform:
    """The preprocessing of `predict` and `embed`, without the quality gate. It holds no state, so workers can use it.

    Attributes:
        framing: "disc", "center" or "pad".
        size: The side S of the result, in pixels.
    """

    framing: Framing
    size: int

    def __call__(self, photo: Source | Tensor) -> Tensor:
        """Decode `photo`, crop its fundus, and normalise it with ImageNet's mean and standard deviation.

        Args:
            photo: A path, bytes, a binary file object, a PIL image, an RGB array [H, W, 3] or a uint8 tensor [3, H, W].

        Returns:
            float32 [3, S, S].

        Raises:
            HrvrlError: If `photo` cannot be decoded, or holds several photographs.
        """
        if isinstance(photo, Tensor):
            if photo.ndim != 3 or len(photo) > 4 or photo.dtype != torch.uint8:
                raise HrvrlError(f"a photograph must be a uint8 tensor [3, H, W], but is {_describe_tensor(photo)}")
            photo = photo.permute(1, 2, 0).squeeze(2).contiguous().numpy(force=True)
        try:
            pixels = load_framed(photo, self.framing, self.size, gate=False).pixels
        except HrvrlError as error:
            if isinstance(photo, str | os.PathLike):
                raise type(error)(f"{os.fspath(photo)}: {error}") from error
            raise
        return torch.from_numpy(normalize_pixels(pixels)).permute(2, 0, 1).contiguous()


class FundusEncoder(nn.Module):
    """ConvNeXt without its last stage, as `load_encoder` returns it. Results have the type of its parameters.

    Attributes:
        transform: Converts a photograph to an input of this module.
        num_features: The embedding width D.
        fused: Whether the blocks run on the fused kernels.
        feature_map: An identity layer on the result of `forward_features`, for hooks. The layers in `encoder` only hold
            parameters, and are never called.
    """

    def __init__(self, encoder: Encoder, transform: FundusTransform, fused: bool) -> None:
        super().__init__()
        self.encoder, self.feature_map = encoder, nn.Identity()
        self.transform, self.num_features, self.fused = transform, WIDTHS[encoder.size][-1], fused

    def forward_features(self, x: Tensor) -> Tensor:
        """Map normalised pixels `x` [B, 3, H, W] to the feature map [B, D, H // 16, W // 16]."""
        if not x.is_floating_point() or x.ndim != 4 or x.shape[1] != 3 or x.shape[2] < STRIDE or x.shape[3] < STRIDE:
            raise HrvrlError(
                f"the input must be a float tensor [B, 3, H, W] with H and W of at least {STRIDE}, but is "
                f"{_describe_tensor(x)}; stack the results of `transform`"
            )
        run_block = run_training_block if self.fused else block_reference
        feature_map = self.encoder.compute_pyramid(x.permute(0, 2, 3, 1), run_block)[-1]
        return self.feature_map(feature_map.permute(0, 3, 1, 2).contiguous().to(self.encoder.stem.conv.weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        """Map normalised pixels `x` [B, 3, H, W] to the embedding [B, D], the mean of `forward_features`."""
        return self.forward_features(x).mean((2, 3))


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
