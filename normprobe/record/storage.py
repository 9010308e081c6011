"""A run on disk: `run.json`, and append-only Arrow streams under `steps/`.

docs/format.md specifies the format.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from normprobe.errors import NormProbeError
from normprobe.record.manifest import Manifest

MANIFEST = "run.json"
_ROWS_PER_BATCH = 1024
_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("present", pa.binary()),
        ("float32", pa.list_(pa.float32())),
        ("float64", pa.list_(pa.float64())),
    ]
)


class Row(NamedTuple):
    """One step: a bit for each column of the manifest, and a value for each set bit."""

    step: int
    present: bytes
    values: NDArray[np.floating[Any]]


@dataclass
class Segment:
    """Rows written in one go. They replace all earlier rows from step `start` on."""

    start: int | None
    rows: list[Row] = field(default_factory=list)


def column_mask(columns: NDArray[np.intp]) -> bytes:
    bits = np.zeros(columns.max(initial=0) + 1, dtype=bool)
    bits[columns] = True
    return np.packbits(bits).tobytes()


def masked_columns(mask: bytes) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))


def holds_run(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.from_json(json.loads(path.read_bytes()))
    except OSError as error:
        raise NormProbeError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise NormProbeError(f"{path} is damaged or is not a normprobe run: {error!r}.") from error


def read_segments(folder: Path) -> list[Segment]:
    try:
        return [segment for path in _segment_files(folder) if (segment := _read_segment(path))]
    except OSError as error:
        raise NormProbeError(f"Cannot read the steps in {folder}: {error}.") from error


def _segment_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("steps/*.arrows") if path.stem.isdecimal())


def _read_segment(path: Path) -> Segment | None:
    segment = None
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            reader = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            segment = Segment(json.loads(reader.schema.metadata[b"start"]))
            for batch in reader:
                segment.rows += _rows(batch)
        except (OSError, pa.ArrowException) as error:
            # A write that was cut short, or is under way, can only spoil the end of the file.
            if file.tell() < size:
                raise NormProbeError(f"{path} is damaged near byte {file.tell()}.") from error
    return segment if segment and segment.rows else None


def _rows(batch: pa.RecordBatch) -> Iterator[Row]:
    narrow, wide = (_lists(batch.column(name)) for name in ("float32", "float64"))
    steps, masks = batch.column("step").to_pylist(), batch.column("present").to_pylist()
    for step, present, single, double in zip(steps, masks, narrow, wide, strict=True):
        yield Row(step, present, double if len(double) else single)


def _lists(column: pa.ListArray) -> list[NDArray[np.floating[Any]]]:
    values = column.values.to_numpy()
    return [values[start:end] for start, end in pairwise(column.offsets.to_pylist())]


def _batch(rows: Sequence[Row]) -> pa.RecordBatch:
    columns = [
        [row.step for row in rows],
        [row.present for row in rows],
        [row.values if row.values.dtype == np.float32 else None for row in rows],
        [row.values if row.values.dtype == np.float64 else None for row in rows],
    ]
    return pa.record_batch(columns, schema=_SCHEMA)


class Writer:
    """The one writer of a folder. The operating system frees the lock if the process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stream: tuple[pa.OSFile, pa.ipc.RecordBatchStreamWriter] | None = None
        self._lock = FileLock(folder / "steps" / "writer.lock", thread_local=False)
        try:
            (folder / "steps").mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise NormProbeError(
                f"Another writer is using {folder}. Close it, or choose another folder. "
                "A Probe stays open until close(), also in an earlier notebook cell."
            ) from None
        except OSError as error:
            raise NormProbeError(f"Cannot write to {folder}: {error.strerror}.") from error

    def write_manifest(self, manifest: Manifest) -> None:
        draft = self.folder / f"{MANIFEST}.part"
        draft.write_text(json.dumps(manifest.to_json()), encoding="utf-8")
        draft.replace(self.folder / MANIFEST)

    def drain(self, segment: Segment) -> None:
        """Move the segment's rows to disk. After an error it holds those still to be written."""
        try:
            while rows := segment.rows[:_ROWS_PER_BATCH]:
                if segment.start is not None or self._stream is None:
                    self._end_stream()
                    self._stream = self._open_stream(segment.start)
                self._stream[1].write_batch(_batch(rows))
                segment.start = None
                del segment.rows[: len(rows)]
        except OSError:
            self._end_stream()  # Nothing can follow a torn batch.
            raise

    def erase_steps(self) -> None:
        for path in _segment_files(self.folder):
            path.unlink()

    def close(self) -> None:
        self._end_stream()
        self._lock.release()

    def _open_stream(self, start: int | None) -> tuple[pa.OSFile, pa.ipc.RecordBatchStreamWriter]:
        number = 1 + max((int(path.stem) for path in _segment_files(self.folder)), default=0)
        file = pa.OSFile(str(self.folder / "steps" / f"{number:06d}.arrows"), "wb")
        schema = _SCHEMA.with_metadata({"start": json.dumps(start)})
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        return file, pa.ipc.new_stream(file, schema, options=options)

    def _end_stream(self) -> None:
        if self._stream is not None:
            with suppress(OSError):
                self._stream[0].close()
            self._stream = None
