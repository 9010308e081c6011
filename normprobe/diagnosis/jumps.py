"""Steps at which a norm jumps far above the steps before."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.windows import Floats, batches, median, window_medians
from normprobe.record import MODEL

#: A jump over the median of the steps before. Batch noise in a settled run stays under about 5.
JUMP = 10.0
#: In the first tens of steps healthy runs show bumps of tenfold and more.
OPENING_STEPS, OPENING_JUMP = 30, 20.0
#: Values under each median: enough that a spike of several steps does not lift its own baseline.
WINDOW = 20
FEWEST_BEFORE = 3
#: A part's jump counts only if it reaches this share of the whole model's usual norm.
#: A tensor whose gradient is near zero can jump a thousandfold and change nothing.
SHARE = 0.5
#: Ordinary updates cannot change a norm by more than their sum. This leaves room for the
#: unmeasured ones to be larger than the measured.
OVER_SUM_OF_UPDATES = 3.0


@dataclass(frozen=True)
class Jump:
    step: int
    metric: str
    #: By site: the value, and the value over its usual level.
    values: dict[str, float]
    factors: dict[str, float]
    #: The jump over the highest usual level so far, and over the largest recent value.
    over_highest: float = math.inf
    over_recent: float = math.inf


def jumps(evidence: Evidence, metric: str, sites: list[str]) -> Iterator[Jump]:
    steps = evidence.steps_with(metric, sites)
    if len(steps) <= FEWEST_BEFORE:
        return
    # Which baseline serves each step: one for each of the first steps, then one a window.
    rows = np.arange(len(steps))
    bases = np.where(rows < WINDOW, rows, WINDOW + rows // WINDOW - 1)
    suspect, baselines = np.zeros(len(steps), dtype=bool), []
    for batch in batches(sites):
        values = evidence.values(metric, batch, steps)
        baselines.append(_baselines(values))
        suspect |= (values > JUMP * baselines[-1][0][bases]).any(axis=1)
    usual, peaks = (np.hstack(columns) for columns in zip(*baselines, strict=True))
    floors = SHARE * np.sqrt(np.nansum(usual**2, axis=1))
    highest = np.fmax.accumulate(usual)
    # A block that was frozen, or asleep, is held to the level of the others.
    blocks = np.flatnonzero([evidence.sites[name].kind == "block" for name in sites])
    if len(blocks):
        typical = median(highest[:, blocks], axis=1)[:, np.newaxis]
        highest = np.fmax(highest, typical)

    steps, bases = steps[suspect], bases[suspect]
    for step, base, now in zip(steps, bases, evidence.values(metric, sites, steps), strict=True):
        factors = now / usual[base]
        limit = OPENING_JUMP if step < evidence.run.steps[0] + OPENING_STEPS else JUMP
        jumped = (now > floors[base]) & (factors > limit)
        if jumped.any():
            known = np.flatnonzero(np.isfinite(factors)).tolist()
            yield Jump(
                int(step),
                metric,
                {sites[column]: float(now[column]) for column in known},
                {sites[column]: float(factors[column]) for column in known},
                float((now / highest[base])[jumped].max()),
                float((now / peaks[base])[jumped].max()),
            )


def _baselines(values: Floats) -> tuple[Floats, Floats]:
    """Medians and maxima: of all that precedes each of the first steps, then of each window."""
    usual, peaks = np.full((2, WINDOW, values.shape[1]), np.nan)
    for row in range(FEWEST_BEFORE, WINDOW):
        usual[row], peaks[row] = median(values[:row]), np.fmax.reduce(values[:row])
    medians = window_medians(values, WINDOW)
    maxima = np.fmax.reduceat(values, WINDOW * np.arange(len(medians)))
    usual = np.vstack([usual, medians])
    return np.where(usual > 0, usual, np.nan), np.vstack([peaks, maxima])


def unmeasured_update_jumps(evidence: Evidence) -> Iterator[Jump]:
    """Updates are sampled, but a large one between two samples leaves its mark on the norm."""
    steps = evidence.steps_with("update_norm", evidence.parts("update_norm"))
    if len(steps) <= FEWEST_BEFORE or np.diff(steps).max() == 1:
        return
    gaps = np.diff(steps)[:, np.newaxis]
    floors = SHARE * np.fmax.accumulate(evidence.values("update_norm", [MODEL], steps))[:-1]
    found: dict[int, Jump] = {}
    for sites in batches([site.name for site in evidence.parameters if not site.resized]):
        changes = np.abs(np.diff(evidence.values("param_norm", sites, steps), axis=0))
        factors = changes / np.fmax.accumulate(evidence.values("update_norm", sites, steps))[:-1]
        jumped = (factors > OVER_SUM_OF_UPDATES * gaps) & (factors < np.inf) & (changes > floors)
        jumped[:FEWEST_BEFORE] = False
        jumped[1:] &= changes[1:] / gaps[1:] > JUMP * changes[:-1] / gaps[:-1]
        for row, column in np.argwhere(jumped).tolist():
            if row not in found:
                step = _date(evidence, int(steps[row]), int(steps[row + 1]))
                found[row] = Jump(step, "param_norm", {}, {})
            found[row].values[sites[column]] = float(changes[row, column])
            found[row].factors[sites[column]] = float(factors[row, column])
    yield from found.values()


def _date(evidence: Evidence, start: int, end: int) -> int:
    """The step whose update moved the weights, told by its rate or by the activations after it."""
    steps = np.arange(start, end + 1)
    rates = evidence.values("lr", [MODEL], steps[:-1])[:, 0]
    if (rates > JUMP * rates[0]).any():
        return start + int(np.nanargmax(rates))
    scales = np.log(evidence.values("act_rms", evidence.blocks, steps))
    return start + int(np.nansum(np.abs(np.diff(scales, axis=0)), axis=1).argmax())
