"""Places a panel's marks, with each label clear of the lines and of the other labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from normprobe.report.chart import Mark
from normprobe.report.scale import Floats, Scale, floats

# In pixels: a narrow panel, where labels are likeliest to collide, and one letter.
_PANEL, _LETTER = np.array([260, 216]), np.array([6.6, 16])
_LIFTS = (13, -13, 0, 30, -30, 47, -47)


@dataclass(frozen=True)
class Pin:
    """A mark as drawn. Its label starts at (x, y), moved right and up by so many pixels."""

    label: str
    x: float | None
    y: float | None
    alarm: bool
    label_at: tuple[float, float, float, float]

    @property
    def box(self) -> tuple[Floats, Floats]:
        """The label's centre, and half its size."""
        half = _LETTER * (len(self.label), 1) / 2
        x, y, right, up = self.label_at
        return _PANEL * (x, y) + (right + np.sign(right) * half[0], up), half


def placed(
    marks: Sequence[Mark], x: Scale, y: Scale, lines: Sequence[tuple[Floats, Floats]]
) -> list[Pin]:
    if not marks:
        return []
    ink = np.concatenate([np.empty((0, 2)), *(_along(*line) for line in lines if len(line[0]))])
    pins: list[Pin] = []
    for mark in marks:
        across, up = _fraction(x, mark.x), _fraction(y, mark.y)
        side = -1 if across is None or across > 0.55 else 1
        options: list[tuple[float, float, float, float]]
        if across is not None and up is not None:
            options = [(across, up, 13 * way, lift) for way in (side, -side) for lift in _LIFTS]
        elif across is not None:
            options = [(across, 1, 6 * side, -14 - 16 * sum(pin.y is None for pin in pins))]
        elif up is not None:
            options = [(end, up, 4 - 8 * end, lift) for end in (1, 0) for lift in (10, -10)]
        else:
            continue
        candidates = [Pin(mark.label, across, up, mark.alarm, option) for option in options]
        pins.append(min(candidates, key=lambda pin: _clashes(pin, pins, ink)))
    return pins


def _fraction(scale: Scale, value: float | None) -> float | None:
    fraction = np.nan if value is None else float(scale(value))
    return float(np.clip(fraction, 0, 1)) if np.isfinite(fraction) else None


def _along(x: Floats, y: Floats) -> Floats:
    """Points on a line, in pixels, close enough that no label fits between two."""
    between = np.linspace(0, len(x) - 1, max(4 * len(x), 200))
    points = np.column_stack([np.interp(between, np.arange(len(x)), v) for v in (x, y)])
    return floats(points * _PANEL)


def _clashes(pin: Pin, others: Sequence[Pin], ink: Floats) -> tuple[bool, int, int]:
    """Worst first: leaving the panel, covering a label, covering a line."""
    centre, half = pin.box
    outside = bool((np.abs(centre - _PANEL / 2) + half > _PANEL / 2 + 4).any())
    labels = sum(bool((np.abs(centre - o.box[0]) < half + o.box[1]).all()) for o in others)
    return outside, labels, int((np.abs(ink - centre) < half).all(axis=1).sum())
