"""Maps an axis's values to the fraction of its length at which they lie, and picks its ticks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from normprobe.report.chart import Axis
from normprobe.report.theme import number, scientific, shorten

Floats = NDArray[np.float64]
Tick = tuple[float, str]

_MOST_TICKS, _LONGEST_NAME = 6, 22
# Leaves room to pad a range and to subtract its ends.
_HUGE = 1e300


def floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


@dataclass(frozen=True)
class Scale:
    axis: Axis
    kind: str
    #: The ends, after `_warp`.
    low: float
    high: float
    #: On a "log-count" axis, the value below which it turns linear.
    unit: float = 1.0

    @classmethod
    def fit(cls, axis: Axis, data: Iterable[ArrayLike], pad: float = 0.0) -> "Scale":
        if axis.names:
            return cls.cells(axis, len(axis.names))
        values = np.concatenate([floats(part).ravel() for part in [axis.include, *data]])
        values = values[np.isfinite(values)].clip(-_HUGE, _HUGE)
        positive = values[values > 0]
        kind = "linear" if axis.scale == "log" and not len(positive) else axis.scale
        unit = positive.min() if len(positive) else 1.0
        warped = _warp(kind, positive if kind == "log" else values, unit)
        low, high = (warped.min(), warped.max()) if len(warped) else (0.0, 1.0)
        if kind != axis.scale and low == high == 0:
            high = 1.0  # A norm that is 0 throughout has no use for negative ticks.
        # Without a least span, rounding noise around a constant would fill the panel.
        spans = {"log": math.log10(axis.least_span), "linear": abs(high) * 0.02 or 1e-300}
        least = spans.get(kind, 0.3)
        if low == high and kind != "log":
            least = abs(high) * 0.2 or 1.0 if kind == "linear" else 1.0
        margin = max(least - (high - low), 0) / 2 + (high - low) * pad
        return cls(axis, kind, float(low - margin), float(high + margin), float(unit))

    @classmethod
    def cells(cls, axis: Axis, count: int) -> "Scale":
        """Equal room for each of 0 to `count` - 1."""
        return cls(axis, "count", -0.5, count - 0.5)

    def __call__(self, values: ArrayLike) -> Floats:
        """Fractions from 0 to 1; not finite where the axis has no place for the value."""
        return (_warp(self.kind, floats(values), self.unit) - self.low) / self.span

    def value(self, fraction: float) -> float:
        warped = self.low + fraction * self.span
        if self.kind == "log":
            return float(10 ** min(warped, 308))
        return self.unit * (10**warped - 1) if self.kind == "log-count" else warped

    def label(self, value: float) -> str:
        if self.axis.names:
            return self.axis.names[round(value)]
        return f"{value:,.0f}" if self.kind.endswith("count") else number(value, 4)

    def ticks(self, most_names: int = 14) -> list[Tick]:
        if names := self.axis.names:
            stride = math.ceil(len(names) / most_names)
            return [
                (float(self(i)), shorten(names[i], _LONGEST_NAME))
                for i in range(0, len(names), stride)
            ]
        values = [v for v in self._round_values() if -1e-9 <= self(v) <= 1 + 1e-9]
        if self.kind.endswith("count"):
            return [(float(self(v)), _whole(v, values)) for v in values]
        return list(zip(self(values).tolist(), _alike(values), strict=True))

    @property
    def title(self) -> str:
        if not self.kind.startswith("log"):
            return self.axis.label
        return f"{self.axis.label} (log)" if self.axis.label else "log scale"

    @property
    def span(self) -> float:
        return self.high - self.low

    def with_headroom(self, share: float) -> "Scale":
        """Longer at the top, by this share of its length."""
        return replace(self, high=self.high + self.span * share)

    def _round_values(self) -> list[float]:
        low, high = self.value(0), self.value(1)
        if self.kind == "log-count":
            return [0, *_logarithmic(self.unit, high, multiples=[(1,), (1, 3)])]
        if self.kind == "log" and high > 6 * low:
            return _logarithmic(max(low, 1e-320), high, multiples=[(1,), (1, 3), (1, 2, 5)])
        whole = self.kind == "count"
        locator = MaxNLocator(_MOST_TICKS, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1)
        return [float(v) + 0.0 for v in locator.tick_values(low, high)]


def _warp(kind: str, values: Floats, unit: float) -> Floats:
    with np.errstate(all="ignore"):
        if kind == "log":
            return np.log10(values)
        return np.log10(1 + values / unit) if kind == "log-count" else values


def _logarithmic(low: float, high: float, multiples: list[tuple[int, ...]]) -> list[float]:
    """Powers of ten, with the first set of `multiples` of them that gives three ticks."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(max(high, low)))
    stride = max(1, math.ceil((last - first - 1) / _MOST_TICKS))
    for factors in multiples:
        powers = [power for power in range(first, last + 1) if power % stride == 0]
        values = [float(f"{factor}e{power}") for power in powers for factor in factors]
        values = [value for value in values if low <= value <= high]
        if len(values) >= 3:
            break
    return values


def _alike(values: list[float]) -> list[str]:
    """The ticks of one axis share a notation."""
    if not all(value == 0 or 1e-4 <= abs(value) < 1e6 for value in values):
        return [f"{value:g}" if value in (0, 1) else scientific(value, 5) for value in values]
    return [f"{value:,.6g}" for value in values]


def _whole(value: float, among: list[float]) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size and max(among) >= 5 * size and value % (size / 10) == 0:
            return f"{value / size:g}{suffix}"
    return f"{value:,.0f}"
