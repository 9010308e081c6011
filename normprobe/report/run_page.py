"""The page of one run: is something wrong, where and since when, and what to change."""

from normprobe.report import about, depth_charts, finding_cards, growth_charts, summary, time_charts
from normprobe.report.document import Bullets, Card, Folded, Grid, Page, Part, Section
from normprobe.report.subject import Subject
from normprobe.report.theme import count, number, ratio

_MOST_FINDING_CHARTS = 8
#: Beside an error or a warning, more notes than this fold away.
_MOST_OPEN_NOTES = 2


def run_page(subject: Subject) -> Page:
    info, (tone, badge) = subject.run.info, subject.status
    findings = finding_cards.cards(subject, _MOST_FINDING_CHARTS)
    caveats = about.caveats(subject)
    by_depth = Section.of(
        "By depth" if subject.stacks else "By parameter",
        *depth_charts.gradient(subject),
        depth_charts.activations(subject),
        depth_charts.inside_blocks(subject),
    )
    numbers = _numbers(subject)
    return Page(
        title=subject.name,
        subtitle=" · ".join(
            filter(
                None, [info.model * (info.model != subject.name), about.extent(subject), info.data]
            )
        ),
        headline=subject.review.verdict,
        tone=tone,
        badge=badge,
        figures=_key_figures(subject),
        sections=[
            Section(
                "Findings" if findings else "Checks",
                [*_alarms_first(findings), *finding_cards.other_checks(subject)],
            ),
            Section("Keep in mind", [Bullets(caveats)] if caveats else []),
            Section.of(by_depth.title, *by_depth.parts, numbers if by_depth.parts else None),
            Section.of(
                "Over time",
                time_charts.curves([subject], time_charts.finding_marks(subject)),
                *(time_charts.heatmaps([subject], metric) for metric in time_charts.HEATMAPS),
                time_charts.logged_scalars([subject]),
            ),
            Section.of(
                "Weights",
                *growth_charts.growth(subject),
                growth_charts.distance(subject),
                *depth_charts.weights(subject),
                None if by_depth.parts else numbers,
            ),
            Section.of("In detail", *depth_charts.detail(subject)),
            Section("Structure and coverage", about.structure(subject) + about.unmeasured(subject)),
            Section("About this run", [about.provenance(subject)]),
        ],
    )


def _alarms_first(cards: list[Card]) -> list[Part]:
    notes = [card for card in cards if card.tone == "note"]
    if len(notes) <= _MOST_OPEN_NOTES or len(notes) == len(cards):
        return [*cards]
    ids = ", ".join(dict.fromkeys(card.title for card in notes))
    return [*cards[: -len(notes)], Folded(f"{count(len(notes), 'note')}: {ids}", notes)]


def _key_figures(subject: Subject) -> dict[str, str]:
    figures = {}
    stacks = subject.run.layout.stacks
    if stacks:
        depths = [len(stack.blocks) for stack in stacks]
        figures["blocks"] = " + ".join(map(str, depths)) if len(depths) < 5 else str(sum(depths))
    if placements := [s.placement for s in stacks if s.placement != "unknown"]:
        figures["norm placement"] = ", ".join(dict.fromkeys(placements))
    if parameters := about.parameter_count(subject):
        figures["parameters"] = f"{parameters:,}"
    for metric in ("loss", "param_norm"):
        if len(values := subject.series(metric)[1]):
            ends = values[[0, -1]] if len(values) > 1 else values
            figures[subject.label(metric)] = " → ".join(number(value, 4) for value in ends)
    ratios = [summary.gradient_ratio(subject, stack) for stack in stacks[:4]]
    if 0 < len(stacks) <= 4 and any(ratios):
        shown = ["–" if value is None else ratio(value) for value in ratios]
        figures["gradient, first block over last"] = " · ".join(shown)
    return figures


def _numbers(subject: Subject) -> Part | None:
    grids = [
        Grid(
            ["site", *map(subject.label, table.columns)],
            list(zip(table.group.sites, *table.columns.values(), strict=True)),
            f"{table.group.title}, at step {table.step:,}",
        )
        for table in summary.depth_tables(subject)
    ]
    return Folded("The numbers, as a table", grids) if grids else None
