"""The execution plan, the environment, threads, Numba settings, progress and atomic files."""
