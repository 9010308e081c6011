"""Turns what goes wrong in reading a file into a message that names the file and the cause."""

import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normprobe.errors import NormProbeError

# What a parser raises when the bytes are not what the format promises.
_DAMAGE = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError),
    *(TypeError, ValueError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile),
)


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NormProbeError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except _DAMAGE as error:
        raise NormProbeError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error}). "
            "Copy or download it again."
        ) from error


def shard_path(index: Path, name: str) -> Path:
    """The file that an index names. It must exist, and lie in the index's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise NormProbeError(f"{index} names a shard outside its folder: {name}.")
    if not (shard := index.parent / name).is_file():
        raise NormProbeError(f"{index.parent} is missing the shard {name}. Copy or download it.")
    return shard
