"""Robust summaries over steps, of matrices in which NaN marks a gap."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Steps = NDArray[np.int64]
_Item = TypeVar("_Item")


def batches(sites: list[_Item], size: int = 64) -> Iterator[list[_Item]]:
    """A few sites at a time, which bounds the memory of a rule that reads every step."""
    return (sites[start : start + size] for start in range(0, len(sites), size))


def median(values: Floats, axis: int = 0) -> Floats:
    """Like `np.nanmedian`, but many times faster on short axes, and silent where all is NaN."""
    ordered = np.sort(values, axis=axis)
    known = np.sum(~np.isnan(ordered), axis=axis, keepdims=True)
    low = np.take_along_axis(ordered, np.maximum(known - 1, 0) // 2, axis)
    high = np.take_along_axis(ordered, known // 2, axis)
    return np.squeeze(low / 2 + high / 2, axis)


def window_size(steps: int, most: int) -> int:
    """Short runs get shorter windows, so that their end can be told from their start."""
    return min(max(steps // 4, 1), most)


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
