"""The figure that shows a finding, with its step and block marked."""

import math
from dataclasses import replace

import numpy as np

from normprobe.diagnosis import Finding
from normprobe.diagnosis.windows import median
from normprobe.diagnosis.words import times
from normprobe.record import MODEL, Site, Stack
from normprobe.report import profiles, theme
from normprobe.report.chart import Chart, Line, Lines, Mark
from normprobe.report.settled import settled_gradient
from normprobe.report.subject import BLOCK, Subject, named_axis

_DEPTH_TRENDS = ("vanishing-gradients", "exploding-gradients", "gradient-mismatch")
#: These are events, so their figure shows the steps around them and not the whole run.
_EVENTS, _STEPS_AROUND = ("spike", "nonfinite"), 60
#: These are seen at their own step. Any other has built up, and is seen at the end.
_SUDDEN = (*_EVENTS, "bad-init", "broken-series")
_MOST_NAMED_PEERS = 8
_FP16_LIMIT = float(np.finfo(np.float16).max)


def owner(finding: Finding) -> str | None:
    """The site or the stack. None stands for the whole model."""
    return None if finding.site == MODEL else finding.site or finding.stack


def finding_chart(subject: Subject, finding: Finding, *, named: bool) -> Chart | None:
    """With `named`, it tells its run."""
    if (metric := finding.metric) is None:
        return None
    if finding.id in _DEPTH_TRENDS and finding.stack is not None:
        panels = _trend(subject, finding, subject.run.layout.stack(finding.stack))
    else:
        figure = _SiteFigure(subject, finding, metric)
        panels = [*figure.history(), *figure.among_peers()]
    run = subject.name * named
    where = (metric != "loss" and owner(finding)) or "whole model"
    title = f"{theme.capitalized(subject.label(metric))}: {where}" + f" in {run}" * named
    name = f"finding-{finding.id}-{run}"
    return Chart(name, title, panels, shared=False, legend_per_panel=True) if panels else None


def _trend(subject: Subject, finding: Finding, stack: Stack) -> list[Lines]:
    """The depth profile at the end, and how its first block has fared against its last."""
    if (settled := settled_gradient(subject, stack)) is None:
        return []
    first, last = settled.blocks[[0, -1]].tolist()
    y = subject.axis(settled.metric)
    line = Line("", settled.blocks, settled.values, subject.pen, longest_join=1)
    label = f"{times(settled.ratio)} block {last}"
    mark = Mark(label, first, settled.values[0], finding.severity != "note")
    panels = [Lines(settled.when, [line], BLOCK, y, [mark])]
    steps = subject.sound(subject.steps_of(settled.metric, stack.blocks))
    ends = subject.run.table(settled.metric, [stack.blocks[first], stack.blocks[last]], steps)
    both = ends.present.all(axis=1) & (ends.values[:, 1] > 0)
    if both.sum() > 1:
        ratios = np.divide(*ends.values[both].T)
        line = Line("", ends.steps[both], ratios, subject.pen, style="noisy")
        marks = [Mark("equal", y=1), *_step_marks(finding)]
        title = f"block {first} over block {last}"
        panels.append(Lines(title, [line], subject.step_axis, replace(y, label="ratio"), marks))
    return panels


def _step_marks(finding: Finding) -> list[Mark]:
    if finding.step is None:
        return []
    return [Mark(f"step {finding.step:,}", finding.step, alarm=finding.severity != "note")]


