"""The HTML pages: one for each study, and their index."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from normprobe.report.chart import Chart
from normprobe.report.document import Bullets, Card, Cell, Facts, Grid, Page, Part, Section, Tone
from normprobe.report.page import REPORT
from normprobe.report.theme import count, number
from normprobe.studies.overview import overview
from normprobe.studies.panels import coloured
from normprobe.studies.verdict import Check, Result, Verdict

CRITERIA_HEADER = ("criterion", "needed", "median", "range over seeds", "seeds that meet it", "")
RULE = (
    "Quoted numbers are medians over seeds, and a criterion holds if most seeds meet it. A study "
    "is reproduced if all its criteria hold, not-reproduced if none but controls do, and partly "
    "otherwise. The criteria were written before the study was first run."
)
OTHERS = "Other reports in this folder"
_TONES: dict[Verdict, Tone] = {
    "reproduced": "good",
    "partly": "warning",
    "not-reproduced": "error",
    "skipped": "plain",
}


def charts_of(result: Result) -> list[Chart]:
    if result.reason is not None:
        return []
    spread = f"Median and range of {count(result.seeds, 'seed')}."
    with np.errstate(all="ignore"):
        charts = coloured(result.study.charts(result.data))
    return [replace(chart, caption=f"{chart.caption} {spread}".strip()) for chart in charts]


def main_chart(result: Result) -> Chart | None:
    """The study's first chart, named as the index files it."""
    return next((replace(chart, name=result.study.id) for chart in charts_of(result)), None)


def criterion_row(check: Check) -> list[str]:
    return [
        ("Control: " if check.criterion.control else "") + check.criterion.text,
        check.bounds,
        number(check.median),
        f"{number(check.values.min())} to {number(check.values.max())}",
        f"{check.seeds_met} of {len(check.values)}",
        "holds" if check.holds else "fails",
    ]


def tally(results: Sequence[Result]) -> str:
    verdicts = Counter(result.verdict for result in results)
    counts = ", ".join(f"{verdicts[name]} {name}" for name in _TONES if verdicts[name])
    return f"{len(results)} {'study' if len(results) == 1 else 'studies'}: {counts}."


def study_page(result: Result, caveat: str, facts: Mapping[str, str]) -> Page:
    study, tone = result.study, _TONES[result.verdict]
    sections = []
    if result.reason is None:
        rows: list[list[Cell | str]] = []
        for check in result.checks:
            *cells, outcome = criterion_row(check)
            rows.append([*cells, Cell(outcome, "good" if check.holds else "error")])
        sections = [
            Section("Measured", [study.setting, *filter(None, [caveat]), *charts_of(result)]),
            Section(f"Verdict: {result.verdict}", [Grid(CRITERIA_HEADER, rows, RULE)]),
            Section("How this setting differs", [Bullets(study.differences)]),
            Section("How it was made", [Facts(facts)]),
        ]
    claim = f"The claim: {study.claim} ({study.source})"
    return Page(study.id, result.measured, sections, claim, tone, result.verdict)


def index_page(
    results: Sequence[Result], caveat: str, facts: Mapping[str, str], others: Sequence[Path]
) -> Page:
    rows: list[list[Cell | str]] = []
    cards: list[Part] = []
    for result in results:
        study, tone = result.study, _TONES[result.verdict]
        link = Cell(study.id, href=f"{study.id}/{REPORT}")
        rows.append([link, study.claim, Cell(result.verdict, tone)])
        main = main_chart(result)
        cards.append(
            Card(tone, result.verdict, study.id, result.measured, study.source, chart=main)
        )
    claims = Grid(["study", "claim", "verdict"], rows, RULE)
    links = [[Cell(other.name, href=f"{other.name}/{REPORT}")] for other in others]
    sections = [
        Section.of("Claims", caveat or None, overview(results), claims),
        Section("Measured", cards),
        Section.of(OTHERS, Grid(["report"], links) if links else None),
        Section("How it was made", [Facts(facts)]),
    ]
    return Page("Studies", tally(results), sections, "The papers' findings, measured again")
