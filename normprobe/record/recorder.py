"""Builds a run step by step, in memory or in a folder."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from normprobe.errors import NormProbeError
from normprobe.record import reasons, storage
from normprobe.record.layout import Layout, Site
from normprobe.record.manifest import Info, Manifest, Unmeasured
from normprobe.record.metrics import METRICS, Tier
from normprobe.record.run import Run
from normprobe.record.storage import Row, Segment

_Keys = tuple[tuple[str, tuple[str, ...]], ...]
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class _Packing:
    """How the values of one set of (metric, site) keys become a row."""

    members: NDArray[np.intp]
    pools: NDArray[np.intp]
    pool_powers: NDArray[np.float64]
    order: NDArray[np.intp]
    present: bytes
    #: The given keys, then those of the pools.
    keys: list[tuple[str, str]]


class Recorder:
    """Takes each step's values by metric and site, and pools parameter metrics itself.

    With a `folder` it continues any run stored there, and rows leave memory at each `flush`.
    """

    def __init__(self, layout: Layout, info: Info, folder: Path | None = None) -> None:
        self._writer = None if folder is None else storage.Writer(folder)
        self._manifest = Manifest(info, layout)
        self._segments: list[Segment] = []
        self._changed = True
        self._packing = lru_cache(maxsize=64)(self._plan_packing)
        try:
            if folder is not None and storage.holds_run(folder):
                stored = storage.read_manifest(folder)
                if stored.columns:  # Else it never got as far as a step.
                    _require_same_model(stored.layout, layout, folder)
                    self._manifest = stored
            self.flush()
        except (NormProbeError, OSError):
            if self._writer is not None:
                self._writer.close()
            raise
        self._columns = {key: index for index, key in enumerate(self._manifest.columns)}
        self._explained = {(e.site, e.metric, e.reason) for e in self._manifest.unmeasured}

    @property
    def is_stored(self) -> bool:
        return self._writer is not None

    @property
    def layout(self) -> Layout:
        return self._manifest.layout

    @property
    def info(self) -> Info:
        return self._manifest.info

    def describe(self, **fields: Any) -> None:
        """Set fields of the run's `Info`."""
        if any(getattr(self.info, name) != value for name, value in fields.items()):
            self._manifest.info = replace(self.info, **fields)
            self._changed = True

    def note(self, sentence: str) -> None:
        if sentence not in self.info.notes:
            self.describe(notes=[*self.info.notes, sentence])

    def update_layout(self, layout: Layout, step: int) -> None:
        """Adopt `layout` from `step` on. Sites that are gone stay if they have values."""
        measured = {site for _, site in self._manifest.columns}
        sites = dict(layout.sites)
        for name, old in self.layout.sites.items():
            if name in sites and name in measured:
                change = ((step, old.numel),) if old.numel != sites[name].numel else ()
                sites[name] = replace(sites[name], resized=old.resized + change)
            elif name in measured:
                sites[name] = _orphaned(old, layout)
        self._manifest.layout = Layout(layout.stacks, sites)
        self._packing.cache_clear()
        self._changed = True

    def explain(self, site: str, metric: str, reason: str, step: int | None = None) -> None:
        """Say why a value is missing. Only the first step of each reason is kept."""
        if (site, metric, reason) not in self._explained:
            self._explained.add((site, metric, reason))
            self._manifest.unmeasured.append(Unmeasured(site, metric, reason, step))
            self._changed = True

    def restart_at(self, step: int) -> None:
        """Steps already recorded from `step` on become abandoned once the next one is added."""
        self._segments.append(Segment(step))

    def add_step(
        self,
        step: int,
        values: Mapping[str, Mapping[str, float]],
        unknown: Collection[tuple[str, str]] = (),
    ) -> tuple[list[tuple[str, str]], NDArray[np.float64]]:
        """Record `values[metric][site]`, and return the (metric, site) keys and values stored.

        `unknown` names (metric, site) pairs whose value exists but could not be read. A pool of
        such a parameter would be too small, so it gets no value. A second call for the same
        step adds to the first.
        """
        keys = tuple((metric, tuple(by_site)) for metric, by_site in values.items())
        packing = self._packing(keys, frozenset(unknown))
        given = np.fromiter(chain.from_iterable(v.values() for v in values.values()), np.float64)
        with np.errstate(all="ignore"):
            terms = given[packing.members] ** packing.pool_powers[packing.pools]
            sums = np.bincount(packing.pools, terms, len(packing.pool_powers))
            row = np.concatenate([given, sums ** (1 / packing.pool_powers)])
        if not self._segments:
            self._segments.append(Segment(None))
        self._segments[-1].rows.append(Row(step, packing.present, _narrowed(row[packing.order])))
        return packing.keys, row

    def flush(self) -> None:
        """Write what is waiting. After an OSError it is still waiting, and nothing is lost."""
        if self._writer is None:
            return
        if self._changed:
            self._writer.write_manifest(self._manifest)
            self._changed = False
        for segment in self._segments:
            self._writer.drain(segment)
        del self._segments[:-1]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            if self._writer is not None:
                self._writer.close()

    def run(self) -> Run:
        """The run as it stands now."""
        stored = [] if self._writer is None else storage.read_segments(self._writer.folder)
        manifest = replace(
            self._manifest, info=deepcopy(self.info), unmeasured=list(self._manifest.unmeasured)
        )
        return Run(manifest, [*stored, *(s for s in self._segments if s.rows)])

    def _plan_packing(self, given: _Keys, unknown: frozenset[tuple[str, str]]) -> _Packing:
        keys = [(metric, site) for metric, sites in given for site in sites]
        spoiled = {(m, pool) for m, site in unknown for pool in [site, *self.layout.pools_of(site)]}
        pools: dict[tuple[str, str], int] = {}
        members, targets = [], []
        for index, (metric, site) in enumerate(keys):
            if metric not in METRICS or METRICS[metric].pool is None:
                continue
            for pool in self.layout.pools_of(site):
                if (metric, pool) in spoiled:
                    self.explain(pool, metric, reasons.INCOMPLETE)
                else:
                    members.append(index)
                    targets.append(pools.setdefault((metric, pool), len(pools)))
        keys += pools
        # Frequent metrics get the low columns, which keeps the mask of most rows short.
        for key in sorted((key for key in keys if key not in self._columns), key=_tier_rank):
            self._columns[key] = len(self._columns)
            self._manifest.columns.append(key)
            self._changed = True
        columns = np.array([self._columns[key] for key in keys], dtype=np.intp)
        return _Packing(
            np.array(members, dtype=np.intp),
            np.array(targets, dtype=np.intp),
            np.array([METRICS[metric].pool for metric, _ in pools], dtype=np.float64),
            np.argsort(columns),
            storage.column_mask(columns),
            keys,
        )


