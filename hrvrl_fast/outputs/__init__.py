"""Journals, run directories, output tables and overwrite protection."""
