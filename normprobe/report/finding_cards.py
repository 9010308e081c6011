"""A run's findings as cards, and the checks that found nothing."""

from collections.abc import Sequence

from normprobe.diagnosis import Check, Finding
from normprobe.report import theme
from normprobe.report.document import Card, Folded, Grid, Part
from normprobe.report.finding_charts import finding_chart, owner
from normprobe.report.subject import Subject


def cards(subject: Subject, most_charts: int, *, named: bool = False) -> list[Card]:
    """With `named`, each card tells its run."""
    return [
        Card(
            finding.severity,
            finding.severity,
            finding.id,
            finding.message,
            " · ".join([subject.name] * named + _place(finding)),
            finding.advice,
            finding_chart(subject, finding, named=named) if n < most_charts else None,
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


def _place(finding: Finding) -> list[str]:
    block = None if finding.block is None else f"block {finding.block}"
    step = None if finding.step is None else f"step {finding.step:,}"
    return [part for part in (owner(finding) or "whole model", block, step) if part]
