"""Triton kernels and their launchers. `ops.autotune` selects among them.

Triton compiles a parameter's annotation, so in a kernel only the compile-time constants carry one.
"""
