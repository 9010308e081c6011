"""Each finding beside the figure that shows it, with its step and block marked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normprobe.diagnosis import Check, Finding, depth_profile
from normprobe.record import MODEL, Site
from normprobe.report import profiles, theme
from normprobe.report.chart import Axis, Chart, Line, Lines, Mark
from normprobe.report.document import Card, Folded, Grid, Part
from normprobe.report.subject import BLOCK, Subject

_DEPTH_TRENDS = ("vanishing-gradients", "exploding-gradients", "gradient-mismatch")
#: These are events, so their figure shows the steps around them and not the whole run.
_EVENTS, _STEPS_AROUND = ("spike", "nonfinite"), 60
_MOST_NAMED_PEERS = 16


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
    return [part for part in (finding.site or finding.stack, block, step) if part]


def _chart(subject: Subject, finding: Finding, owner: str) -> Chart | None:
    if (metric := finding.metric) is None:
        return None
    if finding.id in _DEPTH_TRENDS and finding.stack is not None:
        panels = _trend(subject, finding, metric, finding.stack)
    else:
        site = subject.run.layout.sites[_site_name(subject, finding)]
        panels = _history(subject, finding, metric, site) + _peers(subject, finding, metric, site)
    label = subject.label(metric)
    title = f"{label[0].upper()}{label[1:]} of {finding.site or finding.stack or 'the model'}"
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


def _trend(subject: Subject, finding: Finding, metric: str, stack: str) -> list[Lines]:
    """The depth profile at the end, and how its first block has fared against its last."""
    run, alarm = subject.run, finding.severity != "note"
    blocks = run.layout.stack(stack).blocks
    steps = subject.sound(subject.steps_of(metric, blocks))
    if not len(steps) or (profile := depth_profile(run, stack, int(steps[-1]))) is None:
        return []
    known = np.flatnonzero(profile.values > 0)
    first, last = known[[0, -1]].tolist()
    label = f"{theme.number(profile.ratio)}× block {last}"
    line = Line("", known, profile.values[known], subject.pen)
    mark = Mark(label, first, profile.values[first], alarm)
    panels = [Lines(f"at step {steps[-1]:,}", [line], BLOCK, Axis("", "log"), [mark])]
    ends = run.table(metric, [blocks[first], blocks[last]], steps)
    both = ends.present.all(axis=1) & (ends.values[:, 1] > 0)
    if both.sum() > 1:
        line = Line("", ends.steps[both], np.divide(*ends.values[both].T), subject.pen)
        marks = [Mark("equal", y=1), *_step_marks(finding)]
        title = f"block {first} over block {last}"
        panels.append(Lines(title, [line], subject.step_axis, Axis("", "log"), marks))
    return panels


def _history(subject: Subject, finding: Finding, metric: str, site: Site) -> list[Lines]:
    steps, values = subject.series(metric, site.name)
    if finding.id in _EVENTS and finding.step is not None:
        row = int(np.searchsorted(steps, finding.step))
        near = slice(max(row - _STEPS_AROUND, 0), row + _STEPS_AROUND // 2)
        steps, values = steps[near], values[near]
    if len(steps) < 2:
        return []
    y = replace(subject.axis(metric), label="")
    line = Line("", steps, values, subject.pen)
    return [Lines("over time", [line], subject.step_axis, y, _step_marks(finding))]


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
        x, at, label = Axis(names=names), names.index(site.name), ""
    value = profile.table.at(step).get(site.name)
    if len(peers) < 2 and len(steps) > 1:
        return []
    y = replace(subject.axis(metric), label="")
    placed = value is not None and np.isfinite(value) and (value > 0 or y.scale != "log")
    told = "not measured" if value is None else theme.number(value)
    label = f"{label}: {told}" if label else told
    mark = Mark(label, at, value if placed else None, finding.severity != "note")
    return [Lines(f"at step {step:,}", [profile.line(step, pen=subject.pen)], x, y, [mark])]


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
