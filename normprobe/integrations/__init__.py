"""Thin adapters to other tools. Each module needs only its own library, and does no arithmetic."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("huggingface", "lightning", "script", "tensorboard", "wandb"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
