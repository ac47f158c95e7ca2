"""Shapley values, map fusion and scores for the maps."""
