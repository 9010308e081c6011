"""How every verb that has runs ends: the report, the summary and the exit code."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from normprobe_cli.console import printable
from normprobe_cli.options import Level

if TYPE_CHECKING:
    from normprobe import Run


def present(runs: Sequence["Run"], folder: Path, *, as_json: bool, fail_on: Level | None) -> None:
    from rich.console import Console

    from normprobe.diagnosis import reaches
    from normprobe.report.comparison import Comparison
    from normprobe.report.page import write_page
    from normprobe.report.subject import subjects_of
    from normprobe.report.terminal import summary_lines
    from normprobe.report.write import report_page

    # The spinner shows in a terminal only.
    with Console(stderr=True).status("writing the report"):
        comparison = Comparison(subjects_of(runs))
        page = write_page(report_page(comparison), folder)
    if as_json:
        typer.echo(json.dumps({"report": str(page), **comparison.as_json()}, indent=2))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Not every encoding has × and √.
        console = Console()
        if not console.is_terminal:
            console.width = 100
        with console.capture() as summary:
            console.print(*summary_lines(comparison), sep="\n")
        for line in summary.get().splitlines():
            print(line.rstrip())
        typer.echo(f"Report: {printable(str(page))}")
    if fail_on and any(reaches(subject.findings, fail_on) for subject in comparison.subjects):
        raise typer.Exit(1)
