"""The summary for a terminal, as rich renderables. The caller prints them."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from normprobe.record import MODEL, Unmeasured
from normprobe.report import about, summary
from normprobe.report.comparison import Comparison
from normprobe.report.document import Cell, Grid, Ratio, Tone
from normprobe.report.subject import Subject
from normprobe.report.theme import count, number, printable, ratio, shorten

_STYLES: dict[Tone, str] = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "cyan",
    "good": "bold green",
    "plain": "bold",
}
_MOST_ROWS, _MOST_TABLES, _BAR = 12, 4, 14


def summary_lines(comparison: Comparison) -> Iterator[RenderableType]:
    first, *others = comparison.subjects
    yield from _several(comparison) if others else _one(first)
    tone, badge = comparison.status
    yield Text()
    yield Text.assemble((f"{badge}: ", _STYLES[tone]), _text(comparison.tally, "bold"))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _indented(text: str, style: str = "") -> Padding:
    return Padding(_text(text, style), (0, 0, 0, 2), expand=False)


def _one(subject: Subject) -> Iterator[RenderableType]:
    yield Text.assemble(_text(subject.name, "bold"), _text(f"  {about.extent(subject)}", "dim"))
    tables = summary.depth_tables(subject)
    for table in tables[:_MOST_TABLES]:
        yield Text()
        yield from _depth_table(subject, table)
    if len(subject.run.layout.stacks) > _MOST_TABLES:
        yield Text(f"The model has {len(subject.run.layout.stacks)} stacks in all.", "dim")
    for finding in subject.findings:
        yield Text()
        yield Text.assemble(
            (finding.severity, _STYLES[finding.severity]), " ", (finding.id, "bold")
        )
        yield _indented(finding.message)
        if finding.severity != "note":
            yield _indented(finding.advice, "dim")
    remarks = about.caveats(subject) + [
        f"Not measured ({_missing(entries)}): {reason}"
        for reason, entries in list(about.unmeasured_by_reason(subject).items())[:_MOST_TABLES]
    ]
    if remarks:
        yield Text()
    yield from (_text(remark, "dim") for remark in remarks)


def _missing(entries: Sequence[Unmeasured]) -> str:
    sites = {entry.site for entry in entries}
    where = "" if sites == {MODEL} else f" at {count(len(sites), 'site')}"
    return about.missing_metrics(entries) + where


def _depth_table(subject: Subject, table: summary.DepthTable) -> Iterator[RenderableType]:
    group, stack = table.group, table.group.stack
    facts = [f"step {table.step:,}"]
    if stack is not None:
        known = [f"{stack.placement} norm placement"] * (stack.placement != "unknown")
        facts[:0] = [count(len(stack.blocks), "block"), *known]
    yield Text.assemble(_text(group.title, "bold"), (f"  {', '.join(facts)}", "dim"))
    rows = np.linspace(0, len(group.sites) - 1, _MOST_ROWS).round().astype(int).tolist()
    flagged = [f.block for f in subject.findings if f.stack == group.title and f.block is not None]
    first, *rest = table.columns
    bars = _bars(table.columns[first])
    estimate = "~" * subject.run.info.update_norm_estimated
    header = ["block" if stack else "parameter", first, ""]
    header += [estimate * metric.startswith("update") + metric for metric in rest]
    cells = [
        [
            row if stack else shorten(group.sites[row], 32),
            table.columns[first][row],
            Cell(bars[row], "note"),
            *(table.columns[metric][row] for metric in rest),
        ]
        for row in sorted({*rows, *flagged})
    ]
    yield _table(Grid(header, cells))


def _bars(values: Sequence[float | None]) -> list[str]:
    """On a log scale of at least one decade, so that noise does not look like a trend."""
    logs = [math.log10(v) if v and 0 < v < math.inf else None for v in values]
    known = [log for log in logs if log is not None] or [0.0]
    top, span = max(known), max(max(known) - min(known), 1)
    return [
        "" if log is None else "■" * (_BAR + round((log - top) / span * (_BAR - 1))) for log in logs
    ]


def _several(comparison: Comparison) -> Iterator[RenderableType]:
    grid = comparison.table()
    kept = [i for i, title in enumerate(grid.header) if title not in ("findings", "norms", "steps")]
    yield _table(
        Grid([grid.header[i] for i in kept], [[row[i] for i in kept] for row in grid.rows])
    )
    if comparison.alarming:
        yield Text()
    for subject in comparison.alarming:
        finding = subject.findings[0]
        yield Text.assemble(
            _text(f"{subject.name}: ", "bold"),
            (finding.id, _STYLES[finding.severity]),
        )
        yield _indented(finding.message)


def _table(grid: Grid) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(grid.header):
        words = any(isinstance(row[index], Cell | str) and row[index] for row in grid.rows)
        justify: Literal["left", "right"] = "left" if words else "right"
        table.add_column(_text(title, "dim"), justify=justify, overflow="fold")
    for row in grid.rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: Cell | str | float | None) -> Text:
    if isinstance(value, Cell):
        return _text(value.text, _STYLES[value.tone] if value.tone else "")
    if value is None or isinstance(value, str):
        return _text("–" if value is None else value)
    return Text(ratio(value) if isinstance(value, Ratio) else number(value))
