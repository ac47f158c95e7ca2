"""Labelled data sets: directory layouts, splits, duplicate detection and the decoded cache."""
