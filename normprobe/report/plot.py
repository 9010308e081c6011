"""Lays a chart out. All positions are fractions of a panel, from its lower left corner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from matplotlib.colors import to_rgba, to_rgba_array
from numpy.typing import NDArray

from normprobe.report import theme
from normprobe.report.chart import Chart, Heatmap, Line, Lines
from normprobe.report.pins import Pin, placed
from normprobe.report.ranges import Scales, ends, value_scales
from normprobe.report.scale import Floats, Scale, Tick, floats
from normprobe.report.theme import Pen
from normprobe.report.thinning import bin_starts, extremes, medians, pooled

# What one chart may hold. These bound the size of the page, however long the run.
_CHART_POINTS, _LINE_POINTS = 8_000, (24, 600)
_CHART_CELLS, _HEATMAP_COLUMNS = 14_000, (24, 300)
_RASTER_WIDTH, _STRIPED_HEIGHT, _STRIPE = 900, 200, 9
#: Signs for values off the scale stand at least this share of a panel apart.
_SIGN_GAP = 0.04
_MOST_DOTS = 40
#: The points from which a noisy line becomes a blot, or hides the others.
_NOISY_ALONE, _NOISY_AMONG_OTHERS, _FEWEST_IN_MEDIAN = 1000, 150, 5
_MOST_NAMES_ACROSS = 32
_MOST_WRITTEN_CELLS = 64


@dataclass(frozen=True)
class Trace:
    """A line as drawn. `y` is NaN where the line breaks."""

    line: Line
    pen: Pen
    x: Floats
    y: Floats
    #: The values at the points that were kept.
    at: Floats
    values: Floats
    band: tuple[Floats, Floats] | None
    #: (x, y) of the running median of a line so dense that its extremes alone would be a blot.
    trend: tuple[Floats, Floats] | None

    @property
    def width(self) -> float:
        return 1.1 if self.line.style == "thin" else 1.4 if len(self.x) > 150 else 2.0

    @property
    def dash(self) -> tuple[float, ...]:
        return self.pen.dashed.dash if self.line.style == "guide" else self.pen.dash

    @property
    def dots(self) -> NDArray[np.bool_]:
        """Every point of a short line, and of any line the points that join no other."""
        drawn, style = np.isfinite(self.y), self.line.style
        if style == "dots" or (style in ("line", "noisy") and len(drawn) <= _MOST_DOTS):
            return drawn
        joins = np.r_[False, drawn[:-1] & drawn[1:] & ~self._gaps, False][: len(drawn) + 1]
        return np.asarray(drawn & ~joins[:-1] & ~joins[1:])

    @property
    def stroke(self) -> tuple[Floats, Floats]:
        """`x` and `y`, with a NaN in each gap."""
        gaps = np.flatnonzero(self._gaps) + 1
        return np.insert(self.x, gaps, np.nan), np.insert(self.y, gaps, np.nan)

    @property
    def _gaps(self) -> NDArray[np.bool_]:
        return np.diff(self.at) > self.line.longest_join

    @property
    def nonfinite(self) -> Floats:
        """Where the value is NaN or inf."""
        return _spaced(self.x[~np.isfinite(self.values)])

    @property
    def floored(self) -> Floats:
        """Where the value is 0 or less, for which a log axis has no place."""
        return _spaced(self.x[np.isfinite(self.values) & np.isnan(self.y)])


def _spaced(places: Floats) -> Floats:
    kept: list[float] = []
    for place in places.tolist():
        if not kept or place - kept[-1] >= _SIGN_GAP:
            kept.append(place)
    return floats(kept)


@dataclass(frozen=True)
class Raster:
    """A heatmap as drawn. Column i covers `spans[i]` of the data, and ends at `edges[i]`."""

    colour: Scale
    pixels: NDArray[np.uint8]
    edges: Floats
    spans: list[tuple[float, float]]
    values: Floats
    present: NDArray[np.bool_]
    #: (x, y, text, colour) for a heatmap small enough to hold its numbers.
    written: list[tuple[float, float, str, str]]
    keep: str

    @property
    def has_nonfinite(self) -> bool:
        return bool((self.present & ~np.isfinite(self.values)).any())

    @property
    def has_zero(self) -> bool:
        return self.colour.kind == "log" and bool((self.present & (self.values <= 0)).any())

    @property
    def is_pooled(self) -> bool:
        return any(first != last for first, last in self.spans)


@dataclass(frozen=True)
class Plot:
    title: str
    x: Scale
    y: Scale
    marks: list[Pin]
    traces: list[Trace] = field(default_factory=list)
    #: The plot at each position of the step picker.
    frames: list["Plot"] = field(default_factory=list)
    raster: Raster | None = None

    @property
    def x_ticks(self) -> list[Tick]:
        return self.x.ticks(_MOST_NAMES_ACROSS)

    @property
    def slant(self) -> float:
        """The angle for names along x that do not fit side by side. Many must stand steeper."""
        return 32 if len(self.x.axis.names) <= 10 else 60

    @property
    def slanted_height(self) -> float:
        """The room that they then take below the axis, in letters."""
        longest = max((len(text) for _, text in self.x_ticks), default=0)
        return round(float(longest * np.sin(np.radians(self.slant))), 1)

    @property
    def y_letters(self) -> int:
        """The length of the longest y tick, at any step."""
        scales = [self.y, *(frame.y for frame in self.frames if frame.y != self.y)]
        return max((len(text) for y in scales for _, text in y.ticks()), default=0)


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    plots: list[Plot]

    @property
    def legend(self) -> list[Trace]:
        return [] if self.chart.legend_per_panel else _listed(self.plots)

    def legend_of(self, plot: Plot) -> list[Trace]:
        return _listed([plot]) if self.chart.legend_per_panel else []

    @property
    def key(self) -> str:
        """What the signs for values off the scale mean, if the chart has any."""
        traces = [t for plot in self.plots for p in [plot, *plot.frames] for t in p.traces]
        rasters = [plot.raster for plot in self.plots if plot.raster]
        signs = {
            "A long line is a running median, with its extremes in a faint shade.": any(
                trace.trend for trace in traces
            ),
            "× along the top: NaN or inf.": any(len(t.nonfinite) for t in traces),
            "▾ along the bottom: 0 or less.": any(len(t.floored) for t in traces),
            "Red stripes: NaN or inf.": any(raster.has_nonfinite for raster in rasters),
            "Black: 0.": any(raster.has_zero for raster in rasters),
            "Blank: not measured.": not all(raster.present.all() for raster in rasters),
        }
        for raster in (raster for raster in rasters if raster.is_pooled):
            signs[f"A column of several steps shows their {raster.keep} value."] = True
        return " ".join(sign for sign, used in signs.items() if used)

    @property
    def columns(self) -> int:
        count = len(self.plots)
        return count if count <= 3 else 2 if count == 4 else 3


def _listed(plots: Sequence[Plot]) -> list[Trace]:
    """One trace for each label. It is empty only if all are, as at a step that lacks the metric."""
    listed: dict[str, Trace] = {}
    for trace in (trace for plot in plots for trace in plot.traces):
        label = trace.line.label
        if label and trace.line.in_legend and (len(trace.x) or label not in listed):
            listed[label] = trace
    return list(listed.values())


def draw(chart: Chart) -> Drawing:
    lines = [line for panel in chart.panels if isinstance(panel, Lines) for line in panel.lines]
    labels = dict.fromkeys(line.label for line in lines if line.pen is None)
    pens = {label: theme.series(index) for index, label in enumerate(labels)}
    points = int(np.clip(_CHART_POINTS // max(len(lines), 1), *_LINE_POINTS))
    rows = sum(np.shape(p.values)[1] for p in chart.panels if isinstance(p, Heatmap))
    columns = int(np.clip(_CHART_CELLS // max(rows, 1), *_HEATMAP_COLUMNS))
    plots = [
        _line_plot(panel, scale, pens, points)
        if isinstance(panel, Lines)
        else _heat_plot(panel, scale.shown, columns)
        for panel, scale in zip(chart.panels, value_scales(chart), strict=True)
    ]
    return Drawing(chart, plots)


def _line_plot(panel: Lines, y: Scales, pens: dict[str, Pen], points: int) -> Plot:
    every = [*panel.lines, *(line for frame in panel.frames for line in frame)]
    marked = [mark.x for mark in panel.marks if mark.x is not None]
    x = Scale.fit(panel.x, [marked, *(ends(floats(line.x)) for line in every)], pad=0.025)
    # Dots of one category stand side by side, so that none hides another.
    dots = [floats(line.x) for line in panel.lines if line.style == "dots"]
    apart = panel.x.names and 1 < len(dots) == len(panel.lines)
    apart = apart and len(np.unique(np.concatenate(dots))) < sum(map(len, dots))
    gap = min(0.6 / max(len(panel.lines), 1), 0.16) / len(panel.x.names) if apart else 0.0
    noisy = _NOISY_ALONE if len(panel.lines) == 1 else _NOISY_AMONG_OTHERS

    def trace(line: Line, y: Scale, shift: float) -> Trace:
        at, values = floats(line.x), floats(line.y)
        # A depth profile is never thinned: each block is worth seeing.
        whole = len(at) <= 128 or line.longest_join < np.inf
        kept = extremes(x(at), values, len(at) if whole else points)
        heights = y(values[kept])
        heights[~np.isfinite(heights)] = np.nan
        band = trend = None
        if line.low is not None and line.high is not None:
            band = y(floats(line.low)[kept]).clip(0, 1), y(floats(line.high)[kept]).clip(0, 1)
        if line.style == "noisy" and len(at) > noisy:
            middles, usual = medians(x(at), values, min(points // 2, len(at) // _FEWEST_IN_MEDIAN))
            trend = middles, y(usual)
        pen = line.pen or pens[line.label]
        return Trace(line, pen, x(at[kept]) + shift, heights, at[kept], values[kept], band, trend)

    def plot(lines: Sequence[Line], y: Scale) -> Plot:
        middle = (len(lines) - 1) / 2
        traces = [trace(line, y, (index - middle) * gap) for index, line in enumerate(lines)]
        pins = placed(panel.marks, x, y, [(each.x, each.y) for each in traces])
        return Plot(panel.title, x, y, pins, traces)

    frames = [
        plot([*panel.lines[: len(panel.lines) - len(frame)], *frame], scale)
        for frame, scale in zip(panel.frames, y.frames, strict=False)
        if len(panel.frames) > 1
    ]
    return replace(plot(panel.lines, y.shown), frames=frames)


def _heat_plot(panel: Heatmap, colour: Scale, most_columns: int) -> Plot:
    at, values = floats(panel.columns), floats(panel.values)
    present = np.ones(values.shape, bool) if panel.present is None else np.asarray(panel.present)
    x, y = Scale.fit(panel.x, [at]), Scale.cells(panel.y, values.shape[1])
    if not panel.x.names and 1 < len(at) <= most_columns:
        # The first and the last column are as wide as their neighbours.
        span, gaps = x.high - x.low, np.diff(x(at))
        x = replace(x, low=x.low - span * gaps[0] / 2, high=x.high + span * gaps[-1] / 2)
    starts = bin_starts(x(at), most_columns)
    stops = np.r_[starts[1:], len(at)] - 1
    values, present = pooled(values, present, starts, largest=panel.keep == "largest")
    edges = np.r_[(x(at[stops[:-1]]) + x(at[starts[1:]])) / 2, 1.0]

    shade = np.nan_to_num(colour(values), nan=0.0).clip(0, 1)
    cells = theme.HEAT(shade)
    if colour.kind == "log":
        cells[values <= 0] = to_rgba(theme.ZERO)
    cells[~present] = 0
    pixels = _pixels(cells, present & ~np.isfinite(values), edges)
    written = []
    if panel.x.names and values.size <= _MOST_WRITTEN_CELLS:
        for i, j in np.argwhere(present):
            ink = "#10141c" if shade[i, j] > 0.6 or not np.isfinite(values[i, j]) else "#ffffff"
            written.append((float(x(at[i])), float(y(j)), theme.number(values[i, j]), ink))
    spans = list(zip(at[starts].tolist(), at[stops].tolist(), strict=True))
    raster = Raster(colour, pixels, edges, spans, values, present, written, panel.keep)
    return Plot(panel.title, x, y, placed(panel.marks, x, y, []), raster=raster)


def _pixels(cells: Floats, striped: NDArray[np.bool_], edges: Floats) -> NDArray[np.uint8]:
    across = np.searchsorted(edges, (np.arange(_RASTER_WIDTH) + 0.5) / _RASTER_WIDTH)
    rows = cells.shape[1]
    down = np.arange(rows)[::-1].repeat(max(_STRIPED_HEIGHT // rows, 1) if striped.any() else 1)
    pixels = (cells * 255).round().astype(np.uint8)[across, down[:, None]]
    y, x = np.nonzero(striped[across, down[:, None]])
    inks = (to_rgba_array(theme.NONFINITE) * 255).round()
    pixels[y, x] = inks[((x + y) % _STRIPE < _STRIPE // 3).astype(int)]
    return pixels
