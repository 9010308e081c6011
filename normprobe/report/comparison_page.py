"""The page of several runs: the table, the findings, where the runs part, and the curves."""

from collections.abc import Sequence
from dataclasses import replace

from normprobe.diagnosis import Divergence
from normprobe.record import MODEL
from normprobe.report import about, comparison_charts, finding_cards, time_charts
from normprobe.report.chart import Chart, Line, Lines, Mark
from normprobe.report.comparison import Comparison
from normprobe.report.document import Bullets, Card, Folded, Page, Part, Section
from normprobe.report.subject import BLOCK, Subject
from normprobe.report.theme import capitalized, count

#: Up to this many runs, findings and partings stand open and have their figures.
_FEW_RUNS = 4
_MOST_FINDING_CHARTS = 3


def comparison_page(comparison: Comparison) -> Page:
    subjects = comparison.subjects
    few = len(subjects) <= _FEW_RUNS
    tone, badge = comparison.status
    caveats, abouts = _caveats(subjects), [_about(subject) for subject in subjects]
    return Page(
        title=" vs ".join(s.name for s in subjects) if few else f"{len(subjects)} runs compared",
        subtitle=f"The baseline is {subjects[0].name}",
        headline=comparison.verdict,
        tone=tone,
        badge=badge,
        sections=[
            Section("Runs", [comparison.table()]),
            Section("Findings", _findings(comparison, few)),
            Section("Where they part", _partings(comparison, few and comparison.tells_partings)),
            Section("Keep in mind", [Bullets(caveats)] if caveats else []),
            Section.of(
                "By depth",
                *(
                    comparison_charts.by_depth(subjects, name, title, metric)
                    for metric, (name, title) in comparison_charts.PROFILES.items()
                ),
                comparison_charts.by_depth(
                    subjects, "detail", "In detail", *comparison_charts.DETAIL
                ),
            ),
            Section.of(
                "Over time",
                time_charts.curves(subjects),
                time_charts.heatmaps(subjects, "grad_norm"),
                time_charts.heatmaps(subjects, "act_rms") if few else None,
                time_charts.logged_scalars(subjects),
            ),
            Section("About the runs", abouts if few else [Folded("Run by run", abouts)]),
        ],
    )


def _partings(comparison: Comparison, few: bool) -> list[Part]:
    baseline = comparison.subjects[0]
    cards: list[Part] = [
        Card(
            "plain",
            f"step {parting.step:,}",
            f"{baseline.name} and {other.name}",
            parting.message,
            chart=_parting_chart(baseline, other, parting) if few else None,
        )
        for other, parting in comparison.partings.items()
    ]
    return cards if few or not cards else [Folded("Where each run parts from the baseline", cards)]


def _parting_chart(baseline: Subject, other: Subject, parting: Divergence) -> Chart | None:
    """The metric over time at the block where they part, and by depth at the step."""
    sites = {baseline: MODEL, other: MODEL}
    panels = []
    for pairing in map(dict, comparison_charts.paired_stacks([baseline, other])):
        if len(pairing) == 2 and pairing[baseline].name == parting.stack:
            depth = (parting.block or 0) / max(len(pairing[baseline].blocks) - 1, 1)
            sites = {s: k.blocks[round(depth * (len(k.blocks) - 1))] for s, k in pairing.items()}
            shown = dict.fromkeys(pairing, parting.step)
            panel = comparison_charts.depth_panel(parting.metric, [*pairing.items()], shown, [])
            at = parting.block if panel.x is BLOCK else depth
            marks = [Mark(f"block {parting.block}", at)]
            panels = [replace(panel, title=f"at step {parting.step:,}", marks=marks)]
    if min(len(s.run.steps) for s in sites) > 1:
        lines = [
            Line(s.name, *s.series(parting.metric, site), s.pen, style="noisy")
            for s, site in sites.items()
        ]
        x, y = time_charts.step_axis(list(sites)), baseline.axis(parting.metric)
        marks = [Mark(f"step {parting.step:,}", parting.step)]
        panels.insert(0, Lines(f"{sites[baseline]} over time", lines, x, y, marks))
    title = f"{capitalized(baseline.label(parting.metric))} where the runs part"
    return Chart(f"parting-{other.name}", title, panels, shared=False) if panels else None


def _findings(comparison: Comparison, few: bool) -> list[Part]:
    """The worst runs' errors and warnings stand open. The rest fold away by run."""
    worst = sorted(comparison.alarming, key=lambda s: s.status[0] != "error")[:_FEW_RUNS]
    shown: list[Card] = []
    folded: list[Part] = []
    for subject in comparison.subjects:
        charts = _MOST_FINDING_CHARTS if few else int(subject in worst)
        cards = finding_cards.cards(subject, charts, named=True)
        alarms = sum(card.tone != "note" for card in cards) if few else charts
        shown += cards[:alarms]
        rest = cards[alarms:]
        noun = "note" if all(card.tone == "note" for card in rest) else "finding"
        label = f"{subject.name}: " + f"{count(len(rest), noun)} and " * bool(rest) + "the checks"
        folded.append(Folded(label, [*rest, *finding_cards.other_checks(subject)]))
    if not few:
        folded = [Folded("All findings and checks, run by run", folded)]
    return [*sorted(shown, key=lambda card: card.tone != "error"), *folded]


def _caveats(subjects: Sequence[Subject]) -> list[str]:
    owners: dict[str, list[str]] = {}
    for subject in subjects:
        for caveat in about.caveats(subject):
            owners.setdefault(caveat, []).append(subject.name)
    return [
        caveat if len(names) == len(subjects) else f"{', '.join(names)}: {caveat}"
        for caveat, names in owners.items()
    ]


def _about(subject: Subject) -> Folded:
    parts = [*about.structure(subject), *about.unmeasured(subject), about.provenance(subject)]
    return Folded(subject.name, parts)
