"""Builds the model that a checkpoint belongs to, and a batch and a loss that suit it."""
