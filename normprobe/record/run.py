"""A run as its readers see it."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from importlib import import_module
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from normprobe.errors import NormProbeError
from normprobe.record import storage
from normprobe.record.derived import NUMERATORS, derive, derived_sites
from normprobe.record.manifest import Manifest
from normprobe.record.metrics import METRICS
from normprobe.record.storage import Row, Segment
from normprobe.record.table import Cells, Table

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """The values of one model over one or more steps.

    `frame` and `select` give tidy DataFrames and `table` one metric as a matrix. `layout` tells
    the stacks and sites, `unmeasured` what has no value and why, `info` how the run was made.
    """

    def __init__(self, manifest: Manifest, segments: Sequence[Segment]) -> None:
        self._manifest = manifest
        self.info = manifest.info
        self.layout = manifest.layout
        self.unmeasured = manifest.unmeasured
        kept: list[Row] = []
        self._abandoned: list[Cells] = []
        for segment in segments:
            if (start := segment.start) is not None:
                if replaced := [row for row in kept if row.step >= start]:
                    self._abandoned.append(Cells(replaced, manifest.columns))
                kept = [row for row in kept if row.step < start]
            kept += segment.rows
        self._cells = Cells(kept, manifest.columns)

    @property
    def steps(self) -> NDArray[np.int64]:
        return self._cells.steps

    @property
    def metrics(self) -> list[str]:
        """The metrics that have values, stored and derived."""
        return self._metrics(self._cells)

    def table(
        self, metric: str, sites: Sequence[str] | None = None, steps: Iterable[int] | None = None
    ) -> Table:
        """One metric at the given distinct `sites`, in that order; by default all that have it."""
        return self._table(self._cells, metric, sites, steps)

    def select(
        self,
        metric: str | Iterable[str] | None = None,
        steps: int | slice | Iterable[int] | None = None,
    ) -> "pd.DataFrame":
        """The rows of `frame` for these metrics and steps, without building the rest."""
        known = self.metrics
        metrics = known if metric is None else [metric] if isinstance(metric, str) else [*metric]
        for name in metrics:
            if name not in known and name not in METRICS:
                raise NormProbeError(f"No metric {name!r}. This run has: {', '.join(known)}.")
        return self._frame(self._cells, metrics, self._chosen_steps(steps))

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """One row for each step, site and metric."""
        return self.select()

    @cached_property
    def abandoned(self) -> "pd.DataFrame":
        """Steps that a rewind replaced, as in `frame`. `rewind` counts the rewinds from 0."""
        import pandas as pd

        frames = [
            self._frame(cells, self._metrics(cells), None).assign(rewind=index)
            for index, cells in enumerate(self._abandoned or [Cells([], [])])
        ]
        return pd.concat(frames, ignore_index=True)

    @property
    def abandoned_steps(self) -> int:
        return sum(len(cells.steps) for cells in self._abandoned)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Store the run, so that `load_run(folder)` opens it."""
        folder = Path(folder).expanduser()
        if storage.holds_run(folder) and not overwrite:
            raise NormProbeError(
                f"{folder} already holds a run. Pass overwrite=True to replace it."
            )
        try:
            with closing(storage.Writer(folder)) as writer:
                writer.erase_steps()
                writer.write_manifest(self._manifest)
                for cells in [*self._abandoned, self._cells]:
                    # Each starts at 0, so that it replaces the whole of the one before.
                    writer.drain(Segment(0, cells.rows()))
        except OSError as error:
            raise NormProbeError(f"Cannot write to {folder}: {error}.") from error

    def __repr__(self) -> str:
        stacks = ", ".join(f"{s.name} ({len(s.blocks)} blocks)" for s in self.layout.stacks)
        return f"<Run {self.info.name!r}: {len(self.steps)} steps, {stacks or 'no stacks'}>"

    def _repr_html_(self) -> str:
        # Looked up by name: the report depends on the record, never the reverse.
        return str(import_module("normprobe.report").notebook_html(self))

    def _chosen_steps(self, steps: Any) -> list[int] | None:
        if isinstance(steps, slice):
            end = int(self.steps.max(initial=0)) + 1
            return list(range(end)[steps])
        if isinstance(steps, Integral):
            return [int(steps)]
        return None if steps is None else list(steps)

    def _metrics(self, cells: Cells) -> list[str]:
        derived = [name for name in NUMERATORS if derived_sites(name, cells, self.layout)]
        return [*cells.columns, *derived]

    def _table(
        self, cells: Cells, metric: str, sites: Sequence[str] | None, steps: Iterable[int] | None
    ) -> Table:
        derived = metric in NUMERATORS
        if sites is None:
            having = set(
                derived_sites(metric, cells, self.layout) if derived else cells.sites(metric)
            )
            sites = [name for name in self.layout.sites if name in having]
        if derived:
            return derive(metric, cells, self.layout, sites, steps)
        return cells.table(metric, sites, steps)

    def _frame(self, cells: Cells, metrics: list[str], steps: list[int] | None) -> "pd.DataFrame":
        from normprobe.record.frame import tidy_frame  # pandas is slow to import

        tables = {name: self._table(cells, name, None, steps) for name in metrics}
        return tidy_frame(tables, self.layout)


def load_run(folder: str | PathLike[str]) -> Run:
    """Open a stored run, finished or still being written."""
    folder = Path(folder).expanduser()
    if not folder.exists():
        raise NormProbeError(f"{folder} does not exist.")
    if folder.is_file() and folder.name == storage.MANIFEST:
        folder = folder.parent
    if not storage.holds_run(folder):
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{storage.MANIFEST}"))
        hint = f" Its subfolders hold runs: {', '.join(inside[:5])}." if inside else ""
        raise NormProbeError(f"{folder} holds no normprobe run: it has no run.json.{hint}")
    storage.read_manifest(folder)  # Refuses an unknown version before its steps are touched.
    # A live writer declares columns before it uses them, so the manifest is read last.
    segments = storage.read_segments(folder)
    manifest = storage.read_manifest(folder)
    try:
        return Run(manifest, segments)
    except (IndexError, ValueError) as error:
        raise NormProbeError(f"The steps in {folder} do not match its run.json.") from error
