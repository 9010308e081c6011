"""Parameter norms that grow faster and faster."""

from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.windows import Floats, Steps
from normprobe.diagnosis.words import count, number, times
from normprobe.record import MODEL

#: Healthy norms grow like √step or level off. Each third of a stretch must outpace the one
#: before by this much, which an exponential does once it doubles over the stretch.
ACCELERATION = 1.25
#: Growth over the stretch. Leaving a plateau also accelerates, but by a smaller amount.
GROWTH = 3.0
#: Tensors that start at zero accelerate harmlessly as they wake. This is 5× a usual 0.02.
SMALLEST_RMS = 0.1
#: If this share of the growth falls between two samples, it is a spike and no trend.
ONE_JUMP = 0.7
#: A norm that is slower over this last share of the stretch than over the whole has levelled off.
END = 1 / 6
POINTS = 4


def runaway_norm(evidence: Evidence) -> Iterator[Finding]:
    steps = evidence.steps_with("param_norm", evidence.parts("param_norm"))
    if len(steps) < POINTS:
        raise Unchecked(f"needs weights at {POINTS} steps or more")
    names = [site.name for site in evidence.parameters]
    clocks = _clocks(evidence, steps)
    growth, starts = np.zeros(len(names)), np.zeros(len(names), dtype=np.intp)
    # The stretches tried: the whole run, its last half, its last quarter, and so on.
    for halvings in reversed(range(len(steps).bit_length())):
        start = steps[-1] - (steps[-1] - steps[0]) / 2**halvings
        rows = np.searchsorted(steps, np.linspace(start, steps[-1], POINTS))
        if len(np.unique(rows)) < POINTS:
            continue
        rms = evidence.values("param_rms", names, steps[rows])
        running = (rms[-1] > GROWTH * rms[0]) & (rms[0] > 0) & (rms[-1] > SMALLEST_RMS)
        for clock in clocks:
            speeds = np.diff(rms, axis=0) / np.diff(clock[rows])[:, np.newaxis]
            running &= (speeds[0] > 0) & (speeds[1:] > ACCELERATION * speeds[:-1]).all(axis=0)
        growth[running], starts[running] = (rms[-1] / rms[0])[running], rows[0]
    for column in np.argsort(-growth)[: np.count_nonzero(growth)]:
        stretch = steps[starts[column] :]
        norms = evidence.values("param_norm", [names[column]], stretch)[:, 0]
        progress = np.log(norms / norms[0]) / np.log(growth[column])
        lately = norms[-1] - np.interp(stretch[-1] - END * np.ptp(stretch), stretch, norms)
        if np.nanmax(np.diff(progress)) < ONE_JUMP and lately > END * (norms[-1] - norms[0]):
            break
    else:
        return
    site = evidence.sites[names[column]]
    others = int(np.count_nonzero(growth)) - 1
    yield evidence.finding(
        "runaway-norm",
        "warning",
        site.name,
        step=int(stretch[np.argmax(progress > 0.25)]),
        message=f"The norm of {site.name} grows faster and faster: {times(growth[column])} from "
        f"step {stretch[0]:,} to step {stretch[-1]:,}, to {number(norms[-1])}."
        + (f" The same holds for {count(others, 'other tensor')}." if others else ""),
        advice="Put weight decay on it, check that the decay is positive, and lower the learning "
        "rate." + (" A z-loss holds a head's logits in place." if site.role == "head" else ""),
        metric="param_norm",
    )


def _clocks(evidence: Evidence, steps: Steps) -> list[Floats]:
    """Time in steps, and as the learning rate summed so far: warm-up accelerates only the first."""
    clocks = [steps.astype(np.float64)]
    known, rates = evidence.table("lr", [MODEL]).series(MODEL)
    if rates.any():
        clocks.append(np.interp(steps, known, np.cumsum(rates) - rates))
    return clocks
