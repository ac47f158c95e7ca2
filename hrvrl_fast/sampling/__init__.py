"""Pretraining instances and the rendering of their views, in Numba."""
