"""Stage 2: segment arteries and veins in patches, and predict the distance transform of each mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.region_mask import region_mask
from hrvrl_fast.ops.segmentation_loss import segmentation_loss
from hrvrl_fast.runtime.environment import get_world
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.augment import Augmentation
from hrvrl_fast.sampling.batches import SegmentationBatches
from hrvrl_fast.training.pretraining_recipes import Stage
from hrvrl_fast.training.task import Task, create_decay_groups

CONTEXT_MOMENTUM = 0.99  # the context stream averages the encoder over about a hundred steps


class SegmentationTask(Task):
    """Trains the encoder and the segmenter of `network` on patches of `atlas`."""

    title, unit = "Stage 2", "patches"

    def __init__(self, network: Network, atlas: Atlas, stage: Stage, augmentation: Augmentation) -> None:
        super().__init__()
        assert network.spec.segmenter is not None
        world, context = get_world(), network.spec.segmenter.context
        self.network, self.stage, self.batch_size = network, stage, stage.batch_size
        self.batches = SegmentationBatches(
            atlas, stage.batch_size, stage.settings.seed, context, world.rank, world.size, stage.view_size, augmentation
        )
        network.encoder.set_drop_path(stage.drop_path)
        network.update_context(0)

    def create_batch(self, step: int) -> dict[str, np.ndarray]:
        return self.batches.batch(step)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        context = region_mask(batch["context"]) if "context" in batch else None
        logits, distance = self.network.segment_vessels(region_mask(batch["patch"]), context)
        return {"loss": segmentation_loss(logits, batch["labels"], distance, batch["distance"])}

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        assert self.network.segmenter is not None
        encoder_groups = create_decay_groups(self.network.encoder.parameters(), self.stage.encoder_scale)
        return create_decay_groups(self.network.segmenter.parameters()) + encoder_groups

    def update_averages(self, step: int) -> None:
        self.network.update_context(CONTEXT_MOMENTUM)
