"""Chart panels that show a reading's median and range over seeds."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from normprobe.report import theme
from normprobe.report.chart import Axis, Line, Lines, Mark
from normprobe.studies.readings import VANISHING
from normprobe.studies.study import Data, Floats

BLOCK = Axis("block", "count")
STEP = Axis("step", "count")
DEPTH = Axis("blocks in the stack", "log")
GRADIENT = Axis("gradient norm of the second FFN matrix", "log")
RATIO = Axis("gradient, first block / last block", "log")
STREAM = Axis("stream RMS", "log")
GAIN = Axis("nats gained over token frequencies", include=[0])
VANISHING_MARK = Mark("vanishing", y=VANISHING)


def pick(data: Data, name: str, arms: Sequence[str] = ()) -> dict[str, Floats]:
    """One reading of these arms; by default, of all that have it."""
    return {arm: data[arm][name] for arm in arms or data if name in data[arm]}


def band(label: str, x: ArrayLike, values: Floats, pen: theme.Pen | None = None) -> Line:
    return Line(label, x, np.median(values, 0), pen, values.min(0), values.max(0))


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
