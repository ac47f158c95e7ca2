"""Numba kernels. Each gives the result of its reference in the module of the same name in `hrvrl_fast.data`."""
