"""Heads on the pooled embedding. Embeddings differ between photographs by about 1%, so every head runs in fp32."""

import math

import torch
from torch import Tensor, nn

from hrvrl_fast.ops.reference.block import layer_norm
from hrvrl_fast.spec import NORM_EPS

HIDDEN_WIDTH = 384
PROJECTION_WIDTH = 128


class ProjectionHead(nn.Module):
    """Map an embedding [B, width] to a unit vector [B, 128] and to (non-vascular, vascular) logits [B, 2]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.project = nn.Sequential(
            nn.Linear(width, HIDDEN_WIDTH), nn.GELU(), nn.Linear(HIDDEN_WIDTH, PROJECTION_WIDTH)
        )
        self.vascular = nn.Linear(width, 2)

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(embedding.device.type, enabled=False):
            normalized = self.norm(embedding)
            return nn.functional.normalize(self.project(normalized), dim=-1), self.vascular(normalized)


class ClassifierHead(nn.Module):
    """Map an embedding [B, D] to logits [B, K]. Subclasses start with LayerNorm and end with the layer `out`."""

    out: nn.Linear

    def compute_features(self, embedding: Tensor) -> Tensor:
        """Return the input of `out` for `embedding` [B, D]."""
        raise NotImplementedError

    def _compute_gradient_after_norm(self, embedding: Tensor) -> Tensor:
        """Return each logit's gradient [B or 1, K, D] with respect to the normalised embedding."""
        raise NotImplementedError

    def forward(self, embedding: Tensor) -> Tensor:
        with torch.autocast(embedding.device.type, enabled=False):
            return self.out(self.compute_features(embedding))

    def compute_gradient(self, embedding: Tensor) -> Tensor:
        """Return each logit's gradient [B, K, D] with respect to `embedding`, in evaluation mode, without autograd.

        Through y = (e - mean) / sigma, a gradient g becomes (g - mean(g) - y mean(g y)) / sigma.
        """
        centered = (embedding - embedding.mean(-1, keepdim=True))[:, None]
        inverse_std = torch.rsqrt((centered * centered).mean(-1, keepdim=True) + NORM_EPS)
        gradients, y = self._compute_gradient_after_norm(embedding), centered * inverse_std
        return (gradients - gradients.mean(-1, keepdim=True) - y * (gradients * y).mean(-1, keepdim=True)) * inverse_std


class ProbeHead(ClassifierHead):
    """LayerNorm, standardisation, Linear."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.out = nn.Linear(width, class_count)

    @torch.no_grad()
    def fit_standardization(self, embeddings: Tensor) -> None:
        """Set the buffers so that the features of `embeddings` [N, D] have mean 0 and standard deviation 1."""
        deviation, mean = torch.std_mean(layer_norm(embeddings), dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.clamp_min(1e-5))

    def compute_features(self, embedding: Tensor) -> Tensor:
        return (layer_norm(embedding) - self.mean) / self.deviation

    def _compute_gradient_after_norm(self, embedding: Tensor) -> Tensor:
        return (self.out.weight / self.deviation)[None]


class MlpHead(ClassifierHead):
    """The paper's head: LayerNorm, Linear, BatchNorm, GELU, Linear."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.hidden = nn.Linear(width, HIDDEN_WIDTH)
        self.batch_norm = nn.BatchNorm1d(HIDDEN_WIDTH)
        self.out = nn.Linear(HIDDEN_WIDTH, class_count)

    def _compute_preactivation(self, embedding: Tensor) -> Tensor:
        return self.batch_norm(self.hidden(self.norm(embedding)))

    def compute_features(self, embedding: Tensor) -> Tensor:
        return nn.functional.gelu(self._compute_preactivation(embedding))

    def _compute_gradient_after_norm(self, embedding: Tensor) -> Tensor:
        assert self.batch_norm.running_var is not None
        z = self._compute_preactivation(embedding)
        gelu_gradient = 0.5 * (1 + torch.erf(z / math.sqrt(2))) + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        scale = self.batch_norm.weight * torch.rsqrt(self.batch_norm.running_var + self.batch_norm.eps)
        return (self.out.weight * (gelu_gradient * scale)[:, None]) @ self.hidden.weight * self.norm.weight


HEAD_TYPES = {"probe": ProbeHead, "mlp": MlpHead}
