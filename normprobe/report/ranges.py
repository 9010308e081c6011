"""Chooses the range of each panel's y axis or colour scale, at each position of the step picker."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from normprobe.report.chart import Axis, Chart, Heatmap, Line, Lines
from normprobe.report.scale import Floats, Scale, floats

#: The share of a panel's height that is added for each label along its top.
_LABEL_ROOM = 0.1
#: The axis holds still for steps that stretch it no more than this, so that they can be compared.
#: It moves for the others, or one blow-up would flatten every other step.
_MOST_STRETCH = 2.0


class Scales(NamedTuple):
    shown: Scale
    frames: list[Scale]


def value_scales(chart: Chart) -> list[Scales]:
    keys = [
        (_axis(panel).label, _axis(panel).scale, type(panel)) if chart.shared else index
        for index, panel in enumerate(chart.panels)
    ]
    groups: dict[object, list[Lines | Heatmap]] = defaultdict(list)
    for key, panel in zip(keys, chart.panels, strict=True):
        groups[key].append(panel)
    scales = {key: _shared_by(panels) for key, panels in groups.items()}
    return [scales[key] for key in keys]


def ends(values: Floats) -> Floats:
    """The least, the least positive and the greatest finite value, which settle any scale."""
    finite = np.isfinite(values)
    least = [values.min(where=where, initial=np.inf) for where in (finite, values > 0)]
    return np.array([*least, values.max(where=finite, initial=-np.inf)])


def _axis(panel: Lines | Heatmap) -> Axis:
    return panel.y if isinstance(panel, Lines) else panel.colour


def _shared_by(group: Sequence[Lines | Heatmap]) -> Scales:
    axis = _axis(group[0])
    if cells := [ends(floats(panel.values)) for panel in group if isinstance(panel, Heatmap)]:
        return Scales(Scale.fit(axis, cells), [])
    panels = [panel for panel in group if isinstance(panel, Lines)]
    rules = max(sum(mark.y is None for mark in panel.marks) for panel in panels)

    def fit(*data: Floats) -> Scale:
        return Scale.fit(axis, data, pad=0.07).with_headroom(rules * _LABEL_ROOM)

    marked = floats([mark.y for panel in panels for mark in panel.marks if mark.y is not None])
    shown = marked, _reach(line for panel in panels for line in panel.lines)
    frames = [
        _reach(line for frame in step for line in frame)
        for step in zip(*(panel.frames for panel in panels if panel.frames), strict=True)
    ]
    limit = _MOST_STRETCH * fit(*shown).span
    near = [frame for frame in frames if fit(*shown, frame).span <= limit]
    steady = ends(np.concatenate([*shown, *near]))
    return Scales(fit(steady), [fit(steady, frame) for frame in frames])


def _reach(lines: Iterable[Line]) -> Floats:
    parts = [part for line in lines for part in (line.y, line.low, line.high) if part is not None]
    return ends(np.concatenate([np.empty(0), *map(floats, parts)]))
