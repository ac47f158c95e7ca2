"""Embeddings of cached photographs on the inference engine, sharded across the ranks."""

from collections.abc import Sequence
from contextlib import closing, nullcontext

import numpy as np

from hrvrl_fast.datasets.decoded_cache import DecodedCache
from hrvrl_fast.engines.pytorch.engine import TorchEngine
from hrvrl_fast.models.network import Network
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan, JobSize
from hrvrl_fast.runtime.progress import track_progress
from hrvrl_fast.runtime.threads import map_in_batches
from hrvrl_fast.training.distributed import gather_objects, get_rank_shard


def compute_embeddings(
    network: Network,
    store: DecodedCache,
    rows: np.ndarray,
    plan: ExecutionPlan,
    subsets: Sequence[int] = (WHOLE,),
    quiet: bool = False,
) -> np.ndarray:
    """Return float32 [rows, subsets, D] on every rank. Under a 16-bit `plan`, the engine chooses the precision."""
    shard = get_rank_shard(rows)
    embeddings = [np.empty((0, len(subsets), network.spec.embedding_size), np.float32)]
    if len(shard):
        progress = nullcontext(lambda count: None) if quiet else track_progress("Embedding", len(shard), "photographs")
        engine = TorchEngine(network, plan.device, "fp32" if plan.precision == "fp32" else "auto")
        with closing(engine), progress as advance:
            job = engine.plan_job(JobSize(len(shard), len(subsets)))
            for batch in map_in_batches(store.read, shard, job.batch_size, job.worker_count, is_live=False):
                regions = None if tuple(subsets) == (WHOLE,) else np.stack([row[..., 3] for row in batch])
                photos = np.stack([row[..., :3] for row in batch])
                embeddings.append(engine.run(photos, regions, subsets, job).embedding)
                advance(len(batch))
    return np.concatenate(gather_objects(np.concatenate(embeddings)))
