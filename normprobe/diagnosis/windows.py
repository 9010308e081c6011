"""Robust summaries over steps, of matrices in which NaN marks a gap."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Steps = NDArray[np.int64]


def median(values: Floats, axis: int = 0) -> Floats:
    """Like `np.nanmedian`, but many times faster on short axes, and silent where all is NaN."""
    ordered = np.sort(values, axis=axis)
    known = np.sum(~np.isnan(ordered), axis=axis, keepdims=True)
    low = np.take_along_axis(ordered, np.maximum(known - 1, 0) // 2, axis)
    high = np.take_along_axis(ordered, known // 2, axis)
    return np.squeeze(low / 2 + high / 2, axis)


def window_medians(values: Floats, size: int) -> Floats:
    """The median of each `size` rows. Rows left over at the end join the last window."""
    whole = max(len(values) // size - 1, 0)
    body = values[: whole * size].reshape(whole, size, *values.shape[1:])
    return np.concatenate([median(body, axis=1), median(values[whole * size :])[np.newaxis]])


def final_streak(flags: Flags) -> NDArray[np.intp]:
    """For each column, how many rows at the end are true."""
    return np.where(flags.all(axis=0), len(flags), np.argmin(flags[::-1], axis=0))


def log_of_positive(values: Floats) -> Floats:
    """Natural logarithms, with gaps in place of zeros and non-finite values."""
    usable = (values > 0) & (values < np.inf)
    return np.log(values, out=np.full(values.shape, np.nan), where=usable)
