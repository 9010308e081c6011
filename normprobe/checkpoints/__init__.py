"""Checkpoint files, series of them, and the models that they belong to."""
