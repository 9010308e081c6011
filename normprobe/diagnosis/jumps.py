"""Steps at which a norm jumps far above the steps before."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.windows import Flags, Floats, Steps, batches, median, window_medians
from normprobe.record import MODEL

#: A jump over the median of the steps before. Batch noise in a settled run stays under about 5.
JUMP = 10.0
#: In the first tens of steps healthy runs show bumps of tenfold and more.
OPENING_STEPS, OPENING_JUMP = 30, 20.0
#: Values under each median: enough that a spike of several steps does not lift its own baseline.
WINDOW = 20
FEWEST_BEFORE = 3
#: A spike may take this many steps to rise, so they do not count among the recent values.
RISE = 3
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
    #: The jump of all parts together.
    overall: float = math.inf


def jumps(evidence: Evidence, metric: str, sites: list[str]) -> Iterator[Jump]:
    steps = evidence.steps_with(metric, sites)
    if len(steps) <= FEWEST_BEFORE:
        return
    # A sliding median of every step would be slow. Fixed windows pick the steps that get one.
    # Which of them serves each step: one for each of the first steps, then one a window.
    rows = np.arange(len(steps))
    bases = np.where(rows < WINDOW, rows, WINDOW + rows // WINDOW - 1)
    suspect, baselines = np.zeros(len(steps), dtype=bool), []
    for batch in batches(sites):
        values = evidence.values(metric, batch, steps)
        baselines.append(_baselines(values))
        suspect |= (values > JUMP * baselines[-1][bases]).any(axis=1)
    highest = _highest_levels(evidence, sites, np.hstack(baselines))

    for row, now, before in _with_steps_before(evidence, metric, sites, steps, suspect):
        usual = median(before)
        factors = now / np.where(usual > 0, usual, np.nan)
        whole = np.sqrt(np.nansum(usual**2))
        limit = OPENING_JUMP if steps[row] < evidence.run.steps[0] + OPENING_STEPS else JUMP
        jumped = (now > SHARE * whole) & (factors > limit)
        if metric != "grad_norm":
            # A window of sampled steps can span a whole warm-up, whose smooth rise is no jump.
            jumped &= now > JUMP * np.fmin.reduce(before[-RISE:])
        if jumped.any():
            known = np.flatnonzero(np.isfinite(factors)).tolist()
            peaks = np.fmax.reduce(before[: max(len(before) - RISE, FEWEST_BEFORE)])
            yield Jump(
                int(steps[row]),
                metric,
                {sites[column]: float(now[column]) for column in known},
                {sites[column]: float(factors[column]) for column in known},
                over_highest=float((now / np.fmax(highest[bases[row]], usual))[jumped].max()),
                over_recent=float((now / peaks)[jumped].max()),
                overall=float(np.sqrt(np.nansum(now**2)) / whole),
            )


def _baselines(values: Floats) -> Floats:
    """The median of all that precedes each of the first steps, then that of each window."""
    opening = np.full((WINDOW, values.shape[1]), np.nan)
    for row in range(FEWEST_BEFORE, WINDOW):
        opening[row] = median(values[:row])
    usual = np.vstack([opening, window_medians(values, WINDOW)])
    return np.where(usual > 0, usual, np.nan)


def _highest_levels(evidence: Evidence, sites: list[str], baselines: Floats) -> Floats:
    """The highest baseline so far. A part that was frozen, or asleep, gets a typical block's."""
    highest = np.fmax.accumulate(baselines)
    columns = {name: column for column, name in enumerate(sites)}
    for stack in evidence.layout.stacks:
        if blocks := [columns[name] for name in stack.blocks if name in columns]:
            highest = np.fmax(highest, median(highest[:, blocks], axis=1)[:, np.newaxis])
    return highest


def _with_steps_before(
    evidence: Evidence, metric: str, sites: list[str], steps: Steps, chosen: Flags
) -> Iterator[tuple[int, Floats, Floats]]:
    """Each chosen row, its values, and those of the window before it."""
    for rows in batches(np.flatnonzero(chosen).tolist(), 1024):
        needed = np.unique(np.maximum(np.subtract.outer(rows, np.arange(WINDOW + 1)), 0))
        values = evidence.values(metric, sites, steps[needed])
        for row, at in zip(rows, np.searchsorted(needed, rows), strict=True):
            yield row, values[at], values[max(at - WINDOW, 0) : at]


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
                found[row] = Jump(int(steps[row]), "param_norm", {}, {})
            found[row].values[sites[column]] = float(changes[row, column])
            found[row].factors[sites[column]] = float(factors[row, column])
    if found:
        yield from _dated(evidence, [(jump, int(steps[row + 1])) for row, jump in found.items()])


def _dated(evidence: Evidence, spans: list[tuple[Jump, int]]) -> Iterator[Jump]:
    """Moves each jump to the step before its end that the rate, or the activations, point to."""
    steps = evidence.run.steps
    rates = evidence.values("lr", [MODEL], steps)[:, 0]
    scales = np.log(evidence.values("act_rms", evidence.blocks, steps))
    shifts = np.nansum(np.abs(np.diff(scales, axis=0)), axis=1)
    for jump, end in spans:
        span = slice(*np.searchsorted(steps, [jump.step, end]))
        signs = rates if (rates[span] > JUMP * rates[span][0]).any() else shifts
        yield replace(jump, step=int(steps[span][np.nanargmax(signs[span])]))
