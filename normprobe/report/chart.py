"""What a figure shows, as data. `plot` lays it out once for both the page and the PNG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from normprobe.report.theme import Pen

#: A "guide" is a fit or a theory, dashed. A "thin" line is one of many. A "noisy" one is drawn
#: with its running median where it is long.
Style = Literal["line", "noisy", "thin", "dots", "guide"]


@dataclass(frozen=True)
class Axis:
    """A "count" axis has whole-number ticks. "log-count" is logarithmic and has room for 0.

    With `names`, the axis is categorical and the values along it are 0, 1, 2, ...
    A "log" axis with nothing positive on it is drawn as linear.
    """

    label: str = ""
    scale: Literal["linear", "log", "count", "log-count"] = "linear"
    names: Sequence[str] = ()
    #: Values that the axis must reach, whatever the data.
    include: Sequence[float] = ()
    #: A log axis spans at least this factor, so that a slight change does not look steep.
    least_span: float = 1.02


@dataclass(frozen=True)
class Line:
    """`y` against ascending `x`, with a band from `low` to `high` (whiskers, for "dots").

    NaN and inf are data and get a mark, so leave out the points that were not measured.
    With no `pen`, the lines of a chart that share a label share a colour.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    pen: Pen | None = None
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    style: Style = "line"
    in_legend: bool = True
    #: Where `x` is a relative depth from 0 to 1: the number of the last block.
    last_block: int | None = None
    #: The line breaks between points further apart than this, where one was not measured.
    longest_join: float = math.inf


@dataclass(frozen=True)
class Mark:
    """A rule at `x` or at `y`, or a ring where both are given."""

    label: str
    x: float | None = None
    y: float | None = None
    alarm: bool = False


@dataclass(frozen=True)
class Lines:
    """A panel of lines."""

    title: str
    lines: Sequence[Line]
    x: Axis
    y: Axis
    marks: Sequence[Mark] = ()
    #: For each of the chart's `steps`, the lines that take the place of the last ones in `lines`.
    frames: Sequence[Sequence[Line]] = ()


@dataclass(frozen=True)
class Heatmap:
    """A panel of cells: `values[i, j]` lies at `columns[i]` along x, and in row j from below."""

    title: str
    columns: ArrayLike
    values: ArrayLike
    x: Axis
    y: Axis
    colour: Axis
    #: False where nothing was measured.
    present: ArrayLike | None = None
    marks: Sequence[Mark] = ()
    #: What a cell shows when several columns share it.
    keep: Literal["largest", "smallest"] = "largest"


@dataclass(frozen=True)
class Chart:
    """One figure, saved as `figures/<name>.png`. Its panels wrap to the width of the page."""

    name: str
    title: str
    panels: Sequence[Lines | Heatmap]
    caption: str = ""
    #: Panels with the same y or colour axis get the same range.
    shared: bool = True
    #: The positions of the step picker, and the one that is drawn.
    steps: Sequence[int] = ()
    step: int | None = None
    #: For panels that show different things: each has a legend of its own.
    legend_per_panel: bool = False
