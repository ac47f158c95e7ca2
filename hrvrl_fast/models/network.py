"""A complete model: the encoder, with the classifier head and the segmenter that its spec names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.heads import HEAD_TYPES, ClassifierHead
from hrvrl_fast.models.segmenter import Segmenter
from hrvrl_fast.spec import ModelSpec


class ScoreTensors(NamedTuple):
    """The fp32 outputs for a batch. A model with no classifier has K = 0."""

    logits: Tensor  # [B, K], before the temperature
    embedding: Tensor  # [B, D]
    maps: Tensor  # [B, K, h, w], each logit's Grad-CAM before its ReLU, so that the maps can be combined linearly


class Network(nn.Module):
    """The modules of `spec`. Their attribute names are the tensor keys in model files and checkpoints."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = Encoder(spec.size)
        self.head: ClassifierHead | None = None
        if spec.classifier:
            self.head = HEAD_TYPES[spec.classifier.head](spec.embedding_size, len(spec.classifier.classes))
        self.segmenter = Segmenter(spec.size, spec.segmenter) if spec.segmenter else None

    def compute_scores(self, feature_map: Tensor) -> ScoreTensors:
        """Compute the logits, embedding and Grad-CAM maps from the encoder's last `feature_map` [B, h, w, D]."""
        embedding = Encoder.pool_features(feature_map)
        logits = self.compute_logits(embedding)
        if self.head is None:
            return ScoreTensors(logits, embedding, feature_map.float().permute(0, 3, 1, 2)[:, :0])
        return ScoreTensors(logits, embedding, self.compute_signed_maps(feature_map, embedding))

    def compute_logits(self, embedding: Tensor) -> Tensor:
        """Compute logits [B, K] from `embedding` [B, D]. A model with no classifier has K = 0."""
        return embedding[:, :0] if self.head is None else self.head(embedding)

    def compute_signed_maps(self, feature_map: Tensor, embedding: Tensor) -> Tensor:
        """Compute each class's Grad-CAM [B, K, h, w] before its ReLU, from `feature_map` and its mean, `embedding`.

        The head's only input is that mean, so a logit has the same gradient at every position: the head's gradient
        divided by h w.
        """
        assert self.head is not None
        _, height, width, _ = feature_map.shape
        weights = self.head.compute_gradient(embedding) / (height * width)
        return (weights @ feature_map.float().flatten(1, 2).mT).unflatten(2, (height, width))

    def segment_vessels(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Run the encoder and `Segmenter.forward` on normalised pixels `x` and `context`, each [B, H, W, 3]."""
        assert self.segmenter is not None
        return self.segmenter(self.encoder.compute_pyramid(self.segmenter.preprocess_pixels(x)), context)

    @torch.no_grad()
    def update_context(self, momentum: float) -> None:
        """Update the context encoder as a moving average of the encoder. A `momentum` of 0 copies the weights."""
        if self.segmenter is not None and self.segmenter.context_encoder is not None:
            average, current = self.segmenter.context_encoder.parameters(), self.encoder.parameters()
            torch._foreach_lerp_(list(average), list(current), 1 - momentum)
