"""Reads the index of a checkpoint file, and none of its tensors. No code in a file is run."""

import pickle
from collections.abc import Callable
from pathlib import Path

from normprobe.checkpoints.formats.distributed import read_distributed
from normprobe.checkpoints.formats.faults import naming_faults, shard_path
from normprobe.checkpoints.formats.safetensors import read_safetensors
from normprobe.checkpoints.formats.torch_save import read_legacy, read_zip
from normprobe.checkpoints.stored import Entries, File, NoWeightsError
from normprobe.errors import NormProbeError

__all__ = ["DISTRIBUTED_INDEX", "naming_faults", "read_entries", "shard_path"]

DISTRIBUTED_INDEX = ".metadata"

_REFUSED = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights. Fetch them with "
    "`git lfs pull`.",
    b"GGUF": "is a GGUF file, whose tensors are renamed and usually block-quantized. Inspect the "
    "checkpoint that it was converted from.",
    b"\x89HDF": "is an HDF5 file. Save the weights as safetensors or with torch.save.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"<!doctype": "is a web page, not the weights. Download the raw file.",
    b"<html": "is a web page, not the weights. Download the raw file.",
}


def read_entries(path: Path) -> Entries:
    with naming_faults(path):
        file = File.at(path)
        return _reader(path)(file)


def _reader(path: Path) -> Callable[[File], Entries]:
    """Chosen by the first bytes, since `.bin`, `.ckpt` and `.pth.tar` say nothing."""
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise NormProbeError(f"{path} is empty. Copy or download it again.")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return read_safetensors
    for magic, cause in _REFUSED.items():
        if head.lower().startswith(magic.lower()):
            raise NormProbeError(f"{path} {cause}")
    if path.name.lower() == DISTRIBUTED_INDEX:
        return read_distributed
    if head.startswith(b"PK\x03\x04"):
        return read_zip
    if head.startswith(pickle.PROTO):
        return read_legacy
    # Token files beside a checkpoint are also called .bin.
    error = NoWeightsError if path.suffix.lower() == ".bin" else NormProbeError
    raise error(f"{path} is not a checkpoint, or is damaged: it is not safetensors or torch.save.")
