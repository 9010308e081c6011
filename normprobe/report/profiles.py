"""A metric along the depth of a stack, at any of a few steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from normprobe.record import Role, Run, Site, Stack, Table
from normprobe.report import theme
from normprobe.report.chart import Line, Style
from normprobe.report.subject import Group, Steps
from normprobe.report.theme import Pen

_ROLES = {"attention": "attention", "ffn": "FFN", "cross_attention": "cross-attention"}
_ROLE_ORDER = list(dict.fromkeys([*_ROLES, "norm", "other", *get_args(Role)]))
#: The picker's steps times the points of one step. It bounds the size of the page.
_PICKER_POINTS, _PICKER_STEPS = 3_000, (5, 60)


@dataclass(frozen=True)
class Profile:
    """Column i of `table` lies at `places[i]`."""

    label: str
    places: NDArray[np.float64]
    table: Table
    pen: Pen | None = None
    joined: bool = True
    last_block: int | None = None

    def relative(self, blocks: int) -> "Profile":
        """With its places from 0 to 1, for a stack of so many blocks."""
        last = max(blocks - 1, 1)
        return replace(self, places=self.places / last, last_block=last)

    def line(self, step: int, label: str = "", pen: Pen | None = None) -> Line:
        rows = self.table.steps == step
        known = self.table.present[rows].any(axis=0)
        values = self.table.values[rows][:, known].ravel()
        style: Style = "line" if self.joined else "dots"
        line = Line(label or self.label, self.places[known], values, pen or self.pen, style=style)
        return replace(line, last_block=self.last_block, longest_join=1.5 / (self.last_block or 1))


def of_group(run: Run, metric: str, group: Group, steps: Iterable[int], label: str = "") -> Profile:
    table = run.table(metric, group.sites, steps)
    places = np.arange(len(group.sites), dtype=np.float64)
    return Profile(label, places, table, joined=group.stack is not None)


def of_sites(
    run: Run, metric: str, sites: Sequence[Site], steps: Iterable[int], label: str = ""
) -> Profile:
    """Sites that lie in different blocks of one stack."""
    sites = sorted(sites, key=lambda site: site.block or 0)
    table = run.table(metric, [site.name for site in sites], steps)
    return Profile(label, np.array([site.block for site in sites], dtype=np.float64), table)


def of_modules(run: Run, metric: str, stack: Stack, steps: Sequence[int]) -> list[Profile]:
    """One profile for each branch or norm that the blocks have, such as the second norm."""
    peers: dict[tuple[str, int], list[Site]] = defaultdict(list)
    seen: Counter[tuple[str, int | None]] = Counter()
    for site in _sites(run, metric, stack, "module"):
        seen[site.role, site.block] += 1
        peers[site.role, seen[site.role, site.block]].append(site)
    profiles = []
    for (role, nth), sites in peers.items():
        label = _ROLES.get(role, role) + (f" {nth}" if (role, 2) in peers else "")
        found = of_sites(run, metric, sites, steps)
        pen = theme.series(_ROLE_ORDER.index(role) + nth - 1)
        profiles.append(Profile(label, found.places, found.table, pen))
    return profiles


def of_roles(run: Run, norm: str, stack: Stack, steps: Sequence[int]) -> list[Profile]:
    """The RMS behind a norm, over each block's parameters of one role."""
    roles: dict[str, list[Site]] = defaultdict(list)
    for site in _sites(run, norm, stack, "parameter"):
        roles[site.role].append(site)
    profiles = []
    for role, sites in roles.items():
        table = run.table(norm, [site.name for site in sites], steps)
        blocks = np.array([site.block for site in sites])
        shape = len(table.steps), len(stack.blocks)
        pooled, elements = np.zeros(shape), np.zeros(shape)
        with np.errstate(all="ignore"):
            np.hypot.at(pooled.T, blocks, np.where(table.present, table.values, 0).T)
            np.add.at(elements.T, blocks, (table.present * [site.numel for site in sites]).T)
            rms = Table(table.steps, stack.blocks, pooled / np.sqrt(elements), elements > 0)
        places = np.arange(len(stack.blocks), dtype=np.float64)
        pen = theme.series(_ROLE_ORDER.index(role))
        profiles.append(Profile(_ROLES.get(role, role), places, rms, pen))
    return profiles


def picker_steps(steps: Steps, wanted: Iterable[int | None], points: int) -> list[int]:
    """Steps for the picker: the `wanted`, some early ones, and the rest evenly spread."""
    most = int(np.clip(_PICKER_POINTS // max(points, 1), *_PICKER_STEPS))
    if len(steps) <= most:
        return [int(step) for step in steps]
    early = np.geomspace(1, len(steps), most // 3) - 1
    rows = np.r_[early, np.linspace(0, len(steps) - 1, most - most // 3)].round().astype(int)
    asked = np.array([step for step in wanted if step is not None][:most], dtype=np.int64)
    return [int(step) for step in np.union1d(steps[rows], np.intersect1d(asked, steps))]


def _sites(run: Run, metric: str, stack: Stack, kind: str) -> list[Site]:
    measured = set(run.table(metric, steps=[]).sites)
    return [
        site
        for site in run.layout.sites.values()
        if site.kind == kind and site.stack == stack.name and site.block is not None
        if site.name in measured
    ]
