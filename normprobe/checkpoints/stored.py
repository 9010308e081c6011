"""What every file format is reduced to: tensors that are read a few rows at a time."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from normprobe.errors import NormProbeError

# Elements read at a time. In float32 they stay in the processor's cache between reductions.
_SLAB = 1 << 18


class NoWeightsError(NormProbeError):
    """A sound file that holds something else. A search of a folder passes over it."""


class Stored(Protocol):
    """A tensor that is still on disk. Two that are equal are the same bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def rows(self, start: int, stop: int) -> Tensor:
        """`tensor[start:stop]`. A scalar counts as one row."""
        ...


@dataclass(frozen=True)
class Unreadable:
    """Stands where a file holds a tensor that cannot be read. It matters only among weights."""

    kind: str


#: A file's tensors and numbers, by the keys that lead to each through nested dicts and lists.
Entries = dict[tuple[str, ...], Stored | Unreadable | int | float]


@dataclass(frozen=True)
class File:
    """A file as it was when its index was read. A training job may write over it at any time."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def require(self, size: int) -> None:
        if size > self.size:
            raise NormProbeError(
                f"{self.path} is truncated: it has {self.size:,} bytes and needs at least "
                f"{size:,}. Copy or download it again."
            )

    def read(self, offset: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(offset)
            file.readinto(data.numpy().data)
            status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise NormProbeError(f"{self.path} changed while it was read. Inspect a copy of it.")
        return data


@dataclass(frozen=True)
class Extent:
    """A strided tensor whose first element is at byte `offset` of a file."""

    file: File
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def rows(self, start: int, stop: int) -> Tensor:
        shape, stride = (stop - start, *self.shape[1:]), self.stride or (1,)
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype)
        offset = self.offset + start * stride[0] * self.dtype.itemsize
        elements = span(shape, stride)
        size = elements * self.dtype.itemsize
        if elements <= max(math.prod(shape), _SLAB):
            return self.file.read(offset, size).view(self.dtype).as_strided(shape, stride)
        # The rows of a transposed matrix are spread over all of it. A map reads just their part.
        mapped = torch.from_numpy(np.memmap(self.file.path, np.uint8, "c", offset, size))
        return mapped.view(self.dtype).as_strided(shape, stride).contiguous()


def span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """How many elements of storage lie from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def slabs(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Row ranges that cover a tensor of this shape."""
    rows = shape[0] if shape else 1
    height = max(1, _SLAB // max(1, math.prod(shape[1:])))
    return ((start, min(start + height, rows)) for start in range(0, rows, height))


def whole(tensor: Stored) -> Tensor:
    return tensor.rows(0, tensor.shape[0] if tensor.shape else 1).reshape(tensor.shape)


def identical(first: Stored, second: Stored) -> bool:
    """Whether the values are the same, NaN included. Stops at the first rows that differ."""
    if first == second:
        return True
    return first.shape == second.shape and all(
        first.rows(*rows).double().allclose(second.rows(*rows).double(), 0, 0, equal_nan=True)
        for rows in slabs(first.shape)
    )
