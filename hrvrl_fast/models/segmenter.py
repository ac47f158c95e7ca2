"""The modules that artery/vein segmentation adds to the encoder: context stream, decoder and distance branch.

The decoder predicts a vessel logit v and, for artery and vein, a type logit t that is conditional on a vessel:
P(vessel) = sigmoid(v) and P(type) = sigmoid(v) sigmoid(t). So the shape is learned once, and the type only on vessels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.fusion import PatchContextFusion
from hrvrl_fast.ops.reference.block import STEM_PATCH, layer_norm
from hrvrl_fast.ops.reference.contrast import local_contrast
from hrvrl_fast.spec import WIDTHS, SegmenterSpec, Size

VESSEL_TYPE_COUNT = 2  # artery and vein
DECODER_WIDTHS: dict[Size, tuple[int, int]] = {"tiny": (96, 128), "atto": (48, 64)}  # at strides 4 and 8
INITIAL_VESSEL_LOGIT = -2.5  # the prior: about 1 pixel in 13 is vessel


def _combine_logits(vessel: Tensor, types: Tensor) -> Tensor:
    """Return the artery, vein and vessel logits, by logit(sigmoid(v) sigmoid(t)) = v - softplus(softplus(v) - t)."""
    return torch.cat([vessel - functional.softplus(functional.softplus(vessel) - types), vessel], 1)


def _create_conv_block(input_width: int, width: int, kernel_size: int) -> nn.Sequential:
    conv = nn.Conv2d(input_width, width, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def _to_normalized_nchw(x: Tensor) -> Tensor:
    """Convert `x` [B, H, W, C] to [B, C, H, W] after LayerNorm, since the residual stream reaches the thousands."""
    return layer_norm(x).permute(0, 3, 1, 2)


class _UpsampleBlock(nn.Module):
    """Upsample a feature map by 2, add the skip connection, and apply a 3 x 3 convolution."""

    def __init__(self, input_width: int, skip_width: int, width: int) -> None:
        super().__init__()
        self.coarse, self.skip = _create_conv_block(input_width, width, 1), _create_conv_block(skip_width, width, 1)
        self.mix = _create_conv_block(width, width, 3)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.mix(functional.interpolate(self.coarse(coarse), scale_factor=2.0) + self.skip(skip))


class Segmenter(nn.Module):
    """The decoder for an encoder of `size`. Its three output channels are artery, vein and vessel.

    In every method, `pyramid` is the result of `Encoder.compute_pyramid`, and `context` is the normalised pixels
    [B, H, W, 3] around each patch, which a segmenter with `spec.context` requires.
    """

    def __init__(self, size: Size, spec: SegmenterSpec) -> None:
        super().__init__()
        (first, second, last), (fine, middle) = WIDTHS[size], DECODER_WIDTHS[size]
        self.local_contrast = spec.local_contrast
        self.context_encoder = Encoder(size).requires_grad_(False) if spec.context else None
        self.fusion = PatchContextFusion(last) if spec.context else None
        self.middle = _UpsampleBlock(last, second, middle)
        self.fine = _UpsampleBlock(middle, 2 * first, fine)
        self.out = nn.Conv2d(fine, STEM_PATCH**2 + VESSEL_TYPE_COUNT, 3, padding=1)
        assert self.out.bias is not None
        nn.init.constant_(self.out.bias[: STEM_PATCH**2], INITIAL_VESSEL_LOGIT)
        self.distance = nn.Sequential(_create_conv_block(first, 16, 3), nn.Conv2d(16, 3 * 4, 1), nn.PixelShuffle(2))

    def preprocess_pixels(self, x: Tensor) -> Tensor:
        """Convert normalised pixels `x` [B, H, W, 3] to the encoder's input."""
        return local_contrast(x) if self.local_contrast else x

    def forward(self, pyramid: list[Tensor], context: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return fp32 logits [B, 3, H, W] and, in training mode, distances [B, 3, H / 2, W / 2]."""
        vessel, types, first = self._decode_pyramid(pyramid, context)
        return _combine_logits(vessel, types), self.distance(first) if self.training else None

    def compute_probabilities(self, pyramid: list[Tensor], context: Tensor | None = None) -> Tensor:
        """Return fp32 probabilities [B, 3, H, W], for inference."""
        vessel, types, _ = self._decode_pyramid(pyramid, context)
        vessel = vessel.sigmoid_()
        return torch.cat([types.sigmoid_().mul_(vessel), vessel], 1)

    def _decode_pyramid(self, pyramid: list[Tensor], context: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return v [B, 1, H, W], t [B, 2, H, W], and the first stage's normalised feature map."""
        *skips, last = pyramid
        if self.context_encoder is not None and self.fusion is not None:
            assert context is not None
            with torch.no_grad():
                context_features = self.context_encoder(self.preprocess_pixels(context))
            last = self.fusion(last, context_features)
        stem, first, second, last = map(_to_normalized_nchw, (*skips, last))
        decoded = self.fine(self.middle(last, second), torch.cat([stem, first], 1))
        vessel, types = self.out(decoded).float().contiguous().split([STEM_PATCH**2, VESSEL_TYPE_COUNT], 1)
        types = functional.interpolate(types, scale_factor=float(STEM_PATCH), mode="bilinear")
        return functional.pixel_shuffle(vessel, STEM_PATCH), types, first
