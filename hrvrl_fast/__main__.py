"""The `hrvrl-fast` program, which `python -m hrvrl_fast` and `torchrun -m hrvrl_fast` also start."""

import atexit
import gc
import os
import sys

from hrvrl_fast.cli import main


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list its uncollected objects as leaks
        gc.freeze()


def run() -> None:
    # Garbage collection of torch's many objects, during its import and at exit, would take 0.4 s.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    # Each core already loads its own photograph, so OpenCV's thread pool would only add contention.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    main(prog_name="hrvrl-fast")


if __name__ == "__main__":
    run()
