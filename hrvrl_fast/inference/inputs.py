"""The photographs and masks of one call, in any of the forms that the public methods accept."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from hrvrl_fast.data.decoding import Source, detach_source, is_single_source
from hrvrl_fast.errors import HrvrlError

Photos = Source | Iterable[Source]
Masks = Source | Iterable[Source | None]

_END = object()


class WarmUpPhotos(list[Source]):
    """Photographs that reach every network, whatever their quality score or modality."""


@dataclass(frozen=True)
class Inputs:
    pairs: Iterable[tuple[Source, Source | None]]  # a photograph and its mask
    count: int | None  # None for a live stream
    is_warm_up: bool = False


def collect_inputs(photos: Photos, masks: Masks | None = None) -> Inputs:
    """Pair `photos` with `masks`. Raises `HrvrlError` if their lengths differ."""
    sources = _as_iterable(photos)
    count = len(sources) if isinstance(sources, Sized) else None
    if masks is None:
        return Inputs(((photo, None) for photo in _detach_sources(sources)), count, isinstance(photos, WarmUpPhotos))
    mask_sources = _as_iterable(masks)
    if not isinstance(mask_sources, Sized):
        count = None
    elif count not in (None, len(mask_sources)):
        raise HrvrlError(f"{count} photographs but {len(mask_sources)} artery/vein masks; give one mask for each")
    return Inputs(_zip_masks(_detach_sources(sources), _detach_sources(mask_sources)), count)


def _as_iterable(sources: Any) -> Iterable[Any]:
    """Wrap a single source in a list, so that it is not iterated by character, byte, line or row."""
    return [sources] if is_single_source(sources) else sources


def _detach_sources(sources: Iterable[Any]) -> Iterator[Any]:
    """Snapshot each source as it is queued: a generator may close a file or refill a buffer right after yielding it."""
    is_stored = isinstance(sources, list | tuple | np.ndarray)
    return (source if is_stored and isinstance(source, np.ndarray) else detach_source(source) for source in sources)


def _zip_masks(photos: Iterator[Source], masks: Iterator[Any]) -> Iterator[tuple[Source, Any]]:
    for photo in photos:
        if (mask := next(masks, _END)) is _END:
            raise HrvrlError("the artery/vein masks ended before the photographs; give one mask for each")
        yield photo, mask
    if next(masks, _END) is not _END:
        raise HrvrlError("the photographs ended before the artery/vein masks; give one mask for each")
