"""Metrics that are computed on reading from the stored ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from normprobe.record.layout import Layout, Site
from normprobe.record.table import Cells, Table

#: Each derived metric is this stored one, divided by something.
NUMERATORS = {
    "grad_rms": "grad_norm",
    "param_rms": "param_norm",
    "update_ratio": "update_norm",
    "branch_ratio": "act_rms",
}


def derived_sites(metric: str, cells: Cells, layout: Layout) -> list[str]:
    sites = cells.sites(NUMERATORS[metric])
    if metric == "branch_ratio":
        return [name for name in sites if _is_branch(layout.sites[name])]
    return sites


def derive(
    metric: str, cells: Cells, layout: Layout, sites: Sequence[str], steps: Iterable[int] | None
) -> Table:
    top = cells.table(NUMERATORS[metric], sites, steps)
    if metric == "update_ratio":
        divisor, known = _aligned(cells.table("param_norm", sites, top.steps), top.steps)
    elif metric == "branch_ratio":
        blocks = [_block_of_branch(layout, name) for name in sites]
        distinct = {block: column for column, block in enumerate(dict.fromkeys(blocks))}
        divisor, known = _aligned(cells.table("act_rms", list(distinct), top.steps), top.steps)
        columns = [distinct[block] for block in blocks]
        divisor, known = divisor[:, columns], known[:, columns]
    else:
        divisor = np.sqrt(_element_counts(NUMERATORS[metric], cells, layout, top))
        known = top.present
    present = top.present & known & (divisor != 0)
    with np.errstate(all="ignore"):
        values = np.divide(top.values, divisor, out=top.values)
    values[~present] = np.nan
    rows = present.any(axis=1)
    if rows.all():
        return Table(top.steps, top.sites, values, present)
    return Table(top.steps[rows], top.sites, values[rows], present[rows])


def _is_branch(site: Site) -> bool:
    return site.kind == "module" and site.block is not None and site.role != "norm"


def _block_of_branch(layout: Layout, name: str) -> str:
    site = layout.sites.get(name)
    return (layout.block_of(site) or "") if site and _is_branch(site) else ""


def _aligned(
    table: Table, steps: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The table's values and mask on `steps`, of which its own are a subset."""
    values = np.full((len(steps), len(table.sites)), np.nan)
    present = np.zeros(values.shape, dtype=bool)
    rows = np.searchsorted(steps, table.steps)
    values[rows], present[rows] = table.values, table.present
    return values, present


def _element_counts(metric: str, cells: Cells, layout: Layout, top: Table) -> NDArray[np.float64]:
    """A pool counts the elements of just those parameters that have a value at the step."""
    members: dict[str, list[Site]] = defaultdict(list)
    for name in cells.sites(metric):
        for pool in layout.pools_of(name):
            members[pool].append(layout.sites[name])
    counts = np.zeros(top.values.shape, order="F")
    for column, name in enumerate(top.sites):
        if name in members:
            names = [site.name for site in members[name]]
            present = cells.present(metric, names, top.steps)
            for site, measured in zip(members[name], present.T, strict=True):
                counts[:, column] += measured * _numel(site, top.steps)
        elif name in layout.sites:
            counts[:, column] = _numel(layout.sites[name], top.steps)
    return counts


def _numel(site: Site, steps: NDArray[np.int64]) -> NDArray[np.float64]:
    counts = np.full(len(steps), float(site.numel))
    for until, numel in reversed(site.resized):
        counts[steps < until] = numel
    return counts
