"""Decorators for Numba kernels that release the GIL, are thread-safe and compile on first use."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

_SOURCE_ROOT = Path(__file__).parents[2]
_PACKAGE_IMPORT = re.compile(rb"^from (hrvrl_fast[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_launch_lock = threading.Lock()


@functools.cache
def _hash_module_sources(module: str) -> str:
    """Hash the source of `module` and of every module of this package that it imports, directly or not."""
    path = _SOURCE_ROOT / f"{module.replace('.', '/')}.py"
    source = path.read_bytes() if path.is_file() else b""
    digest = hashlib.sha256(source)
    for parent, names in _PACKAGE_IMPORT.findall(source):
        for imported in (parent, *(parent + b"." + name for name in re.findall(rb"\w+", names))):
            digest.update(_hash_module_sources(imported.decode()).encode())
    return digest.hexdigest()


def jit_kernel(function: Callable[..., Any], parallel: bool = False) -> Callable[..., Any]:
    """Compile `function` once for each machine, or for each process if no Numba cache directory is writable."""
    compiled: Any = numba.njit(parallel=parallel, nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
        # Numba invalidates its cache by the kernel's own file only, which misses callees and imported constants.
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, _hash_module_sources(function.__module__)
    return compiled


def register_callees(*functions: Callable[..., Any], inline: bool = False) -> None:
    """Make plain Python `functions` callable from kernels. Python callers still run them uncompiled."""
    for function in functions:
        numba.extending.register_jitable(error_model="numpy", forceinline=inline)(function)


def overload_in_kernels(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Compile the decorated function wherever a kernel calls `reference`."""
    return lambda loops: numba.extending.overload(reference, {"error_model": "numpy"}, strict=False)(lambda *_: loops)


def jit_parallel_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit_kernel`, for a function with a `numba.prange` loop."""
    compiled = jit_kernel(function, parallel=True)

    @functools.wraps(function)
    def launch_kernel(*arguments: Any) -> Any:
        numba.get_num_threads()  # starts the threading layer
        if numba.threading_layer() != "workqueue":
            return compiled(*arguments)
        with _launch_lock:  # without OpenMP or TBB, Numba aborts the process on concurrent launches
            return compiled(*arguments)

    return launch_kernel
