"""torch.save: a pickle whose storages lie beside it in a zip, or after it before torch 1.6."""

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import torch

from normprobe.checkpoints.formats.inert import Inert, load_inert
from normprobe.checkpoints.stored import Entries, Extent, File, NoWeightsError, Unreadable, span
from normprobe.errors import NormProbeError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
}
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_UNREADABLE = {
    "_rebuild_qtensor": "packed quantized tensor",
    "_rebuild_sparse_tensor": "sparse tensor",
    "_rebuild_meta_tensor_no_storage": "meta tensor, which has no values",
}
# An expanded view can claim any size over a few stored bytes. Real ones are small buffers.
_MAX_EXPANDED = 1 << 28
_MAX_NESTING = 64

#: Gives the byte offset and the size of a storage, by its key.
_Locate = Callable[[str], tuple[int, int]]


def read_zip(file: File, start: int = 0, size: int | None = None) -> Entries:
    """The archive that fills the file, or `size` bytes of it from `start`."""
    with file.path.open("rb") as stream:
        window = _Window(stream, start, file.size if size is None else size)
        archive = zipfile.ZipFile(window)
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        if "data.pkl" not in records:
            raise NoWeightsError(f"{file.path} is a zip archive, not a checkpoint. Unpack it.")
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise NormProbeError(f"{file.path} is big-endian. Load it and save it on this machine.")

        def locate(key: str) -> tuple[int, int]:
            record = records[f"data/{key}"]
            if record.compress_type != zipfile.ZIP_STORED:
                raise NormProbeError(f"{file.path} was recompressed. Load it and save it again.")
            # A record's data follows a header of 30 bytes, then its name and its padding.
            window.seek(record.header_offset + 26)
            name, padding = struct.unpack("<HH", window.read(4))
            return start + record.header_offset + 30 + name + padding, record.file_size

        root = load_inert(io.BytesIO(archive.read(records["data.pkl"])))
        return _entries(root, file, locate)


def read_legacy(file: File) -> Entries:
    references: list[Any] = []
    with file.path.open("rb") as stream:
        if load_inert(stream) != _LEGACY_MAGIC:
            raise NoWeightsError(f"{file.path} is a plain pickle, not written by torch.save.")
        _version, _system, root, keys = (load_inert(stream, references) for _ in range(4))
        offset = stream.tell()
    sizes = {
        fields[2]: fields[4] * _storage_dtype(fields).itemsize
        for fields in references
        if fields[0] == "storage"
    }
    places = {}
    for key in keys:
        # Each storage is led by its length, in 8 bytes.
        places[key] = offset + 8, sizes[key]
        offset += 8 + sizes[key]
    file.require(offset)
    return _entries(root, file, places.__getitem__)


def _entries(root: Any, file: File, locate: _Locate) -> Entries:
    entries: Entries = {}
    for path, leaf in _leaves(root, (), set()):
        if isinstance(leaf, int | float):
            entries[path] = leaf
        elif leaf.name.endswith("multiarray.scalar"):
            if leaf.args[0].args[0] in ("i4", "i8"):
                entries[path] = _numpy_integer(leaf.args[1])
        else:
            entries[path] = _tensor(leaf.name, leaf.args, file, locate)
    return entries


def _leaves(
    node: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, int | float) or _is_array(node):
        yield path, node
    elif id(node) not in seen and len(path) < _MAX_NESTING:
        seen.add(id(node))
        children = _module_tensors(node, "", seen) if _is_module(node) else _children(node).items()
        for key, child in children:
            if isinstance(key, str | int):
                yield from _leaves(child, (*path, str(key)), seen)


def _children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Inert):
        # Python 2 pickled an OrderedDict as a call with its pairs.
        pairs = node.name == "collections.OrderedDict" and node.args
        return dict(node.args[0]) if pairs else node.items
    return node if isinstance(node, dict) else {}


def _is_array(node: Any) -> bool:
    return isinstance(node, Inert) and (
        (node.name.startswith("torch.") and "._rebuild_" in node.name)
        or node.name.endswith(("Tensor", "multiarray.scalar"))
    )


def _is_module(node: Any) -> bool:
    """An nn.Module or a TorchScript module, saved whole."""
    return (
        isinstance(node, Inert)
        and isinstance(node.state, dict)
        and ("_modules" in node.state or node.name.startswith("__torch__."))
    )


def _module_tensors(module: Inert, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What the module's `state_dict()` would give."""
    members = module.state
    if "_modules" in members:
        groups = (_children(members[group]) for group in ("_parameters", "_buffers", "_modules"))
        members = {name: member for group in groups for name, member in group.items()}
    for name, member in members.items():
        if _is_array(member):
            yield f"{prefix}{name}", member
        elif _is_module(member) and id(member) not in seen:
            seen.add(id(member))
            yield from _module_tensors(member, f"{prefix}{name}.", seen)


def _tensor(maker: str, args: Any, file: File, locate: _Locate) -> Extent | Unreadable:
    """What torch's function `maker` would build from `args`."""
    maker = maker.rpartition(".")[2]
    if maker.startswith("_rebuild_parameter"):
        return _tensor(args[0].name, args[0].args, file, locate)
    if maker.startswith("_rebuild_from_type"):
        return _tensor(args[0].name, args[2], file, locate)
    if not maker.startswith("_rebuild_tensor"):
        kind = args[0].name if maker == "_rebuild_wrapper_subclass" else maker
        return Unreadable(_UNREADABLE.get(maker, f"sharded or quantized {kind}"))
    storage, first, shape, stride = args[0].fields, args[1], tuple(args[2]), tuple(args[3])
    dtype = DTYPES[args[6].name] if maker == "_rebuild_tensor_v3" else _storage_dtype(storage)
    if dtype == torch.float4_e2m1fn_x2:
        return Unreadable("packed quantized tensor of 4-bit floats")
    offset, size = locate(storage[2])
    if view := storage[5:] and storage[5]:
        first += view[1]
    if (
        min((first, *shape, *stride)) < 0
        or (0 not in shape and (first + span(shape, stride)) * dtype.itemsize > size)
        or math.prod(shape) > max(size, _MAX_EXPANDED)
    ):
        raise ValueError("a tensor does not fit its storage")
    file.require(offset + size)
    return Extent(file, offset + first * dtype.itemsize, dtype, shape, stride)


def _storage_dtype(fields: Any) -> torch.dtype:
    return _STORAGE_DTYPES[fields[1].name.rpartition(".")[2]]


def _numpy_integer(data: bytes | Inert) -> int:
    # Protocol 2 has no bytes type, and writes a call that encodes a string.
    raw = data.args[0].encode("latin-1") if isinstance(data, Inert) else data
    return int.from_bytes(raw, "little", signed=True)


class _Window(io.RawIOBase):
    """Part of a stream as a stream of its own. zipfile looks for its directory from the end."""

    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        self._stream, self._start, self._size = stream, start, size

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell() - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._size}[whence]
        return self._stream.seek(self._start + max(0, origin + offset)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self.tell())
        return self._stream.read(left if size < 0 else min(size, left))
