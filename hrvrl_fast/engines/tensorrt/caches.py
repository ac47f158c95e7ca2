"""TensorRT's timing and runtime caches on disk. TensorRT validates them, and works without them."""

from contextlib import suppress

from hrvrl_fast.runtime.environment import get_cache_directory
from hrvrl_fast.runtime.files import write_atomically


def read_cache(name: str) -> bytes:
    """Return the content of the cache file `name`, which is empty if the file cannot be read."""
    with suppress(OSError):
        return (get_cache_directory() / "tensorrt" / name).read_bytes()
    return b""


def write_cache(name: str, content: bytes) -> None:
    """Replace the cache file `name` with `content`, unless the cache directory is not writable."""
    with suppress(OSError), write_atomically(get_cache_directory() / "tensorrt" / name) as temporary:
        temporary.write_bytes(content)
