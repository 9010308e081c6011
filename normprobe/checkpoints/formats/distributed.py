"""torch.distributed.checkpoint: a pickled index, and files of chunks written by torch.save."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from normprobe.checkpoints.formats.faults import naming_faults, shard_path
from normprobe.checkpoints.formats.inert import load_inert
from normprobe.checkpoints.formats.torch_save import DTYPES, read_zip
from normprobe.checkpoints.stored import Entries, Extent, File
from normprobe.errors import NormProbeError

# A larger entry that is not a tensor is a data loader's state or the like, never a step count.
_MAX_EXTRA = 1 << 16


@dataclass(frozen=True)
class _Chunk:
    file: File
    start: int
    length: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]

    # Opened on first use: most chunks belong to the optimizer, and are never read.
    @cached_property
    def tensor(self) -> Extent:
        with naming_faults(self.file.path):
            tensor = read_zip(self.file, self.start, self.length)[()]
            if not isinstance(tensor, Extent) or tensor.shape != self.shape:
                raise ValueError("a chunk is not what the index says")
        return tensor


@dataclass(frozen=True)
class _Chunked:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[_Chunk, ...]

    def rows(self, start: int, stop: int) -> Tensor:
        if not self.shape:
            return self.chunks[0].tensor.rows(0, 1)
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype)
        for chunk in self.chunks:
            top, *corner = chunk.corner
            low, high = max(start, top), min(stop, top + chunk.shape[0])
            if low < high:
                place = [slice(at, at + n) for at, n in zip(corner, chunk.shape[1:], strict=True)]
                rows[low - start : high - start, *place] = chunk.tensor.rows(low - top, high - top)
        return rows


def read_distributed(index: File) -> Entries:
    with index.path.open("rb") as stream:
        metadata = load_inert(stream).state
    places = _places(index, metadata["storage_data"])
    entries: Entries = {}
    for name, entry in metadata["state_dict_metadata"].items():
        path = tuple(map(str, (metadata.get("planner_data") or {}).get(name, [name])))
        if entry.name.endswith("BytesStorageMetadata"):
            file, start, length = places[name, None]
            if length <= _MAX_EXTRA:
                extra = read_zip(file, start, length)
                entries.update({(*path, *inner): value for inner, value in extra.items()})
            continue
        shape = _size(entry.state["size"])
        boxes = {_size(c.state["offsets"]): _size(c.state["sizes"]) for c in entry.state["chunks"]}
        if sum(map(math.prod, boxes.values())) != math.prod(shape):
            raise NormProbeError(f"{index.path.parent} lacks part of {name}: a rank did not save.")
        chunks = (_Chunk(*places[name, at], at, box) for at, box in boxes.items() if 0 not in box)
        entries[path] = _Chunked(shape, DTYPES[entry.state["properties"].state[0].name], (*chunks,))
    return entries


def _places(index: File, storage: Any) -> dict[tuple[str, Any], tuple[File, int, int]]:
    """The file, start and length of each chunk, by its tensor's name and its corner."""
    open_shard = cache(lambda name: File.at(shard_path(index.path, name)))
    places = {}
    for key, place in ((key.state, place.state) for key, place in storage.items()):
        if place.get("transform_descriptors"):
            raise NormProbeError(
                f"{index.path.parent} is compressed. Convert it with "
                "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."
            )
        file = open_shard(place["relative_path"])
        file.require(place["offset"] + place["length"])
        corner = None if key.get("offset") is None else _size(key["offset"])
        places[key["fqn"], corner] = file, place["offset"], place["length"]
    return places


def _size(size: Any) -> tuple[int, ...]:
    return tuple(size if isinstance(size, list | tuple) else size.args[0])
