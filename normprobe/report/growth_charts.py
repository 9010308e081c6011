"""How the weights grow and move: norms with their fitted laws, and the distance travelled."""

from collections.abc import Sequence

import numpy as np

from normprobe.diagnosis import Fit, fit_growth
from normprobe.record import MODEL, Table
from normprobe.report import theme
from normprobe.report.chart import Axis, Chart, Line, Lines
from normprobe.report.document import Folded, Grid, Part
from normprobe.report.scale import Floats
from normprobe.report.subject import Group, Steps, Subject
from normprobe.report.theme import number

_LAWS = {"sqrt": "√t", "linear": "linear", "power": "power law"}
_MOST_IN_LEGEND = 6
#: Below this R², the caption says that no law fits.
_GOOD_FIT = 0.9
#: A norm that grows by more than this factor gets a log axis.
_WIDE_RANGE = 30
#: A fit to more points than this is no better, only slower.
_MOST_FITTED = 2_000


def growth(subject: Subject) -> list[Part]:
    steps, norms = subject.series("param_norm")
    tables = _tables(subject, "param_norm")
    fits = _fits(steps, norms)
    finite = norms[np.isfinite(norms)]
    wide = len(finite) > 0 and 0 < _WIDE_RANGE * finite.min() < finite.max()
    panels = []
    if len(steps) > 1:
        # Predicted on the measured steps, and between them where those are few.
        at = np.union1d(steps, np.linspace(steps[0], steps[-1], 60).round())
        lines = [
            Line(f"{_LAWS[fit.law]} fit", at, fit.predict(at), theme.series(pen), style="guide")
            for pen, fit in enumerate(fits, start=1)
            if (fit is fits[0] or fit.law == "power") and (fit.r_squared >= _GOOD_FIT or not wide)
        ]
        lines.insert(0, Line("measured", steps, norms, theme.INK))
        y = Axis("parameter norm", "log" if wide else "linear")
        panels.append(Lines("whole model", lines, subject.step_axis, y))
    for group, table in tables:
        first = table.values[table.present.argmax(axis=0), np.arange(len(table.sites))]
        with np.errstate(all="ignore"):
            # Nothing can be said to grow by a factor from 0.
            relative = Table(
                table.steps, table.sites, table.values / first, table.present & (first > 0)
            )
        if relative.present.any():
            panels.append(_fan(subject, group, relative, Axis("norm / first norm", "log")))
    if not panels:
        return []
    if fits and fits[0].r_squared >= _GOOD_FIT:
        caption = f"Best fit for the whole model, with t the step: {fits[0].describe()}."
    elif fits:
        caption = f"No law fits the whole model well. The nearest is {fits[0].describe()}."
    else:
        caption = "No law is fitted: that takes five steps, and a norm that changes."
    chart = _chart("parameter-growth", "Parameter-norm growth", panels, caption)
    return [chart, *_laws(subject, tables)]


def distance(subject: Subject) -> Chart | None:
    """Divided by the steps between checkpoints too, since these may lie far from evenly."""
    steps, moved = subject.series("distance")
    y = subject.axis("distance")
    panels = [_fan(subject, group, table, y) for group, table in _tables(subject, "distance", 1)]
    if len(steps):
        every = subject.run.steps
        gaps = steps - every[np.maximum(np.searchsorted(every, steps) - 1, 0)]
        lines = [
            Line("in all", steps, moved, theme.INK),
            Line("per step", steps[gaps > 0], moved[gaps > 0] / gaps[gaps > 0], theme.MUTED.dashed),
        ]
        panels.insert(0, Lines("whole model", lines, subject.step_axis, y))
    caption = "How far the weights lie from those of the checkpoint before."
    return _chart("distance-moved", "Distance moved", panels, caption) if panels else None


def _chart(name: str, title: str, panels: Sequence[Lines], caption: str) -> Chart:
    return Chart(name, title, panels, caption, shared=False, legend_per_panel=True)


def _tables(subject: Subject, metric: str, fewest: int = 2) -> list[tuple[Group, Table]]:
    groups = subject.groups(metric, loose=True)
    tables = [(group, subject.run.table(metric, group.sites)) for group in groups]
    return [(group, table) for group, table in tables if len(table.steps) >= fewest]


def _fan(subject: Subject, group: Group, table: Table, y: Axis) -> Lines:
    """A line for each site. Blocks are coloured by depth; of others, those that end highest."""
    series = {index: table.series(site) for index, site in enumerate(group.sites)}
    series = {index: found for index, found in series.items() if len(found[0])}
    if group.stack:
        pens = {index: theme.ramp(index, len(group.sites)) for index in series}
        named = [[*series][at] for at in (0, len(series) // 2, -1)]
    else:
        named = sorted(series, key=lambda index: -series[index][1][-1])[:_MOST_IN_LEGEND]
        pens = {index: theme.series(pen) for pen, index in enumerate(sorted(named))}
    lines = [
        Line(group.label(i), *found, pens.get(i, theme.FAINT), style="thin", in_legend=i in named)
        for i, found in series.items()
    ]
    return Lines(group.title, lines, subject.step_axis, y)


def _fits(steps: Steps, norms: Floats) -> list[Fit]:
    stride = max(len(steps) // _MOST_FITTED, 1)
    return fit_growth(steps[::stride], norms[::stride])


def _laws(subject: Subject, tables: Sequence[tuple[Group, Table]]) -> list[Part]:
    series = {MODEL: subject.series("param_norm")}
    series |= {site: table.series(site) for _, table in tables for site in table.sites}
    rows: list[list[str | float | None]] = []
    for site, (steps, norms) in series.items():
        if fits := _fits(steps, norms):
            best, by_law = fits[0], {fit.law: fit for fit in fits}
            power = by_law["power"]
            factor = f"{number(best.scale)} ± {number(best.scale_margin, 2)}"
            exponent = f"{power.exponent:.2f} ± {number(power.exponent_margin, 2)}"
            if power.at_bound:  # The search for p ended there, so its intervals mean nothing.
                exponent = f"{'≤' if power.exponent < 1 else '≥'} {number(power.exponent, 2)}"
            rows.append(
                [
                    site,
                    norms[0],
                    norms[-1],
                    _LAWS[best.law],
                    "–" if best.at_bound else factor,
                    exponent,
                    *(round(by_law[law].r_squared, 3) for law in ("sqrt", "linear", "power")),
                ]
            )
    header = [
        "site",
        "first norm",
        "last norm",
        "best law",
        "its factor a",
        "power law's exponent p",
    ]
    header += ["R² √t", "R² linear", "R² power"]
    caption = (
        "Each law is norm = c + a·t^p, with p = ½, p = 1 or p free. The best has the lowest BIC. "
        "Intervals are 95%. A norm that never changes has no row."
    )
    grid = Grid(header, rows, caption)
    if subject.run.info.kind == "checkpoints" and len(rows) <= 40:
        return [grid] if rows else []
    return [Folded("The fitted laws, as a table", [grid])] if rows else []
