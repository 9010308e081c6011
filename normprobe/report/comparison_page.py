"""The page of several runs: the table first, then where they part, then the curves."""

from collections.abc import Sequence

from normprobe.diagnosis import Divergence
from normprobe.record import MODEL
from normprobe.report import about, comparison_charts, finding_cards, time_charts
from normprobe.report.chart import Chart, Line, Lines, Mark
from normprobe.report.comparison import Comparison
from normprobe.report.document import Bullets, Card, Folded, Page, Part, Section
from normprobe.report.subject import Subject
from normprobe.report.theme import count

#: Up to this many runs, findings and partings stand open and have their figures.
_FEW_RUNS = 4
_MOST_FINDING_CHARTS = 3


def comparison_page(comparison: Comparison) -> Page:
    subjects = comparison.subjects
    few = len(subjects) <= _FEW_RUNS
    tone, badge = comparison.status
    caveats = _caveats(subjects)
    return Page(
        title=" vs ".join(s.name for s in subjects) if few else f"{len(subjects)} runs compared",
        subtitle=f"Compared with {subjects[0].name}",
        headline=comparison.verdict,
        tone=tone,
        badge=badge,
        sections=[
            Section("Runs", [comparison.table(), *_partings(comparison, few)]),
            Section("Findings", _findings(subjects, few)),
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
            Section("About the runs", [_about(subject) for subject in subjects]),
        ],
    )


def _partings(comparison: Comparison, few: bool) -> list[Part]:
    baseline = comparison.subjects[0]
    cards: list[Part] = [
        Card(
            "plain",
            "parting",
            f"{baseline.name} and {other.name}",
            parting.message,
            chart=_parting_chart(baseline, other, parting) if few else None,
        )
        for other, parting in comparison.partings.items()
    ]
    return cards if few or not cards else [Folded("Where each run parts from the first", cards)]


def _parting_chart(baseline: Subject, other: Subject, parting: Divergence) -> Chart | None:
    """The metric over time at the block where they part, and at its match in the other run."""
    sites = {baseline: MODEL, other: MODEL}
    for pairing in map(dict, comparison_charts.paired_stacks([baseline, other])):
        if len(pairing) == 2 and pairing[baseline].name == parting.stack:
            depth = (parting.block or 0) / max(len(pairing[baseline].blocks) - 1, 1)
            sites = {s: k.blocks[round(depth * (len(k.blocks) - 1))] for s, k in pairing.items()}
    lines = [Line(s.name, *s.series(parting.metric, site), s.pen) for s, site in sites.items()]
    if min(len(s.run.steps) for s in sites) < 2:
        return None
    x, y = time_charts.step_axis(list(sites)), baseline.axis(parting.metric)
    panel = Lines(sites[baseline], lines, x, y, [Mark(f"step {parting.step:,}", parting.step)])
    return Chart(f"parting-{other.name}", "Where the runs part", [panel])


def _findings(subjects: Sequence[Subject], few: bool) -> list[Part]:
    """Errors and warnings of a few runs stand open, worst first. The rest fold away by run."""
    shown: list[Card] = []
    folded: list[Part] = []
    for subject in subjects:
        cards = finding_cards.cards(subject, _MOST_FINDING_CHARTS * few, named=True)
        shown += [card for card in cards if few and card.tone != "note"]
        rest = [card for card in cards if not few or card.tone == "note"]
        label = f"{subject.name}: {count(len(rest), 'note' if few else 'finding')}, and the checks"
        folded.append(Folded(label, [*rest, *finding_cards.other_checks(subject)]))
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
