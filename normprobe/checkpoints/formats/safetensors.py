"""safetensors: the length of a JSON header, the header, then every tensor's bytes."""

import json
import math

import torch

from normprobe.checkpoints.stored import Entries, Extent, File, Unreadable
from normprobe.errors import NormProbeError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The format's own limit.
_MAX_HEADER = 100_000_000


def read_safetensors(file: File) -> Entries:
    with file.path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        file.require(8 + length)
        header = json.loads(stream.read(min(length, _MAX_HEADER)))
    metadata = header.pop("__metadata__", None) or {}
    if "DCP_SHARDING_INFO" in metadata and file.path.name.startswith("shard-"):
        raise NormProbeError(
            f"{file.path} holds one rank's slices of the weights. Save them again with "
            "HuggingFaceStorageWriter(enable_consolidation=True)."
        )
    entries: Entries = {
        ("__metadata__", key): int(text) for key, text in metadata.items() if str(text).isdecimal()
    }
    file.require(8 + length + max((e["data_offsets"][1] for e in header.values()), default=0))
    for name, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            entries[name,] = Unreadable(f"packed quantized tensor of type {entry['dtype']}")
            continue
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        if min((begin, *shape)) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the size of {name} does not fit its shape")
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        entries[name,] = Extent(file, 8 + length + begin, dtype, shape, stride)
    return entries
