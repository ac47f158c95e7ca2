"""Stage 1: two views of a vascular instance are a positive pair, and every non-vascular view is a negative."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.heads import ProjectionHead
from hrvrl_fast.ops.nt_xent import nt_xent
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.batches import ContrastiveBatches
from hrvrl_fast.spec import WIDTHS
from hrvrl_fast.training.distributed import gather_rows
from hrvrl_fast.training.pretraining_recipes import Stage
from hrvrl_fast.training.task import Task, create_decay_groups

TEMPERATURE = 0.1
VASCULAR_WEIGHT = 0.1  # of the vascular/non-vascular head's cross-entropy
PROJECTION_BATCH_SIZE = 16


class ContrastiveTask(Task):
    """Trains `encoder` and a new projection head on the instances of `atlas`."""

    title, unit = "Stage 1", "instances"

    def __init__(self, encoder: Encoder, atlas: Atlas, stage: Stage) -> None:
        super().__init__()
        world, seed, self.batch_size = get_world(), stage.settings.seed, 2 * stage.batch_size
        self.encoder, self.head = encoder, ProjectionHead(WIDTHS[encoder.size][-1])
        self.batches = ContrastiveBatches(atlas, stage.batch_size, seed, world.rank, world.size, stage.view_size)
        self.stage = stage.with_steps(stage.settings.steps * self.batches.steps_per_epoch) if stage.in_epochs else stage
        encoder.set_drop_path(stage.drop_path)

    def create_batch(self, step: int) -> dict[str, np.ndarray]:
        return {"views": self.batches.batch(step)}

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        vectors, logits = self.head(self._embed_views(batch["views"].flatten(0, 1)))
        vascular, non_vascular = vectors.chunk(2)
        first, second = vascular.chunk(2)
        contrastive_loss = nt_xent(first, second, gather_rows(non_vascular), TEMPERATURE)
        is_vascular = (torch.arange(len(logits), device=logits.device) < len(vascular)).long()
        return {
            "loss": contrastive_loss + VASCULAR_WEIGHT * nn.functional.cross_entropy(logits, is_vascular),
            "contrastive_loss": contrastive_loss,
            "vascular_accuracy": (logits.argmax(1) == is_vascular).float().mean(),
        }

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        encoder_groups = create_decay_groups(self.encoder.parameters(), self.stage.encoder_scale)
        return create_decay_groups(self.head.parameters()) + encoder_groups

    def _embed_views(self, views: Tensor) -> Tensor:
        return self.encoder.pool_features(self.encoder(region_mask(views)))

    @torch.no_grad()
    def project_views(self, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit vectors [N, 128] of uint8 `views` [N, H, W, 3], and their log-odds of being vascular [N]."""
        device, batches = self.head.vascular.weight.device, torch.from_numpy(views).split(PROJECTION_BATCH_SIZE)
        vectors, logits = self.head(torch.cat([self._embed_views(batch.to(device)) for batch in batches]))
        return vectors.cpu().numpy(), (logits[:, 1] - logits[:, 0]).cpu().numpy()
