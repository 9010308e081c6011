"""Each finding beside the figure that shows it, with its step and block marked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normprobe.diagnosis import Check, Finding
from normprobe.diagnosis.words import times
from normprobe.record import MODEL, Site, Stack
from normprobe.report import profiles, theme
from normprobe.report.chart import Chart, Line, Lines, Mark
from normprobe.report.document import Card, Folded, Grid, Part
from normprobe.report.settled import settled_gradient
from normprobe.report.subject import BLOCK, Subject, named_axis

_DEPTH_TRENDS = ("vanishing-gradients", "exploding-gradients", "gradient-mismatch")
#: These are events, so their figure shows the steps around them and not the whole run.
_EVENTS, _STEPS_AROUND = ("spike", "nonfinite"), 60
_MOST_NAMED_PEERS = 16
_FP16_LIMIT = float(np.finfo(np.float16).max)


def cards(subject: Subject, most_charts: int, *, named: bool = False) -> list[Card]:
    """With `named`, each card tells its run."""
    return [
        Card(
            finding.severity,
            finding.severity,
            finding.id,
            finding.message,
            " · ".join([subject.name] * named + place(finding)),
            finding.advice,
            _chart(subject, finding, subject.name if named else "") if n < most_charts else None,
            "" if named else f"finding-{n + 1}",
        )
        for n, finding in enumerate(subject.findings)
    ]


def other_checks(subject: Subject) -> list[Part]:
    def fold(checks: Sequence[Check], outcome: str) -> list[Part]:
        grid = Grid(["check", "outcome"], [[check.id, check.text] for check in checks])
        return [Folded(f"{theme.count(len(checks), 'check')} {outcome}", [grid])] if checks else []

    review = subject.review
    return fold(review.passed, "passed") + fold(review.unchecked, "could not be made")


def place(finding: Finding) -> list[str]:
    block = None if finding.block is None else f"block {finding.block}"
    step = None if finding.step is None else f"step {finding.step:,}"
    return [part for part in (_owner(finding) or "whole model", block, step) if part]


def _owner(finding: Finding) -> str | None:
    return None if finding.site == MODEL else finding.site or finding.stack


def _chart(subject: Subject, finding: Finding, owner: str) -> Chart | None:
    if (metric := finding.metric) is None:
        return None
    if finding.id in _DEPTH_TRENDS and finding.stack is not None:
        panels = _trend(subject, finding, subject.run.layout.stack(finding.stack))
    else:
        site = subject.run.layout.sites[_site_name(subject, finding)]
        panels = _history(subject, finding, metric, site) + _peers(subject, finding, metric, site)
    title = f"{theme.capitalized(subject.label(metric))} of {_owner(finding) or 'the model'}"
    if owner:
        title += f" in {owner}"
    name = f"finding-{finding.id}-{owner}"
    return Chart(name, title, panels, shared=False) if panels else None


def _site_name(subject: Subject, finding: Finding) -> str:
    layout = subject.run.layout
    if finding.site is not None and finding.site in layout.sites:
        return finding.site
    if finding.stack is not None:
        return layout.stack(finding.stack).blocks[-1 if finding.block is None else finding.block]
    return MODEL


def _trend(subject: Subject, finding: Finding, stack: Stack) -> list[Lines]:
    """The depth profile at the end, and how its first block has fared against its last."""
    if (settled := settled_gradient(subject, stack)) is None:
        return []
    first, last = settled.blocks[[0, -1]].tolist()
    y = subject.axis(settled.metric)
    line = Line("", settled.blocks, settled.values, subject.pen)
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


def _history(subject: Subject, finding: Finding, metric: str, site: Site) -> list[Lines]:
    steps, values = subject.series(metric, site.name)
    if finding.id in _EVENTS and finding.step is not None:
        row = int(np.searchsorted(steps, finding.step))
        near = slice(max(row - _STEPS_AROUND, 0), row + _STEPS_AROUND // 2)
        steps, values = steps[near], values[near]
    if len(steps) < 2:
        return []
    line = Line("", steps, values, subject.pen, style="noisy")
    marks = _step_marks(finding) + _limits(finding)
    return [Lines("over time", [line], subject.step_axis, subject.axis(metric), marks)]


def _limits(finding: Finding) -> list[Mark]:
    return [Mark("fp16 limit", y=_FP16_LIMIT)] if finding.id == "fp16-headroom" else []


def _step_marks(finding: Finding) -> list[Mark]:
    if finding.step is None:
        return []
    return [Mark(f"step {finding.step:,}", finding.step, alarm=finding.severity != "note")]


def _peers(subject: Subject, finding: Finding, metric: str, site: Site) -> list[Lines]:
    """The site among its like: the same one in other blocks, else others of its kind."""
    run = subject.run
    peers = _like(subject, metric, site)
    steps = subject.steps_of(metric, [peer.name for peer in peers])
    if site.name in subject.sites(metric):
        steps = subject.series(metric, site.name)[0]
    if not len(steps):
        return []
    # An event is seen at its step, and a state that has built up at the end.
    event = finding.step is not None and finding.id in (*_EVENTS, "bad-init", "broken-series")
    row = min(int(np.searchsorted(steps, finding.step or 0)), len(steps) - 1)
    step = int(steps[row] if event else subject.sound(steps)[-1])
    if site.block is not None and site.kind != "expert":
        profile = profiles.of_sites(run, metric, peers, [step])
        x, at, label = BLOCK, site.block, f"block {site.block}"
    else:
        names = [peer.name for peer in peers]
        table = run.table(metric, names, [step])
        profile = profiles.Profile("", np.arange(len(names), dtype=float), table, joined=False)
        x, at, label = named_axis(names), names.index(site.name), ""
    value = profile.table.at(step).get(site.name)
    if len(peers) < 2 and len(steps) > 1:
        return []
    y = subject.axis(metric)
    placed = value is not None and np.isfinite(value) and (value > 0 or y.scale != "log")
    told = "not measured" if value is None else theme.number(value)
    label = f"{label}: {told}" if label else told
    mark = Mark(label, at, value if placed else None, finding.severity != "note")
    lines = [profile.line(step, pen=subject.pen)]
    if finding.id == "massive-activations" and site.kind == "block":
        usual = profiles.of_sites(run, "act_median", peers, [step])
        lines = [replace(lines[0], label="largest"), usual.line(step, "median", theme.MUTED)]
        y = replace(y, label="activation")
    return [Lines(f"at step {step:,}", lines, x, y, [mark, *_limits(finding)])]


def _like(subject: Subject, metric: str, site: Site) -> list[Site]:
    """The site itself is among them."""
    layout = subject.run.layout
    kin = [other for other in layout.of_kind(site.kind) if other.stack == site.stack]
    if site.kind == "expert":
        kin = [other for other in kin if other.name.split("[")[:-1] == site.name.split("[")[:-1]]
    elif site.block is not None:

        def path(other: Site) -> str:
            return other.name.removeprefix(layout.block_of(other) or "")

        return [other for other in kin if path(other) == path(site)]
    measured = set(subject.sites(metric))
    kin = [other for other in kin if other.name in measured or other is site]
    start = max(kin.index(site) - _MOST_NAMED_PEERS // 2, 0)
    return kin[start : start + _MOST_NAMED_PEERS]
