"""Draws a laid-out chart with matplotlib, as a PNG that can stand without its page."""

import io
import math
import textwrap
import warnings
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.transforms import Affine2D, Bbox, Transform, TransformedBbox
from numpy.typing import ArrayLike

from normprobe.report import theme
from normprobe.report.chart import Chart, Lines
from normprobe.report.pins import Pin
from normprobe.report.plot import Drawing, Plot, Raster, Trace, draw
from normprobe.report.theme import ALARM, GRID, INK, MUTED, shorten

# Lengths are in points. The picture has _ZOOM pixels to the point.
_ZOOM = 1.6
_WIDTH, _MARGIN, _ROW, _LINE = 900, 24, 290, 18
_LETTER = 6.6


#: Each entry's distance from the left, its row, and its line.
_Legend = list[tuple[float, int, Trace]]


def png_bytes(chart: Chart, metadata: dict[str, str]) -> bytes:
    # A picture has no step picker, so its axes need only reach the step that it shows.
    panels = [replace(p, frames=()) if isinstance(p, Lines) else p for p in chart.panels]
    drawing = draw(replace(chart, panels=panels))
    # The user's own matplotlib settings, such as LaTeX text, must not reach these figures.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = FigureCanvasAgg(_figure(drawing))
        file = io.BytesIO()
        options = {"metadata": metadata, "pil_kwargs": {"compress_level": 3}}
        canvas.print_png(file, **options)  # type: ignore[no-untyped-call]
    return file.getvalue()


