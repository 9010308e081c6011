"""A run's tidy frame as CSV or Parquet, written a stretch of steps at a time."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from normprobe.errors import NormProbeError
from normprobe.record import Run

_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("site", pa.string()),
        ("stack", pa.string()),
        ("block", pa.int64()),
        ("role", pa.string()),
        ("metric", pa.string()),
        ("value", pa.float64()),
    ]
)
_WRITERS = {".csv": csv.CSVWriter, ".parquet": parquet.ParquetWriter}
#: The most rows in memory at once, if every step had every metric.
_ROWS_AT_ONCE = 2_000_000
_FORMULA_STARTS = r"^(\s*[=+\-@]|[\t\r])"


def check_target(path: Path, *, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise NormProbeError(f"Cannot tell the format of {path}. End it in .csv or .parquet.")
    if path.is_dir():
        raise NormProbeError(f"{path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise NormProbeError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def export(
    run: Run,
    path: Path,
    *,
    metrics: Sequence[str] | None = None,
    overwrite: bool = False,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> int:
    """Write the rows of `run.frame`, and return how many. The file appears once it is whole."""
    check_target(path, overwrite=overwrite)
    metrics = list(dict.fromkeys(metrics or run.metrics))
    if missing := [metric for metric in metrics if metric not in run.metrics]:
        raise NormProbeError(f"No metric {missing[0]!r}. This run has: {', '.join(run.metrics)}.")
    width = sum(len(run.table(metric, steps=[]).sites) for metric in metrics)
    stretch = max(_ROWS_AT_ONCE // max(width, 1), 1)
    suffix, written = path.suffix.lower(), 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".normprobe-") as scratch:
            draft = Path(scratch, "rows")
            with draft.open("wb") as file, _WRITERS[suffix](file, _SCHEMA) as writer:
                for start in range(0, len(run.steps), stretch):
                    if on_progress:
                        on_progress("exporting", start, len(run.steps))
                    rows = _rows(run, metrics, run.steps[start : start + stretch].tolist())
                    writer.write_table(_defused(rows) if suffix == ".csv" else rows)
                    written += len(rows)
            draft.replace(path)
    except OSError as error:
        raise NormProbeError(f"Cannot write to {path}: {error.strerror or error}.") from error
    return written


def _rows(run: Run, metrics: Sequence[str], steps: list[int]) -> pa.Table:
    frame = run.select(metrics, steps)
    columns = [pa.array(frame[name]) for name in _SCHEMA.names[:-1]]
    # By way of numpy, because Arrow takes a NaN from pandas for a missing value.
    return pa.table([*columns, np.asarray(frame["value"])], _SCHEMA.names).cast(_SCHEMA)


def _defused(rows: pa.Table) -> pa.Table:
    """A spreadsheet takes text after an apostrophe as text, and not as a formula."""
    for name in ("site", "stack", "metric"):
        coded = rows[name].combine_chunks().dictionary_encode()
        safe = pc.replace_substring_regex(coded.dictionary, _FORMULA_STARTS, r"'\1")
        if not safe.equals(coded.dictionary):
            rows = rows.set_column(_SCHEMA.names.index(name), name, safe.take(coded.indices))
    return rows
