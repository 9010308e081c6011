"""Colours, and how numbers are written. The page and the PNGs share them."""

import math
from dataclasses import dataclass, replace

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_hex

from normprobe.diagnosis.words import count as count


@dataclass(frozen=True)
class Pen:
    """A colour for a light and for a dark background, and a dash pattern in pixels."""

    light: str
    dark: str
    dash: tuple[float, ...] = ()

    @property
    def css(self) -> str:
        return f"light-dark({self.light},{self.dark})"

    @property
    def dashed(self) -> "Pen":
        return replace(self, dash=(5, 4))


INK = Pen("#1b2130", "#e8ebf2")
MUTED = Pen("#667085", "#98a2b5")
FAINT = Pen("#aab2c2", "#5b667a")
GRID = Pen("#e8ebf0", "#272e3c")
ALARM = Pen("#d11a4b", "#ff6b8b")

# After Okabe and Ito's and Paul Tol's palettes, which stay apart under colour blindness.
_SERIES = (
    Pen("#0b6fc2", "#5fb2f5"),
    Pen("#dd6a00", "#ffa04d"),
    Pen("#00916b", "#3fd0a4"),
    Pen("#b8509a", "#eb94d0"),
    Pen("#40309c", "#a79cff"),
    Pen("#a38b00", "#e6d34e"),
    Pen("#45b0e0", "#b5e8ff"),
    Pen("#7d2546", "#c9677f"),
    Pen("#3d6b1c", "#94b85f"),
    Pen("#4a5160", "#c3c9d6"),
)
#: For the one line of a panel.
SINGLE = _SERIES[0]
_DASHES = ((), (7, 3), (1.5, 3.5), (8, 3, 1.5, 3))
_DEPTH = (
    LinearSegmentedColormap.from_list("light", ["#e8a317", "#3ba778", "#2378b5", "#3b2585"]),
    LinearSegmentedColormap.from_list("dark", ["#ffd75e", "#55c793", "#4a9fe0", "#9a7cf0"]),
)

HEAT = colormaps["viridis"]
#: Heatmap cells that hold a NaN or inf are striped, since no one colour stands out to every eye.
NONFINITE = ("#ff3d6e", "#ffd0dc")
#: Cells that hold a 0, for which a log scale has no colour.
ZERO = "#000000"


def series(index: int) -> Pen:
    """The pen of the index-th run or variant. After ten colours, dashes tell them apart."""
    lap, colour = divmod(index, len(_SERIES))
    return replace(_SERIES[colour], dash=_DASHES[lap % len(_DASHES)])


def ramp(index: int, amount: int) -> Pen:
    """The pen of one of `amount` ordered things, such as blocks, depths or learning rates."""
    light, dark = (to_hex(colours(index / max(amount - 1, 1))) for colours in _DEPTH)
    return Pen(light, dark)


def number(value: float, digits: int = 3) -> str:
    """0.0123, 4,560, 1.2e-7, NaN."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0 or 1e-3 <= abs(value) < 1e6:
        if abs(value) >= min(10**digits, 1000):
            return f"{value:,.0f}"
        return np.format_float_positional(value, digits, fractional=False, trim="-")
    return scientific(value, digits)


def scientific(value: float, digits: int = 3) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def ratio(value: float) -> str:
    """2.6×, or 1/940 when it is small."""
    return f"1/{number(1 / value)}" if 0 < value < 0.1 else f"{number(value)}×"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """Control characters spelled out, so that a name can neither drive a terminal nor wrap."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def shorten(text: str, width: int) -> str:
    """At most `width` characters. Names differ at both ends, so the middle goes."""
    head = (width - 1) // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"
