"""A step's raw statistics, and how each merges over calls, micro-batches and ranks.

A statistic has the name of the metric that it becomes. A mean is kept as a sum, with its count
under the same name plus `/n`.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normprobe.tensors import Scalar

#: totals[statistic][site]: a float, or for `act_median` a histogram as [bin, count] pairs.
Totals = dict[str, dict[str, Any]]
Statistics = dict[str, Scalar]


def logged(name: str) -> str:
    """The statistic for a scalar of the user's, whose name must not select a merge rule."""
    return f"log:{name}:"


def _larger(a: float, b: float) -> float:
    return a if a > b or math.isnan(a) else b


def _smaller(a: float, b: float) -> float:
    return a if a < b or math.isnan(a) else b


def _in_quadrature(a: float, b: float) -> float:
    return math.sqrt(a * a + b * b)  # Unlike hypot, it keeps a NaN beside an inf.


def merge_rule(statistic: str) -> Callable[[Any, Any], Any]:
    if statistic.endswith("_max") or statistic in ("skipped", "loss_scale", "lr"):
        return _larger
    if statistic.endswith("_min") or statistic == "row_norm_median":
        return _smaller
    if statistic.endswith(("_norm", "_rms")):
        return _in_quadrature
    return operator.add


def merge_into(totals: Totals, statistic: str, pairs: Iterable[tuple[str, Any]]) -> None:
    if (known := totals.get(statistic)) is None:
        known = totals[statistic] = {}
    for site, value in pairs:
        known[site] = merge_rule(statistic)(known[site], value) if site in known else value


class Tally:
    """Values wait here, on their devices, until `fetch` brings them over in one copy each."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[list[str], list[Any]]] = defaultdict(lambda: ([], []))
        self._copies: list[tuple[list[tuple[list[Any], int]], Tensor, Any]] = []

    def add(self, site: str, statistics: Statistics) -> None:
        for statistic, value in statistics.items():
            sites, values = self._entries[statistic]
            sites.append(site)
            values.append(value)

    def add_many(self, statistic: str, sites: Sequence[str], values: Sequence[Scalar]) -> None:
        if sites:
            own_sites, own_values = self._entries[statistic]
            own_sites += sites
            own_values += values

    def absorb(self, other: "Tally") -> None:
        for statistic, (sites, values) in other._entries.items():
            self.add_many(statistic, sites, values)

    def drop(self, statistic: str) -> None:
        self._entries.pop(statistic, None)

    def drop_sites(self, statistic: str, unwanted: Container[str]) -> None:
        pairs = zip(*self._entries.pop(statistic, ([], [])), strict=True)
        for site, value in pairs:
            if site not in unwanted:
                self.add(site, {statistic: value})

    def shows_nonfinite(self) -> bool:
        """Among the values that are on the host already."""
        values = (value for _, values in self._entries.values() for value in values)
        return not math.isfinite(sum(value for value in values if type(value) is float))

    def holds_nan(self) -> bool:
        """Or an infinite loss. Unlike `shows_nonfinite`, this waits for the device."""
        for statistic in ("loss", "loss_share", logged("loss"), "act_max", "grad_norm"):
            for value in map(float, self._entries.get(statistic, ((), ()))[1]):
                if math.isnan(value) or (math.isinf(value) and "loss" in statistic):
                    return True
        return False

    def fetch(self) -> None:
        """Start copying device values to the host, without waiting for them."""
        waiting: dict[tuple[torch.device, torch.dtype], list[tuple[list[Any], int]]] = {}
        for _, values in self._entries.values():
            if set(map(type, values)) == {float}:
                continue
            for index, value in enumerate(values):
                if not isinstance(value, Tensor):
                    continue
                if value.is_cpu:
                    values[index] = _pairs(value.numpy()) if value.dim() else float(value)
                else:
                    waiting.setdefault((value.device, value.dtype), []).append((values, index))
        for (device, _), slots in waiting.items():
            flat = torch.cat([values[index].reshape(-1) for values, index in slots]).double()
            self._copies.append((slots, *copy_to_host(flat, device)))
            for values, index in slots:
                values[index] = values[index].shape

    @property
    def arrived(self) -> bool:
        return all(event.query() for _, _, event in self._copies)

    def totals(self) -> Totals:
        """The merged values. Call `fetch` first; this waits for copies still under way."""
        for slots, host, event in self._copies:
            event.synchronize()
            numbers, end = np.asarray(host), 0
            for values, index in slots:
                shape, start = values[index], end
                end += shape.numel()
                values[index] = _pairs(numbers[start:end]) if shape else float(numbers[start])
        self._copies.clear()
        totals: Totals = {}
        for statistic, (sites, values) in self._entries.items():
            totals[statistic] = dict(zip(sites, values, strict=True))
            if len(totals[statistic]) < len(sites):
                del totals[statistic]
                merge_into(totals, statistic, zip(sites, values, strict=True))
        return totals


def _pairs(histogram: NDArray[np.float64]) -> list[list[float]]:
    """Most bins are empty. Two such lists merge by being joined."""
    bins = np.flatnonzero(histogram)
    return list(np.column_stack([bins, histogram[bins]]).tolist())


def copy_to_host(flat: Tensor, device: torch.device) -> tuple[Tensor, Any]:
    """The copy, in pinned memory, and the event that marks its arrival."""
    host = flat.to("cpu", non_blocking=True)
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return host, event
