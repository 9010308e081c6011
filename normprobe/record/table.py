"""One metric as a steps × sites matrix, the form that diagnosis and figures work on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normprobe.record.storage import Row, column_mask, masked_columns


@dataclass(frozen=True)
class Table:
    """`values[i, j]` is the metric at `steps[i]` and `sites[j]`.

    NaN is data, so `present` tells a measured NaN from a gap, which is also filled with NaN.
    Every step listed has at least one value.
    """

    steps: NDArray[np.int64]
    sites: list[str]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]

    @property
    def empty(self) -> bool:
        return len(self.steps) == 0

    def series(self, site: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps at which `site` has a value, and those values."""
        if site not in self.sites:
            return self.steps[:0], np.empty(0)
        column = self.sites.index(site)
        rows = self.present[:, column]
        return self.steps[rows], self.values[rows, column]

    def at(self, step: int) -> dict[str, float]:
        """The values measured at `step`, by site."""
        return {
            self.sites[column]: float(self.values[row, column])
            for row in np.flatnonzero(self.steps == step)
            for column in np.flatnonzero(self.present[row])
        }


class _Part(NamedTuple):
    """`matrix[rows, columns]` belongs at these `steps` and site `positions` of a table."""

    steps: NDArray[np.int64]
    positions: NDArray[np.intp]
    matrix: NDArray[np.floating[Any]]
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]


class Cells:
    """Stored rows, gathered into one dense matrix for each set of columns that occurs."""

    def __init__(self, rows: Sequence[Row], columns: Sequence[tuple[str, str]]) -> None:
        self.steps = np.unique(np.array([row.step for row in rows], dtype=np.int64))
        alike: dict[tuple[int, bytes, int], list[Row]] = defaultdict(list)
        repeats: dict[int, int] = defaultdict(int)
        for row in rows:
            # A second row for a step amends the first, so it must be applied later.
            alike[repeats[row.step], row.present, row.values.itemsize].append(row)
            repeats[row.step] += 1
        self._groups = [
            (
                np.searchsorted(self.steps, [row.step for row in group]),
                masked_columns(present),
                np.stack([row.values for row in group]),
            )
            for (_, present, _), group in sorted(alike.items())
        ]
        self._used = np.zeros(len(columns), dtype=bool)
        for _, held, _ in self._groups:
            self._used[held] = True
        self.columns: dict[str, dict[str, int]] = {}
        for column in np.flatnonzero(self._used).tolist():
            metric, site = columns[column]
            self.columns.setdefault(metric, {})[site] = column

    def sites(self, metric: str) -> list[str]:
        return list(self.columns.get(metric, ()))

    def rows(self) -> list[Row]:
        """The rows again, in step order."""
        rows = [
            Row(step, column_mask(held), values)
            for places, held, matrix in self._groups
            for step, values in zip(self.steps[places].tolist(), matrix, strict=True)
        ]
        return sorted(rows, key=lambda row: row.step)

    def table(self, metric: str, sites: Sequence[str], steps: Iterable[int] | None) -> Table:
        parts = list(self._parts(metric, sites, steps))
        found = np.unique(np.concatenate([self.steps[:0], *(part.steps for part in parts)]))
        values = np.full((len(found), len(sites)), np.nan)
        present = np.zeros(values.shape, dtype=bool)
        for part in parts:
            cells = np.ix_(np.searchsorted(found, part.steps), part.positions)
            values[cells] = part.matrix[np.ix_(part.rows, part.columns)]
            present[cells] = True
        return Table(found, list(sites), values, present)

    def present(
        self, metric: str, sites: Sequence[str], steps: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Which cells have a value, on exactly these sorted `steps`."""
        present = np.zeros((len(steps), len(sites)), dtype=bool, order="F")
        for part in self._parts(metric, sites, steps):
            present[np.ix_(np.searchsorted(steps, part.steps), part.positions)] = True
        return present

    def _parts(
        self, metric: str, sites: Sequence[str], steps: Iterable[int] | None
    ) -> Iterator[_Part]:
        target = np.full(len(self._used), -1)
        known = self.columns.get(metric, {})
        for position, site in enumerate(sites):
            if site in known:
                target[known[site]] = position
        wanted = np.ones(len(self.steps), dtype=bool)
        if steps is not None:
            wanted = np.isin(self.steps, np.fromiter(steps, np.int64))
        for places, held, matrix in self._groups:
            columns = np.flatnonzero(target[held] >= 0)
            if len(columns):
                rows = np.flatnonzero(wanted[places])
                yield _Part(self.steps[places[rows]], target[held[columns]], matrix, rows, columns)