class _Area:
    """Draws in one rectangle's coordinates. Bare artists cost a fraction of what Axes do."""

    def __init__(self, figure: Figure, x: float, y: float, width: float, height: float) -> None:
        self.figure, self.width, self.height = figure, width, height
        self.transform: Transform = Affine2D().scale(width, height).translate(x, y).scale(_ZOOM)

    def text(
        self, x: float, y: float, text: str, dx: float = 0, dy: float = 0, **style: Any
    ) -> None:
        style = {"size": 11, "color": MUTED.light, "va": "center_baseline", **style}
        x, y = x + dx / self.width, y + dy / self.height
        self.figure.text(
            x, y, theme.printable(text), transform=self.transform, parse_math=False, **style
        )

    def line(self, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
        self.figure.add_artist(Line2D(x, y, transform=self.transform, **style))

    def segments(self, segments: list[Any], **style: Any) -> None:
        self.figure.add_artist(LineCollection(segments, transform=self.transform, **style))

    def image(self, pixels: ArrayLike) -> None:
        image = BboxImage(TransformedBbox(Bbox.unit(), self.transform), interpolation="nearest")
        image.set_data(pixels)
        self.figure.add_artist(image)


def _figure(drawing: Drawing) -> Figure:
    chart, columns = drawing.chart, drawing.columns
    width = _WIDTH if columns < 3 else _WIDTH * 1.25
    inner = width - 2 * _MARGIN
    at_step = f", at step {chart.step:,}" if chart.step is not None else ""
    title = textwrap.wrap(chart.title + at_step, int(inner / 10))
    caption = textwrap.wrap(f"{chart.caption} {drawing.key}".strip(), int(inner / 6.1))
    legend, cell = _flow(drawing.legend, inner), inner / columns
    own = [_flow(drawing.legend_of(plot), cell - _indent(plot)) for plot in drawing.plots]
    top = _MARGIN + 24 * len(title) + _height(legend)
    names = [_two_lines(plot.title, cell - _indent(plot)) for plot in drawing.plots]
    heads = [_LINE * (len(name) - 1) + _height(key) for name, key in zip(names, own, strict=True)]
    rows, row_height = math.ceil(len(drawing.plots) / columns), _ROW + max(heads)
    height = top + rows * row_height + _LINE * len(caption) + _MARGIN / 2
    figure = Figure(figsize=(width / 72, height / 72), dpi=72 * _ZOOM)

    sheet = _Area(figure, _MARGIN, height, 1, 1)
    for row, text in enumerate(title):
        sheet.text(0, -_MARGIN - 24 * row, text, size=16, weight="bold", color=INK.light)
    _legend(sheet, legend, -_MARGIN - 24 * len(title))
    for row, text in enumerate(caption):
        sheet.text(0, -top - rows * row_height - _LINE * (row + 0.3), text)
    for index, plot in enumerate(drawing.plots):
        row, column = divmod(index, columns)
        x, y = _MARGIN + column * cell, height - top - (row + 1) * row_height
        _panel(figure, plot, x, y, cell)
        head = _Area(figure, x + _indent(plot), y + row_height - 14, 1, 1)
        for line, text in enumerate(names[index]):
            head.text(0, -_LINE * line, text, size=12, weight="bold", color=INK.light)
        _legend(head, own[index], -_LINE * len(names[index]))
    return figure


def _two_lines(text: str, width: float) -> list[str]:
    letters = int(width / 7.6)
    first, *rest = textwrap.wrap(text, letters) or [""]
    return [first, shorten(" ".join(rest), letters)] if rest else [first]


def _flow(traces: list[Trace], width: float) -> _Legend:
    placed, x, row = [], 0.0, 0
    for trace in (trace for trace in traces if len(trace.x)):
        room = 42 + _LETTER * len(shorten(trace.line.label, 70))
        if x and x + room > width:
            x, row = 0.0, row + 1
        placed.append((x, row, trace))
        x += room
    return placed


def _height(legend: _Legend) -> float:
    return _LINE * (legend[-1][1] + 1) if legend else 0


def _legend(area: _Area, legend: _Legend, top: float) -> None:
    for x, row, trace in legend:
        y = top - _LINE * row
        if trace.line.style == "dots":
            area.line([x + 9], [y], marker="o", markersize=6, color=trace.pen.light)
        else:
            area.line([x, x + 18], [y, y], **_stroke(trace))
        area.text(x + 24, y, shorten(trace.line.label, 70), color=INK.light)


def _indent(plot: Plot) -> float:
    """The room that the y axis takes."""
    return 28 + _LETTER * plot.y_letters


def _panel(figure: Figure, plot: Plot, x: float, y: float, width: float) -> None:
    x_ticks, y_ticks = plot.x_ticks, plot.y.ticks()
    left, right = _indent(plot), 72 if plot.raster else 18
    inner = width - left - right
    slanted = sum(len(text) + 1 for _, text in x_ticks) * _LETTER > inner and plot.x.axis.names
    bottom = 36 + 5.8 * plot.slanted_height if slanted else 52
    area = _Area(figure, x + left, y + bottom, inner, _ROW - bottom - 28)
    area.text(0.5, 0, plot.x.title, dy=20 - bottom, ha="center")
    area.text(0, 0.5, plot.y.title, dx=8 - left, rotation=90, ha="center", va="center")
    for at, text in x_ticks:
        if slanted:
            area.text(at, 0, text, dy=-10, rotation=plot.slant, rotation_mode="anchor", ha="right")
        else:
            area.text(at, 0, text, dy=-13, ha="center")
    for at, text in y_ticks:
        area.text(0, at, text, dx=-7, ha="right")
    if plot.raster:
        _heatmap(area, plot.raster)
        bar = _Area(figure, x + left + inner + 8, y + bottom, 8, area.height)
        bar.image(theme.HEAT(np.linspace(1, 0, 64)[:, None]))
        for at, text in plot.raster.colour.ticks():
            bar.text(1, at, text, dx=4, size=10)
    else:
        area.segments([[(0, at), (1, at)] for at, _ in y_ticks], color=GRID.light, lw=1, zorder=0)
    feet = [[(at, 0), (at, -4 / area.height)] for at, _ in x_ticks]
    area.segments([[(0, 0), (1, 0)], *feet], color=MUTED.light, lw=0.7)
    for trace in plot.traces:
        _trace(area, trace)
    for mark in plot.marks:
        _mark(area, mark, halo=plot.raster is not None)


def _heatmap(area: _Area, raster: Raster) -> None:
    area.image(raster.pixels)
    for x, y, text, ink in raster.written:
        area.text(x, y, text, color=ink, ha="center")


def _stroke(trace: Trace) -> dict[str, Any]:
    dash = (0, [length / trace.width for length in trace.dash]) if trace.dash else "-"
    return {"color": trace.pen.light, "linewidth": trace.width, "linestyle": dash}


def _trace(area: _Area, trace: Trace) -> None:
    colour, dots = trace.pen.light, trace.line.style == "dots"
    if trace.band is not None:
        known = np.isfinite(trace.band[0] + trace.band[1])
        low, high = (np.c_[trace.x, edge][known] for edge in trace.band)
        if dots:
            area.segments(list(zip(low, high, strict=True)), color=colour, lw=1.5)
        elif known.any():
            outline = np.r_[low, high[::-1]]
            shade = Polygon(outline, color=colour, alpha=0.16, lw=0, transform=area.transform)
            area.figure.add_artist(shade)
    if not dots:
        area.line(*trace.stroke, alpha=0.3 if trace.trend else 1, **_stroke(trace))
    if trace.trend:
        area.line(*trace.trend, zorder=2.1, **_stroke(trace))
    for x, y, marker, size in (
        (trace.x[trace.dots], trace.y[trace.dots], "o", 6 if dots else 3.6),
        (trace.nonfinite, np.ones_like(trace.nonfinite), "x", 6),
        (trace.floored, np.zeros_like(trace.floored), "v", 5),
    ):
        if len(x):
            area.line(x, y, linestyle="", marker=marker, markersize=size, color=colour)


def _mark(area: _Area, mark: Pin, *, halo: bool) -> None:
    colour = (ALARM if mark.alarm else MUTED).light
    rule: dict[str, Any] = {"color": colour, "linewidth": 1.1, "linestyle": (0, (3, 3))}
    # A rule lies under the lines, or it would hide the very spike that it marks.
    rule |= {"zorder": 1.5, "gapcolor": "white" if halo else None}
    if mark.x is not None and mark.y is not None:
        for ink, width in [("white", 4.5)] * halo + [(colour, 2)]:
            area.line([mark.x], [mark.y], marker="o", markersize=15, mfc="none", mew=width, mec=ink)
    elif mark.x is not None:
        area.line([mark.x, mark.x], [0, 1], **rule)
    elif mark.y is not None:
        area.line([0, 1], [mark.y, mark.y], **rule)
    x, y, dx, dy = mark.label_at
    plate = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1.5}
    area.text(x, y, mark.label, dx, dy, color=colour, ha="left" if dx > 0 else "right", bbox=plate)
