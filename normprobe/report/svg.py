"""What the page's template needs to draw a plot: path data, images, and the values for hover."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.image import imsave

from normprobe.report import theme
from normprobe.report.plot import Plot, Raster, Trace
from normprobe.report.scale import Floats

#: Paths use whole coordinates in a square of this side, which is stretched over the panel.
SIDE = 2000
HEAT_GRADIENT = ",".join(to_hex(theme.HEAT(at)) for at in np.linspace(0, 1, 9))


def _points(x: Floats, y: Floats) -> list[str]:
    across, down = np.rint(x * SIDE).tolist(), np.rint((1 - y) * SIDE).tolist()
    return [f"{a:.0f} {d:.0f}" for a, d in zip(across, down, strict=True)]


def _polyline(x: Floats, y: Floats) -> str:
    """It breaks where `y` is not finite."""
    drawn = np.isfinite(y)
    joined = np.r_[False, drawn[:-1]][drawn] if len(y) else drawn
    points = _points(x[drawn], y[drawn])
    return "".join((" " if j else "M") + point for j, point in zip(joined, points, strict=True))


def paths(trace: Trace) -> dict[str, str]:
    """The trace's parts by their CSS class."""
    dots = _points(trace.x[trace.dots], trace.y[trace.dots])
    parts = {}
    if trace.band is not None:
        known = np.isfinite(trace.band[0] + trace.band[1])
        low, high = (_points(trace.x[known], edge[known]) for edge in trace.band)
        if trace.line.style == "dots":
            parts["whiskers"] = "".join(f"M{a} {b}" for a, b in zip(low, high, strict=True))
        elif low:
            parts["band"] = f"M{' '.join(low + high[::-1])}z"
    line = "" if trace.line.style == "dots" else _polyline(*trace.stroke)
    if trace.trend:
        parts["extremes"], line = line, _polyline(*trace.trend)
    parts["stroke"] = line
    # A round cap on a segment of no length is a dot that stretching cannot distort.
    parts["dots"] = "".join(f"M{point}h.01" for point in dots)
    return parts


def signs(trace: Trace) -> list[tuple[float, int, str]]:
    """(percent across, percent down, sign) for values off the scale."""
    return [
        (across, down, sign)
        for x, down, sign in ((trace.nonfinite, 0, "×"), (trace.floored, 100, "▾"))
        for across in (x * 100).round(2).tolist()
    ]


def image_uri(raster: Raster) -> str:
    file = io.BytesIO()
    imsave(file, raster.pixels, format="png", origin="upper", metadata={"Software": "normprobe"})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def hover_data(plot: Plot) -> dict[str, Any]:
    """Values travel as text, as JSON has no NaN. An empty one was not measured."""
    data: dict[str, Any] = {"x": plot.x.axis.label, "y": plot.y.axis.label}
    if (raster := plot.raster) is not None:
        label = plot.x.label
        return data | {
            "value": raster.colour.axis.label,
            "edges": raster.edges.round(4).tolist(),
            "columns": [label(a) if a == b else f"{label(a)}–{label(b)}" for a, b in raster.spans],
            "rows": [plot.y.label(row) for row in range(raster.values.shape[1])],
            "cells": [
                " ".join(f"{v:.4g}" if known else "" for v, known in zip(*column, strict=True))
                for column in zip(raster.values.tolist(), raster.present.tolist(), strict=True)
            ],
        }
    return data | {
        "names": list(plot.x.axis.names),
        "whole": plot.x.kind.endswith("count"),
        "traces": [_trace_data(trace) for trace in plot.traces],
        "ticks": _ticks(plot) if plot.frames else None,
        "frames": [
            {
                "ticks": None if frame.y == plot.y else _ticks(frame),
                "traces": [
                    _trace_data(trace) | {"paths": paths(trace), "signs": signs(trace)}
                    for trace in frame.traces
                ],
            }
            for frame in plot.frames
        ],
    }


def _ticks(plot: Plot) -> list[tuple[str, str]]:
    return [(f"{1 - at:.2%}", text) for at, text in plot.y.ticks()]


def _trace_data(trace: Trace) -> dict[str, Any]:
    heights = np.nan_to_num(trace.y, nan=1.0) * ~(np.isnan(trace.y) & np.isfinite(trace.values))
    last = trace.line.last_block
    return {
        "label": trace.line.label,
        "blocks": last and np.rint(trace.at * last).astype(int).tolist(),
        "points": " ".join(_points(trace.x, heights)),
        "at": " ".join(f"{value:.{4 if last else 12}g}" for value in trace.at.tolist()),
        "values": " ".join(f"{value:.4g}" for value in trace.values.tolist()),
    }
