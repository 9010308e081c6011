"""What a study file declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from normprobe.report.chart import Chart
from normprobe.studies.trial import Trial

Floats = NDArray[np.float64]
#: What one arm measured at one seed, by name.
Readings = Mapping[str, ArrayLike]
#: `data[arm][name]` holds that reading for all seeds, which are its first axis.
Data = Mapping[str, Mapping[str, Floats]]


class CannotMeasureError(Exception):
    """Raised by an arm that lacks something outside normprobe. Its study is skipped."""


@dataclass(frozen=True)
class Criterion:
    """A number for each seed, and its bounds. It holds if most seeds lie within them."""

    text: str
    value: Callable[[Data], Floats]
    above: float | None = None
    below: float | None = None
    #: A control checks the baseline or the set-up. Controls alone reproduce nothing.
    control: bool = False


@dataclass(frozen=True)
class Study:
    id: str
    #: What the source says, in one sentence.
    claim: str
    source: str
    #: What is run, each once for every seed.
    arms: Mapping[str, Callable[[Trial], Readings]]
    criteria: Sequence[Criterion]
    #: States the result without judging it. `{0}` is the median of the first criterion, and so on.
    measured: str
    #: The first is the study's main figure.
    charts: Callable[[Data], Sequence[Chart]]
    setting: str
    #: How the setting differs from the source's, and what is out of reach.
    differences: Sequence[str]
    seeds: int = 3
    #: Arms, besides the first, whose first run is stored.
    also_stored: Sequence[str] = ()
