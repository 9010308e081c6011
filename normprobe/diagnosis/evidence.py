"""A run as the rules see it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from normprobe.diagnosis.finding import Finding, Severity
from normprobe.diagnosis.windows import Floats, Steps, batches
from normprobe.record import MODEL, Placement, Run, Site, Table

#: Under this share of the untrained loss a task is solved, and gradients are rightly erratic.
SOLVED = 0.2
#: A step that fails in the backward pass, as a scaler's first steps do, still has these right.
_FORWARD = ("param_norm", "act_max", "act_rms", "loss")
_BACKWARD = ("grad_norm", "update_norm", "act_grad_norm", "expert_grad_norm", "lr")


class Evidence:
    """The sound steps of a run, and the facts about its model that several rules need.

    Steps that a scaler skipped or that hold a NaN are left to the `nonfinite` rule: to any
    other they would look like a second fault.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.layout = run.layout
        self.sites = run.layout.sites
        self.parameters = run.layout.of_kind("parameter")
        self.blocks = [name for stack in run.layout.stacks for name in stack.blocks]

    def table(self, metric: str, sites: Sequence[str] | None = None) -> Table:
        """The metric at the steps where it is sound."""
        steps = self.steps if metric in _BACKWARD else self.forward_steps
        return self.run.table(metric, sites, steps)

    def steps_with(self, metric: str, sites: list[str]) -> Steps:
        """The sound steps at which any of these sites has the metric."""
        found = [self.table(metric, batch).steps for batch in batches(sites)]
        return np.unique(np.concatenate([self.steps[:0], *found]))

    def values(self, metric: str, sites: Sequence[str], steps: Steps) -> Floats:
        """The metric on exactly these sorted steps, with NaN where it was not measured."""
        table = self.run.table(metric, sites, steps)
        if len(table.steps) == len(steps):
            return table.values
        values = np.full((len(steps), len(sites)), np.nan)
        values[np.searchsorted(steps, table.steps)] = table.values
        return values

    def at(self, metric: str, step: int) -> dict[str, float]:
        return self.run.table(metric, steps=[step]).at(step)

    def measured(self, metric: str) -> list[str]:
        """The sites that have this metric at some step."""
        return self.run.table(metric, steps=[]).sites

    def parts(self, metric: str) -> list[str]:
        """Sites that cover the model once: the blocks, and the parameters that no block pools."""
        measured = set(self.measured(metric))
        loose = [
            site.name
            for site in self.parameters
            if site.name in measured and self.layout.block_of(site) not in measured
        ]
        return sorted([*(name for name in self.blocks if name in measured), *loose], key=self.order)

    def order(self, name: str) -> float:
        """A site's position in the forward pass, as far as the layout tells it."""
        return self._positions.get(name, len(self.blocks))

    def gradient_source(self, names: list[str]) -> str:
        """Of the sites that show something in their gradient, the one that it flowed from.

        That is the last in the forward pass. A tensor outside the blocks may only have been
        defined late, so it does not count if a clean block lies between it and the others.
        """
        inside = [self.order(name) for name in names if self.sites[name].block is not None]
        reach = max(inside, default=math.inf) + 1
        linked = [n for n in names if self.order(n) < reach or self.sites[n].role == "head"]
        return max(reversed(linked), key=self.order)

    def placement(self, stack: str | None) -> Placement:
        return "unknown" if stack is None else self.layout.stack(stack).placement

    def finding(self, id: str, severity: Severity, site: str | None, **fields: Any) -> Finding:
        """A finding at `site`, in that site's stack and block."""
        if site is not None and site in self.sites:
            fields = {"stack": self.sites[site].stack, "block": self.sites[site].block, **fields}
        return Finding(id=id, severity=severity, site=site, **fields)

    def path_in_block(self, site: Site) -> str:
        """The part of its name that a parameter shares with its peers in other blocks."""
        return site.name.removeprefix(f"{self.layout.block_of(site)}.")

    @cached_property
    def skipped(self) -> Steps:
        steps, flags = self.run.table("skipped", [MODEL]).series(MODEL)
        return steps[flags > 0]

    @cached_property
    def nonfinite_steps(self) -> dict[str, Steps]:
        """By metric, the steps at which it is NaN or inf somewhere."""
        watched = {
            "param_norm": self.parts("param_norm"),
            "act_max": self.blocks,
            "act_rms": self.blocks,
            "loss": [MODEL],
            "grad_norm": self.parts("grad_norm"),
            "update_norm": self.parts("update_norm"),
        }
        found = {}
        for metric, sites in watched.items():
            steps = [
                table.steps[(table.present & ~np.isfinite(table.values)).any(axis=1)]
                for table in (self.run.table(metric, batch) for batch in batches(sites))
            ]
            found[metric] = np.unique(np.concatenate([self.run.steps[:0], *steps]))
        return found

    def is_solved(self, loss: float | np.floating[Any]) -> bool:
        return bool(0 <= loss < SOLVED * self.untrained_loss)

    @cached_property
    def losses(self) -> tuple[Steps, Floats]:
        return self.table("loss", [MODEL]).series(MODEL)

    @cached_property
    def untrained_loss(self) -> float:
        classes = self.run.info.classes or 0
        guessing = math.log(classes) if classes > 1 else math.nan
        first = self.losses[1][0] if len(self.losses[1]) else math.nan
        return float(np.fmin(first, guessing) if self.starts_fresh or classes < 2 else guessing)

    @cached_property
    def forward_steps(self) -> Steps:
        unsound = np.concatenate([self.nonfinite_steps[metric] for metric in _FORWARD])
        return self.run.steps[~np.isin(self.run.steps, unsound)]

    @cached_property
    def steps(self) -> Steps:
        unsound = np.concatenate([self.skipped, *self.nonfinite_steps.values()])
        return self.run.steps[~np.isin(self.run.steps, unsound)]

    @cached_property
    def first_weights(self) -> dict[str, float]:
        """The RMS of each parameter at the first step."""
        if len(self.run.steps) == 0:
            return {}
        rms = self.at("param_rms", int(self.run.steps[0]))
        return {site.name: rms[site.name] for site in self.parameters if site.name in rms}

    @cached_property
    def starts_fresh(self) -> bool:
        """Whether the run begins at initialization, and not from trained weights."""
        if self.run.info.weights != "unknown":
            return self.run.info.weights == "initial"
        # Training moves a norm's gain and bias off the exact 1 and 0 that they start from.
        untouched = [
            min(rms, abs(rms - 1)) < 1e-6
            for name, rms in self.first_weights.items()
            if self.sites[name].role == "norm"
        ]
        if untouched:
            return 2 * sum(untouched) >= len(untouched)
        return 0 in self.run.steps

    @cached_property
    def _positions(self) -> dict[str, float]:
        positions: dict[str, float] = {name: index for index, name in enumerate(self.blocks)}
        for kind in ("parameter", "module", "expert"):
            # Outside the blocks, only roles, names and the order of definition tell the place.
            reached = -1.0
            for site in self.layout.of_kind(kind):
                if (block := self.layout.block_of(site)) is not None:
                    reached = positions[site.name] = positions[block]
                elif site.role == "embedding" or (site.role == "norm" and "emb" in site.name):
                    positions[site.name] = -1
                elif site.role == "head":
                    positions[site.name] = len(self.blocks)
                elif reached < 0 and site.role == "norm" and "final" in site.name:
                    positions[site.name] = len(self.blocks) - 0.5
                else:
                    positions[site.name] = reached + 0.5
        return positions
