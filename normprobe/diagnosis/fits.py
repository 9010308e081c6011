"""Growth laws fitted to a norm over time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from normprobe.diagnosis.windows import Floats
from normprobe.errors import NormProbeError

Law = Literal["sqrt", "linear", "power"]
#: The power law has three parameters, and its intervals need points to spare.
FEWEST_POINTS = 5
_EXPONENTS = (0.05, 6.0)
_TERMS = {"sqrt": "√t", "linear": "t", "power": "t^p"}


@dataclass(frozen=True)
class Fit:
    """norm = offset + scale · step^exponent. Margins are half-widths of 95% intervals."""

    law: Law
    offset: float
    scale: float
    exponent: float
    scale_margin: float
    #: 0 where the law fixes the exponent.
    exponent_margin: float
    r_squared: float

    def predict(self, steps: ArrayLike) -> Floats:
        return self.offset + self.scale * np.asarray(steps, dtype=np.float64) ** self.exponent

    @property
    def at_bound(self) -> bool:
        """Whether the exponent ran into the end of its range. Its intervals then mean nothing."""
        return not _EXPONENTS[0] * 1.001 < self.exponent < _EXPONENTS[1] / 1.001

    def describe(self) -> str:
        if self.at_bound:
            shape = "levels off: p ≤" if self.exponent < 1 else "turns late and sharply: p ≥"
            return f"a norm that {shape} {self.exponent:.2g} (R² = {self.r_squared:.3f})"
        terms = [f"a = {self.scale:.3g} ± {self.scale_margin:.2g}"]
        if self.law == "power":
            terms.append(f"p = {self.exponent:.2f} ± {self.exponent_margin:.2g}")
        formula = f"{self.offset:.4g} + a·{_TERMS[self.law]}"
        return f"{formula}, {', '.join(terms)} (R² = {self.r_squared:.3f})"


def fit_growth(steps: ArrayLike, norms: ArrayLike) -> list[Fit]:
    """Least-squares fits of a square root, a line and a power law, best first.

    The power law contains the other two, so they are ranked by BIC and not by R². Empty with
    fewer than five finite points, or for a norm that never changes.
    """
    time, norm = np.asarray(steps, dtype=np.float64), np.asarray(norms, dtype=np.float64)
    if time.ndim != 1 or time.shape != norm.shape:
        raise NormProbeError(f"Need one norm for each step, got {norm.shape} for {time.shape}.")
    usable = np.isfinite(norm) & (time >= 0)
    time, norm = time[usable], norm[usable]
    if len(np.unique(time)) < FEWEST_POINTS or np.ptp(norm) == 0:
        return []
    laws: dict[Law, float] = {"sqrt": 0.5, "linear": 1.0, "power": _best_exponent(time, norm)}
    fits = [_fit(law, exponent, time, norm) for law, exponent in laws.items()]

    def bic(fit: Fit) -> float:
        # Norms are stored in float32, so smaller residuals tell nothing.
        misfit = max(1 - fit.r_squared, 1e-10)
        return float(len(time) * np.log(misfit) + (fit.law == "power") * np.log(len(time)))

    return sorted(fits, key=bic)


def _best_exponent(time: Floats, norm: Floats) -> float:
    """Given the exponent the fit is linear, so a grid that zooms in needs no starting guess."""
    centred = (norm - norm.mean()) / np.ptp(norm)
    low, high = _EXPONENTS
    for _ in range(7):
        grid = np.geomspace(low, high, 17)
        terms = (time / time.max()) ** grid[:, np.newaxis]
        terms -= terms.mean(axis=1, keepdims=True)
        best = int(np.argmax((terms @ centred) ** 2 / (terms**2).sum(axis=1)))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    return float(grid[best])


def _fit(law: Law, exponent: float, time: Floats, norm: Floats) -> Fit:
    from scipy.special import stdtrit  # Slow to import, and most runs never need it.

    # In units of the last step and the largest norm, so that nothing overflows.
    end, unit = time.max(), np.abs(norm).max()
    term, target = (time / end) ** exponent, norm / unit
    columns = [np.ones_like(term), term]
    offset, rise = np.linalg.lstsq(np.column_stack(columns), target)[0]
    residuals = target - offset - rise * term
    if law == "power":
        columns.append(rise * term * np.log(np.where(time > 0, time / end, 1)))
    freedom = max(_independent_points(residuals) - len(columns), 1)
    # Each row tells how one parameter answers to the data.
    response = np.linalg.pinv(np.column_stack(columns))
    if law == "power":
        response[1] -= rise * np.log(end) * response[2]
    spread = stdtrit(freedom, 0.975) * np.sqrt(residuals @ residuals / freedom)
    margins = spread * np.linalg.norm(response, axis=1)
    return Fit(
        law,
        offset=float(offset * unit),
        scale=float(rise * unit / end**exponent),
        exponent=exponent,
        scale_margin=float(margins[1] * unit / end**exponent),
        exponent_margin=float(margins[2]) if law == "power" else 0.0,
        r_squared=float(1 - residuals.var() / target.var()),
    )


def _independent_points(residuals: Floats) -> float:
    """A norm drifts smoothly, so neighbouring residuals repeat one another (AR(1) correction)."""
    power = residuals @ residuals
    correlation = max(float(residuals[1:] @ residuals[:-1] / power), 0) if power > 0 else 0
    return float(len(residuals) * (1 - correlation) / (1 + correlation))
