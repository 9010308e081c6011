"""A run as a report sees it: named, reviewed, and with its steps and sites picked for showing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from normprobe.diagnosis import review
from normprobe.errors import NormProbeError
from normprobe.record import MODEL, Run, Stack, metric_label
from normprobe.report import theme
from normprobe.report.chart import Axis
from normprobe.report.document import Tone
from normprobe.report.theme import Pen

Steps = NDArray[np.int64]

BLOCK = Axis("block", "count")
MOST_RUNS = 200
#: Beyond these a figure cannot be read. The page says what it leaves out.
MOST_STACKS, MOST_PARAMETERS = 12, 64
#: Checkpoints whose gaps differ this much, such as 0, 1, 2, 4 ... 143000, get a log step axis.
_UNEVEN_GAPS = 30
#: Metrics with a linear axis, and the values that it must reach.
_LINEAR = {
    "block_cosine": (0, 1),
    "token_similarity": (0, 1),
    "attn_entropy": (0,),
    "attn_logit_max": (0,),
    "lr": (0,),
    "skipped": (0, 1),
}
#: A gradient within this factor is even, and so is any other scale within the second.
_EVEN_GRADIENT, _EVEN = 10, 2
_LONG_NAME = 20


@dataclass(frozen=True)
class Group:
    """Sites that share a panel: the blocks of a stack, or the parameters outside any block."""

    title: str
    sites: list[str]
    axis: Axis
    stack: Stack | None = None

    def label(self, index: int) -> str:
        return self.axis.names[index] if self.stack is None else f"block {index}"


class Subject:
    def __init__(self, run: Run, name: str, pen: Pen) -> None:
        self.run, self.name, self.pen = run, name, pen
        self.review = review(run)
        self.findings = self.review.findings

    @property
    def status(self) -> tuple[Tone, str]:
        """The verdict's tone, and the verdict in two words."""
        amounts = Counter(finding.severity for finding in self.findings)
        if not (amounts or self.review.passed):
            return "plain", "not checked"
        if not amounts or self.findings[0].severity == "note":
            return "good", "no alarm"
        worst = self.findings[0].severity
        return worst, theme.count(amounts[worst], worst)

    @cached_property
    def stacks(self) -> list[Stack]:
        """The stacks to draw: those with a finding, then the deepest, in forward order."""
        stacks = self.run.layout.stacks
        named = {finding.stack for finding in self.findings}
        ranked = sorted(stacks, key=lambda stack: (stack.name not in named, -len(stack.blocks)))
        return [stack for stack in stacks if stack in ranked[:MOST_STACKS] and stack.blocks]

    @cached_property
    def loose(self) -> Group:
        """The largest parameters that no block pools."""
        layout, pooled = self.run.layout, {*self.sites("param_norm"), *self.sites("grad_norm")}
        sites = [s for s in layout.of_kind("parameter") if layout.block_of(s) not in pooled]
        largest = {s.name for s in sorted(sites, key=lambda s: -s.numel)[:MOST_PARAMETERS]}
        names = [site.name for site in sites if site.name in largest]
        title = "outside the blocks" if layout.stacks else "parameters"
        if any(site.stack for site in sites):
            title = "shared by the blocks, or outside them"
        if len(names) < len(sites):
            title += f", the {len(names)} largest of {len(sites):,}"
        return Group(title, names, named_axis(names))

    def groups(self, metric: str, *, loose: bool = False) -> list[Group]:
        """Those that have the metric. Loose parameters come if asked for, or if no stack does."""
        measured = set(self.sites(metric))
        groups = [group_of(s) for s in self.stacks if measured.intersection(s.blocks)]
        if (loose or not groups) and measured.intersection(self.loose.sites):
            groups.append(self.loose)
        return groups

    def sites(self, metric: str) -> list[str]:
        return self.run.table(metric, steps=[]).sites

    def series(self, metric: str, site: str = MODEL) -> tuple[Steps, NDArray[np.float64]]:
        return self.run.table(metric, [site]).series(site)

    def steps_of(self, metric: str, sites: Sequence[str]) -> Steps:
        """The steps with a value at any of a few of these sites, which stand for the rest."""
        measured = set(self.sites(metric))
        sites = [site for site in sites if site in measured]
        return self.run.table(metric, sites[:: max(len(sites) // 3, 1)]).steps

    def sound(self, steps: Steps) -> Steps:
        """These steps, less any that holds a NaN or was skipped, unless that leaves none."""
        sound = steps[~np.isin(steps, self._unsound)]
        return sound if len(sound) else steps[:1]

    @cached_property
    def _unsound(self) -> Steps:
        steps, skipped = self.series("skipped")
        found = [steps[skipped > 0]]
        for metric in ("loss", "grad_norm", "param_norm"):
            steps, values = self.series(metric)
            found.append(steps[~np.isfinite(values)])
        return np.concatenate(found)

    @cached_property
    def step_axis(self) -> Axis:
        gaps = np.diff(self.run.steps)
        uneven = len(gaps) > 2 and gaps.max() >= _UNEVEN_GAPS * gaps.min()
        return Axis("step", "log-count" if uneven and self.run.info.kind != "training" else "count")

    def label(self, metric: str) -> str:
        estimate = self.run.info.update_norm_estimated and metric.startswith("update_")
        return metric_label(metric) + (" (estimate)" if estimate else "")

    def axis(self, metric: str) -> Axis:
        if metric in _LINEAR:
            return Axis(self.label(metric), include=_LINEAR[metric])
        span = _EVEN_GRADIENT if metric in ("grad_norm", "grad_rms", "act_grad_norm") else _EVEN
        return Axis(self.label(metric), "log", least_span=span)


def named_axis(sites: Sequence[str]) -> Axis:
    """Long names lose as many of their leading parts as leaves them distinct."""

    def tail(site: str, kept: int) -> str:
        name = ".".join(site.split(".")[-kept:]) if len(site) > _LONG_NAME else site
        return name.removesuffix(".weight") if len(name) > _LONG_NAME else name

    for kept in range(2, max((site.count(".") for site in sites), default=0) + 2):
        names = [tail(site, kept) for site in sites]
        if len(set(names)) == len(names):
            return Axis(names=names)
    return Axis(names=sites)


def group_of(stack: Stack) -> Group:
    return Group(stack.name, stack.blocks, BLOCK, stack)


def subjects_of(run_or_runs: Run | Iterable[Run]) -> list[Subject]:
    runs = list(run_or_runs) if isinstance(run_or_runs, Iterable) else [run_or_runs]
    for run in runs:
        if not isinstance(run, Run):
            raise NormProbeError(
                f"Expected a Run, got {type(run).__name__}. Pass probe.run or load_run(folder)."
            )
    if not 0 < len(runs) <= MOST_RUNS:
        raise NormProbeError(f"A report takes 1 to {MOST_RUNS} runs, and got {len(runs)}.")
    names = distinct([run.info.name or "run" for run in runs])
    return [Subject(run, names[index], theme.series(index)) for index, run in enumerate(runs)]


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with a number after each repeat. Letter case does not tell two apart."""
    taken: dict[str, str] = {}
    for name in names:
        candidate, copy = name, 1
        while candidate.casefold() in taken:
            copy += 1
            candidate = f"{name} ({copy})"
        taken[candidate.casefold()] = candidate
    return list(taken.values())
