"""A run in a few numbers, for the page's tables, the terminal and JSON alike."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from normprobe.record import Stack
from normprobe.report import about
from normprobe.report.document import Ratio
from normprobe.report.settled import settled_gradient
from normprobe.report.subject import Group, Subject

_COLUMNS = ("grad_norm", "act_rms", "act_max", "param_norm", "update_ratio", "distance")


@dataclass(frozen=True)
class DepthTable:
    """A group's sites at one step. A value of None was not measured."""

    group: Group
    step: int
    columns: dict[str, list[float | None]]


def depth_tables(subject: Subject) -> list[DepthTable]:
    """At the last sound step that has every column. Loose parameters stand in for no stack."""
    groups = {group.title: group for metric in _COLUMNS for group in subject.groups(metric)}
    stacks = [group for group in groups.values() if group.stack]
    tables = []
    for group in stacks or groups.values():
        steps = {metric: subject.steps_of(metric, group.sites) for metric in _COLUMNS}
        if not len(steps["grad_norm"]):
            steps = {"act_grad_norm": subject.steps_of("act_grad_norm", group.sites), **steps}
        steps = {metric: found for metric, found in steps.items() if len(found)}
        if not steps:
            continue
        step = int(subject.sound(min(steps.values(), key=len))[-1])
        rows = {metric: subject.run.table(metric, group.sites, [step]).at(step) for metric in steps}
        columns = {m: [row.get(site) for site in group.sites] for m, row in rows.items() if row}
        tables.append(DepthTable(group, step, columns))
    return tables


def gradient_ratio(subject: Subject, stack: Stack) -> Ratio | None:
    """The first block's gradient over the last block's, as the run ends."""
    settled = settled_gradient(subject, stack)
    return None if settled is None else Ratio(settled.ratio)


def last_loss(subject: Subject) -> float | None:
    losses = subject.series("loss")[1]
    return float(losses[-1]) if len(losses) else None


def as_json(subject: Subject) -> dict[str, Any]:
    run, review = subject.run, subject.review
    return {
        "name": subject.name,
        "kind": run.info.kind,
        "model": run.info.model,
        "steps": len(run.steps),
        "last_step": int(run.steps[-1]) if len(run.steps) else None,
        "last_loss": _json_number(last_loss(subject)),
        "verdict": review.verdict,
        "findings": [asdict(finding) for finding in review.findings],
        "passed": [check.id for check in review.passed],
        "unchecked": [asdict(check) for check in review.unchecked],
        "stacks": [
            {
                "name": stack.name,
                "blocks": len(stack.blocks),
                "placement": stack.placement,
                "gradient_ratio": _json_number(gradient_ratio(subject, stack)),
            }
            for stack in run.layout.stacks
        ],
        "notes": about.caveats(subject),
        "unmeasured": [
            {"reason": reason, "sites": len({entry.site for entry in entries})}
            for reason, entries in about.unmeasured_by_reason(subject).items()
        ],
    }


def _json_number(value: float | None) -> float | str | None:
    """JSON has no NaN or inf, and null stands for "not measured"."""
    return value if value is None or math.isfinite(value) else str(value)
