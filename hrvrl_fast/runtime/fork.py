"""What lets a forked child, such as a pre-forking server's worker, go on computing on the CPU."""

import ctypes
import os
import sys
import threading
import weakref

OMP_PAUSE_SOFT = 1

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def create_lock() -> threading.Lock:
    """Return a lock that is released in a forked child, where the thread that held it no longer exists."""
    _locks.add(lock := threading.Lock())
    return lock


def find_openmp() -> ctypes.CDLL | None:
    """Return the GNU OpenMP library if PyTorch has loaded it, which it does on Linux."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD) if sys.platform == "linux" else None
    except OSError:
        return None


def _stop_openmp_threads() -> None:
    """A child would wait for ever for the forking thread's OpenMP pool. Each process makes a new one when needed."""
    if pause_threads := getattr(find_openmp(), "omp_pause_resource_all", None):  # OpenMP 5.0
        pause_threads(OMP_PAUSE_SOFT)


def _release_locks() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_release_locks)
