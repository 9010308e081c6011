"""Several runs side by side, in the words and numbers that the page and the terminal share."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from normprobe.diagnosis import Divergence, divergence
from normprobe.diagnosis.words import listing
from normprobe.report import comparison_charts, summary
from normprobe.report.document import Cell, Grid, Tone
from normprobe.report.subject import Subject
from normprobe.report.theme import count

_WORST_FIRST: tuple[Tone, ...] = ("error", "warning", "good", "plain")


@dataclass(frozen=True)
class Comparison:
    """The first run is the baseline."""

    subjects: Sequence[Subject]

    @cached_property
    def partings(self) -> dict[Subject, Divergence]:
        baseline, *others = self.subjects
        found = {other: divergence(baseline.run, other.run) for other in others}
        return {other: parting for other, parting in found.items() if parting}

    @property
    def worst(self) -> Subject:
        return min(self.subjects, key=lambda subject: _WORST_FIRST.index(subject.status[0]))

    @property
    def alarming(self) -> list[Subject]:
        return [s for s in self.subjects if s.status[0] in ("error", "warning")]

    @property
    def status(self) -> tuple[Tone, str]:
        tone, badge = self.worst.status
        return tone, tone if self.alarming and len(self.subjects) > 1 else badge

    @property
    def over_time(self) -> bool:
        return any(len(subject.run.steps) > 1 for subject in self.subjects)

    @property
    def tells_partings(self) -> bool:
        """Many snapshots are a survey of designs, which all part at once and to no surprise."""
        return self.over_time or len(self.subjects) == 2

    @property
    def tally(self) -> str:
        runs, alarming = len(self.subjects), len(self.alarming)
        if runs == 1:
            return self.worst.review.verdict
        if alarming:
            return f"{alarming} of {runs} runs {'needs' if alarming == 1 else 'need'} attention."
        checked = sum(subject.status[0] == "good" for subject in self.subjects)
        rest = f"; {runs - checked} could not be checked" if checked < runs else ""
        return f"Nothing to act on in {count(checked, 'run')}{rest}."

    @property
    def verdict(self) -> str:
        if len(self.subjects) == 1 or not self.alarming:
            return self.tally
        return f"{self.tally} In {self.worst.name}: {self.worst.review.verdict}"

    def as_json(self) -> dict[str, Any]:
        """`findings` gathers those of all runs, each with its run's name."""
        runs = [summary.as_json(subject) for subject in self.subjects]
        return {
            "verdict": self.verdict,
            "findings": [{"run": run["name"], **f} for run in runs for f in run["findings"]],
            "runs": runs,
            "partings": [{"run": s.name, **asdict(p)} for s, p in self.partings.items()],
        }

    def table(self) -> Grid:
        pairings = [dict(pairing) for pairing in comparison_charts.paired_stacks(self.subjects)]
        columns: dict[str, list[Cell | str | float | None]] = {
            "run": [Cell(s.name, pen=s.pen) for s in self.subjects],
            "verdict": [Cell(s.status[1], s.status[0]) for s in self.subjects],
            "findings": [_ids(s) for s in self.subjects],
            "blocks": [sum(len(k.blocks) for k in s.run.layout.stacks) for s in self.subjects],
            "norms": [
                ", ".join(dict.fromkeys(k.placement for k in s.stacks)) for s in self.subjects
            ],
            "steps": [len(s.run.steps) if self.over_time else "" for s in self.subjects],
            "last loss" if self.over_time else "loss": [
                summary.last_loss(s) for s in self.subjects
            ],
        }
        for stacks in pairings[:3]:
            which = f" ({next(iter(stacks.values())).name})" if len(pairings) > 1 else ""
            columns[f"gradient, first / last block{which}"] = [
                summary.gradient_ratio(s, stacks[s]) if s in stacks else "" for s in self.subjects
            ]
        columns["parts from the baseline"] = [self._parting_place(s) for s in self.subjects]
        columns = {title: cells for title, cells in columns.items() if set(cells) - {None, ""}}
        return Grid(list(columns), list(zip(*columns.values(), strict=True)))

    def _parting_place(self, subject: Subject) -> str:
        if subject is self.subjects[0] or not self.tells_partings:
            return ""
        if (parting := self.partings.get(subject)) is None:
            shared = np.isin(subject.run.steps, self.subjects[0].run.steps).any()
            return "no parting found" if shared else "no step in common"
        return f"step {parting.step:,}" + f", block {parting.block}" * (parting.block is not None)


def _ids(subject: Subject) -> str:
    return listing(list(dict.fromkeys(finding.id for finding in subject.findings)), most=2)