def _tier_rank(key: tuple[str, str]) -> int:
    return get_args(Tier).index(METRICS[key[0]].tier) if key[0] in METRICS else 0


def _narrowed(row: NDArray[np.float64]) -> NDArray[np.floating[Any]]:
    """The row in float32, unless that would turn one of its values into 0 or inf."""
    size = np.abs(row)
    lost = ((size > 0) & (size < _FLOAT32.tiny)) | ((size > _FLOAT32.max) & (size < np.inf))
    return row if lost.any() else row.astype(np.float32)


def _orphaned(site: Site, layout: Layout) -> Site:
    depths = {stack.name: len(stack.blocks) for stack in layout.stacks}
    if site.stack in depths and (site.block or 0) < depths[site.stack or ""]:
        return site
    return replace(site, stack=None, block=None)


def _require_same_model(stored: Layout, current: Layout, folder: Path) -> None:
    known = {site.name: site for site in stored.of_kind("parameter")}
    problems = [
        f"{site.name} {list(site.shape or ())} is not in it"
        for site in current.of_kind("parameter")
        if site.name not in known
        or (known[site.name].shape != site.shape and not known[site.name].resized)
    ]
    problems += [
        f"it also has {name}"
        for name, site in known.items()
        if site.block is not None and name not in current.sites
    ]
    if problems:
        raise NormProbeError(
            f"{folder} holds a run of another model: {problems[0]}. Choose another folder."
        )
