"""Makes long series small enough to draw, without losing a spike or a NaN."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from normprobe.report.scale import Floats


def bin_starts(fractions: Floats, bins: int) -> NDArray[np.intp]:
    """Where each of up to `bins` equally wide stretches of an axis begins."""
    if len(fractions) <= bins:
        return np.arange(len(fractions))
    return np.unique(np.minimum(fractions * bins, bins - 1).astype(np.intp), return_index=True)[1]


def extremes(fractions: Floats, values: Floats, points: int) -> NDArray[np.intp]:
    """Indices of both ends, and of each bin's lowest, highest and first non-finite value."""
    if len(values) <= points:
        return np.arange(len(values))
    starts = bin_starts(fractions, points // 2)
    bins = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
    finite = np.where(np.isfinite(values), values, np.nan)
    wanted = [finite == pick.reduceat(finite, starts)[bins] for pick in (np.fmin, np.fmax)]
    kept = [np.array([0, len(values) - 1])]
    for mask in [*wanted, np.isnan(finite)]:
        found = np.flatnonzero(mask)
        kept.append(found[np.diff(bins[found], prepend=-1) > 0])
    return np.unique(np.concatenate(kept))


def medians(fractions: Floats, values: Floats, bins: int) -> tuple[Floats, Floats]:
    """Each bin's middle, and the median of its finite values: NaN where it has none."""
    starts = bin_starts(fractions, bins)
    stops = np.r_[starts[1:], len(values)]
    parts = (part[np.isfinite(part)] for part in np.split(values, starts[1:]))
    found = [np.sort(part)[len(part) // 2] if len(part) else np.nan for part in parts]
    return (fractions[starts] + fractions[stops - 1]) / 2, np.array(found)


def pooled(
    values: Floats, present: NDArray[np.bool_], starts: NDArray[np.intp], *, largest: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    """The extreme of each bin of rows. A measured NaN or inf wins over any number."""
    sign = 1 if largest else -1
    cells = []
    for start, stop in pairwise([*starts, len(values)]):
        part = values[start:stop]
        rank = np.where(np.isfinite(part), sign * part, np.inf)
        rows = np.where(present[start:stop], rank, -np.inf).argmax(axis=0)
        cells.append(part[rows, np.arange(part.shape[1])])
    return np.array(cells), np.logical_or.reduceat(present, starts)
