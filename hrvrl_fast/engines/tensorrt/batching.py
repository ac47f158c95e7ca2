"""The batch sizes that an engine runs, and the splitting of a call into chunks that fit them."""

import itertools
from collections.abc import Iterator

from hrvrl_fast.engines.tensorrt.masking import MAX_SUBSET_COUNT

EXPLANATION_BATCH_SIZE = 7  # the subsets of one photograph
BATCH_SIZE_RATIO = 4  # between consecutive larger sizes, which bounds the cost of padding

Chunk = tuple[slice, slice]  # an index into [photographs, subsets]


def get_batch_sizes(capacity: int) -> list[int]:
    """Return 1, 7, 28, 112 and so on below `capacity`, and then `capacity`. A chunk is padded to the next of these.

    With so few input shapes, each gets tuned kernels and a CUDA graph, and the self-check covers all of them.
    """
    sizes = [1, EXPLANATION_BATCH_SIZE]
    while sizes[-1] < capacity:
        sizes.append(BATCH_SIZE_RATIO * sizes[-1])
    return [*(size for size in sizes if size < capacity), capacity]


def split_into_chunks(photo_count: int, subset_count: int, capacity: int) -> Iterator[Chunk]:
    """Split photographs x subsets into chunks of at most `capacity` inputs, with a photograph's subsets together."""
    subset_step = min(subset_count, MAX_SUBSET_COUNT, capacity) or 1
    photo_step = capacity // subset_step
    for photo, subset in itertools.product(range(0, photo_count, photo_step), range(0, subset_count, subset_step)):
        yield slice(photo, photo + photo_step), slice(subset, subset + subset_step)
