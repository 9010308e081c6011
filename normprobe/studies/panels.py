"""Chart panels that show a reading's median and range over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from normprobe.report import theme
from normprobe.report.chart import Axis, Chart, Heatmap, Line, Lines, Mark
from normprobe.studies.readings import VANISHING
from normprobe.studies.study import Data, Floats

BLOCK = Axis("block", "count")
STEP = Axis("step", "count")
DEPTH = Axis("blocks in the stack", "log")
GRADIENT = Axis("gradient norm, 2nd FFN matrix", "log")
RATIO = Axis("gradient, first / last block", "log")
STREAM = Axis("stream RMS", "log")
GAIN = Axis("gain, nats a token", include=[0])
ABOUT_GAIN = (
    "Gain is how far the held-out loss lies below that of token frequencies alone. Higher is "
    "better, and a collapsed model has about 0."
)
VANISHING_MARK = Mark("vanishing below 1/30", y=VANISHING)
_BASELINES = ("Post-LN", "Pre-LN")


def pick(data: Data, name: str, arms: Sequence[str] = ()) -> dict[str, Floats]:
    """One reading of these arms; by default, of all that have it."""
    return {arm: data[arm][name] for arm in arms or data if name in data[arm]}


def typical(values: Floats) -> str:
    """The median over seeds, for a caption."""
    return theme.number(float(np.median(values)), 2)


def extent(values: Floats) -> str:
    return f"{theme.number(values.min(), 2)} to {theme.number(values.max(), 2)}"


def coloured(charts: Sequence[Chart]) -> list[Chart]:
    """A label keeps its colour through a study, and the two baselines through all studies."""
    labels = [line.label for chart in charts for panel in chart.panels for line in _lines(panel)]
    baselines = _BASELINES if set(labels) & set(_BASELINES) else ()
    order = list(dict.fromkeys([*baselines, *labels]))

    def painted(panel: Lines | Heatmap) -> Lines | Heatmap:
        if isinstance(panel, Heatmap):
            return panel
        lines = [
            line if line.pen else replace(line, pen=theme.series(order.index(line.label)))
            for line in panel.lines
        ]
        return replace(panel, lines=lines)

    return [replace(chart, panels=[painted(panel) for panel in chart.panels]) for chart in charts]


def _lines(panel: Lines | Heatmap) -> list[Line]:
    return [line for line in panel.lines if line.pen is None] if isinstance(panel, Lines) else []


def band(label: str, x: ArrayLike, values: Floats) -> Line:
    return Line(label, x, np.median(values, 0), None, values.min(0), values.max(0))


def guide(label: str, x: ArrayLike, y: ArrayLike) -> Line:
    return Line(label, x, y, theme.MUTED, style="guide")


def along(
    title: str,
    series: Mapping[str, Floats],
    y: Axis,
    x: Axis = BLOCK,
    at: Floats | None = None,
    *,
    guides: Sequence[Line] = (),
    marks: Sequence[Mark] = (),
) -> Lines:
    """A band for each series, over blocks or over the reading `at`, which all seeds share."""
    bands = [
        band(label, np.arange(values.shape[1]) if at is None else at[0], values)
        for label, values in series.items()
    ]
    return Lines(title, [*bands, *guides], x, y, marks)


def dots(title: str, series: Mapping[str, Floats], y: Axis, marks: Sequence[Mark] = ()) -> Lines:
    """A dot with whiskers for each series, which holds one number a seed."""
    lines = [
        Line(label, [i], [np.median(v)], None, [v.min()], [v.max()], "dots", in_legend=False)
        for i, (label, v) in enumerate(series.items())
    ]
    return Lines(title, lines, Axis(names=list(series)), y, marks)
