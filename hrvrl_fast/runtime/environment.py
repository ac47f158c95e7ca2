"""The environment variables that configure a process, read once."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class World:
    """The rank of this process among those that `torchrun` started. A single process is rank 0 of 1."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0


@dataclass(frozen=True)
class Environment:
    world: World
    backend: str  # HRVRL_FAST_BACKEND
    cache_directory: str | None  # HRVRL_FAST_CACHE
    is_torchrun: bool  # TORCHELASTIC_RUN_ID is set


@functools.cache
def get_environment() -> Environment:
    """Read the variables on the first call of each process, so that a launcher can set them after the import."""
    get = os.environ.get
    ranks = get("RANK", 0), get("WORLD_SIZE", 1), get("LOCAL_RANK", 0), get("LOCAL_WORLD_SIZE", 1)
    backend, is_torchrun = get("HRVRL_FAST_BACKEND") or "auto", "TORCHELASTIC_RUN_ID" in os.environ
    return Environment(World(*map(int, ranks)), backend, get("HRVRL_FAST_CACHE"), is_torchrun)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_environment.cache_clear)


def get_world() -> World:
    return get_environment().world


def get_cache_directory() -> Path:
    """Return the directory for autotuning results and TensorRT caches, which are safe to delete."""
    if directory := get_environment().cache_directory:
        return Path(directory)
    import platformdirs

    return platformdirs.user_cache_path("hrvrl-fast")
