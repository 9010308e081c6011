"""Reductions that the probe and the checkpoint scanner share."""

from normprobe.tensors.norms import (
    Scalar,
    chunk_size,
    chunks,
    distance,
    joined,
    l1_norm,
    l2_norm,
    l2_norms,
    peak,
    row_norms,
    stack_norms,
)

__all__ = [
    "Scalar",
    "chunk_size",
    "chunks",
    "distance",
    "joined",
    "l1_norm",
    "l2_norm",
    "l2_norms",
    "peak",
    "row_norms",
    "stack_norms",
]