class _SiteFigure:
    """One site over time and among its peers: the same site in other blocks, else its like."""

    def __init__(self, subject: Subject, finding: Finding, metric: str) -> None:
        self.subject, self.run, self.finding, self.metric = subject, subject.run, finding, metric
        self.site = self._site()
        self.in_block = self.site.block is not None and self.site.kind != "expert"
        self.peers = self._peers()
        self.y = subject.axis(metric)
        if metric == "loss":
            self.y = replace(self.y, scale="linear", include=[0])

    def history(self) -> list[Lines]:
        names = [peer.name for peer in self.peers]
        steps = self.subject.steps_of(self.metric, names)
        steps = np.union1d(steps, self.subject.series(self.metric, self.site.name)[0])
        if self.finding.id in _EVENTS and self.finding.step is not None:
            row = int(np.searchsorted(steps, self.finding.step))
            steps = steps[max(row - _STEPS_AROUND, 0) : row + _STEPS_AROUND // 2]
        table = self.run.table(self.metric, names, steps)
        own = table.series(self.site.name)
        if len(steps) < 2 or not len(own[0]):
            return []
        lines = [Line("", *own, self.subject.pen, style="noisy")]
        if self.site.block is not None and len(names) > 2:
            usual = median(np.delete(table.values, names.index(self.site.name), axis=1), axis=1)
            known = np.isfinite(usual)
            label = f"block {self.site.block}" if self.in_block else "this expert"
            lines[0], others = replace(lines[0], label=label), "median of the others"
            lines.insert(
                0, Line(others, table.steps[known], usual[known], theme.FAINT, style="noisy")
            )
        marks = _step_marks(self.finding) + self._limits()
        return [Lines("over time", lines, self.subject.step_axis, self.y, marks)]

    def among_peers(self) -> list[Lines]:
        finding, site, names = self.finding, self.site, [peer.name for peer in self.peers]
        steps = self.subject.series(self.metric, site.name)[0]
        if finding.id == "disconnected" or not len(steps):
            steps = np.union1d(steps, self.subject.steps_of(self.metric, names))
        if not len(steps) or (len(names) < 2 and len(steps) > 1):
            return []
        row = min(int(np.searchsorted(steps, finding.step or 0)), len(steps) - 1)
        step = int(steps[row] if finding.id in _SUDDEN else self.subject.sound(steps)[-1])
        before = [int(steps[row - 1])] if finding.id in _EVENTS and row else []
        profile = self._profile(self.metric, [*before, step])
        value = profile.table.at(step).get(site.name)
        lines = [profile.line(at, f"step {at:,}", theme.FAINT) for at in before]
        lines.append(profile.line(step, f"step {step:,}" if before else "", self.subject.pen))
        y = self.y
        if finding.id == "massive-activations":
            usual = self._profile("act_median", [step]).line(step, "median", theme.MUTED)
            lines, y = [replace(lines[0], label="largest"), usual], replace(y, label="activation")
        x = BLOCK if self.in_block else named_axis(names)
        return [Lines(f"at step {step:,}", lines, x, y, [self._mark(value), *self._limits()])]

    def _mark(self, value: float | None) -> Mark:
        site, alarm = self.site, self.finding.severity != "note"
        missing = "no gradient" if self.finding.id == "disconnected" else "not measured"
        told = missing if value is None else theme.number(value)
        placed = value is not None and np.isfinite(value) and (value > 0 or self.y.scale != "log")
        height = value if placed else None
        if self.in_block:
            return Mark(f"block {site.block}: {told}", site.block, height, alarm)
        return Mark(told, self.peers.index(site), height, alarm)

    def _limits(self) -> list[Mark]:
        classes = self.run.info.classes or 0
        if self.finding.id == "bad-init" and self.metric == "loss" and classes > 1:
            return [Mark("guessing", y=math.log(classes))]
        return [Mark("fp16 limit", y=_FP16_LIMIT)] if self.finding.id == "fp16-headroom" else []

    def _profile(self, metric: str, steps: list[int]) -> profiles.Profile:
        if self.in_block:
            return profiles.of_sites(self.run, metric, self.peers, steps)
        table = self.run.table(metric, [peer.name for peer in self.peers], steps)
        return profiles.Profile("", np.arange(len(self.peers), dtype=float), table, joined=False)

    def _site(self) -> Site:
        layout, finding = self.run.layout, self.finding
        if self.metric == "loss":
            return layout.sites[MODEL]
        if finding.site is not None and finding.site in layout.sites:
            return layout.sites[finding.site]
        if finding.stack is None:
            return layout.sites[MODEL]
        block = -1 if finding.block is None else finding.block
        return layout.sites[layout.stack(finding.stack).blocks[block]]

    def _peers(self) -> list[Site]:
        """The site itself is among them."""
        layout, site = self.run.layout, self.site

        def path(other: Site) -> str:
            if other.kind == "expert":
                return other.name.rpartition("[")[0]
            return other.name.removeprefix(layout.block_of(other) or "")

        kin = [other for other in layout.of_kind(site.kind) if other.stack == site.stack]
        if self.in_block or site.kind == "expert":
            kin = [other for other in kin if path(other) == path(site)]
        if self.in_block:
            return kin
        measured = set(self.subject.sites(self.metric))
        kin = [other for other in kin if other.name in measured or other is site]
        start = max(kin.index(site) - _MOST_NAMED_PEERS // 2, 0)
        return kin[start : start + _MOST_NAMED_PEERS]
