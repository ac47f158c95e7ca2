"""Patch-context fusion: channel self-attention on a patch's features, and cross-attention to its context's."""

import torch
from torch import Tensor, nn

from hrvrl_fast.spec import NORM_EPS

HEAD_COUNT = 4


class ChannelAttention(nn.Module):
    """Each channel of `x` attends to the channels of `source`, by cosine similarity. Both are [B, H, W, C]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(width, NORM_EPS), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(width, NORM_EPS), nn.Linear(width, 2 * width))
        self.sharpness = nn.Parameter(torch.ones(HEAD_COUNT, 1, 1))
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        query, key, value = (
            part.flatten(1, 2).transpose(1, 2).unflatten(1, (HEAD_COUNT, -1))  # [B, heads, C / heads, H W]
            for part in (self.query(x), *self.key_value(source).chunk(2, dim=-1))
        )
        cosine = nn.functional.normalize(query.float(), dim=-1) @ nn.functional.normalize(key.float(), dim=-1).mT
        mixed = (cosine * self.sharpness).softmax(-1).to(value.dtype) @ value
        return self.out(mixed.flatten(1, 2).transpose(1, 2).reshape(x.shape))


class PatchContextFusion(nn.Module):
    """Add a gated sum of self-attention and cross-attention to `patch`. It and `context` are [B, H, W, C].

    Both terms have a scale that is initialised to zero, so the module starts as the identity.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.within, self.across = ChannelAttention(width), ChannelAttention(width)
        self.gate = nn.Linear(2 * width, width)
        self.scales = nn.Parameter(torch.zeros(2, width))

    def forward(self, patch: Tensor, context: Tensor) -> Tensor:
        self_attention, cross_attention = self.within(patch, patch), self.across(patch, context)
        gate = self.gate(torch.cat([self_attention, cross_attention], -1)).sigmoid()
        return patch + self.scales[0] * gate * self_attention + self.scales[1] * (1 - gate) * cross_attention
