"""Sudden jumps of the gradient or the update, and the block in which each began."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.windows import Floats, batches, median, window_medians
from normprobe.diagnosis.words import count, listing, number, place, times
from normprobe.record import MODEL, metric_label

#: A jump over the median of the steps before. Batch noise in healthy runs stays under about 5.
JUMP = 10.0
#: In the first tens of steps healthy runs show bumps of tenfold and more.
OPENING_STEPS, OPENING_JUMP = 30, 30.0
#: Values under each median: enough that a spike of several steps does not lift its own baseline.
WINDOW = 20
FEWEST_BEFORE = 3
#: A part's jump counts only if it reaches this share of the whole model's usual norm.
#: A tensor whose gradient is near zero can jump a thousandfold and change nothing.
SHARE = 0.5
#: The stream varies little between batches, so this jump puts the source in the forward pass.
FORWARD_JUMP = 3.0
#: Jumps within this many steps are one event.
SAME_EVENT = 20

_ADVICE = {
    "lr": "The schedule jumps here. Check it, above all after a restart.",
    "update_norm": "The optimizer's step jumped. Check the learning rate of each group, and that "
    "optimizer state was not reset; a lower Adam β₂ (0.95) follows changes in the gradient sooner.",
    "batch": "All blocks jumped together, which points to the batch or the loss. Look at this "
    "step's data, and clip the gradient norm.",
    "block": "Look at this block's attention logits and norm inputs, and clip the gradient norm. "
    "If spikes recur, lower the learning rate or add QK-norm.",
}


@dataclass(frozen=True)
class _Spike:
    step: int
    metric: str
    #: By site: the value, and the value over the median of the steps before.
    values: dict[str, float]
    jumps: dict[str, float]
    #: Whether it also towers over every level that the run has held.
    unprecedented: bool


def spike(evidence: Evidence) -> Iterator[Finding]:
    if len(evidence.steps) <= FEWEST_BEFORE or not evidence.parts("grad_norm"):
        raise Unchecked(f"needs gradients at {FEWEST_BEFORE + 1} steps or more")
    spikes = [
        *_spikes(evidence, "grad_norm", evidence.parts("grad_norm")),
        *_spikes(evidence, "update_norm", evidence.parts("update_norm")),
        *_spikes(evidence, "lr", [MODEL]),
    ]
    spikes.sort(key=lambda found: found.step)
    events: list[list[_Spike]] = []
    for found in spikes:
        if not events or found.step > events[-1][-1].step + SAME_EVENT:
            events.append([])
        events[-1].append(found)
    if events:
        grave = [event for event in events if any(found.unprecedented for found in event)]
        yield _describe(evidence, (grave or events)[0], bool(grave), events)


def _spikes(evidence: Evidence, metric: str, sites: list[str]) -> Iterator[_Spike]:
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
        suspect |= (values > JUMP * baselines[-1][bases]).any(axis=1)
    usual = np.hstack(baselines)
    # The first few baselines rest on too few steps to count as a level that the run has held.
    highest = np.vstack([usual[:WINDOW], np.fmax.accumulate(usual[WINDOW:])])
    floors = SHARE * np.sqrt(np.nansum(usual**2, axis=1))
    steps, bases = steps[suspect], bases[suspect]
    for step, base, now in zip(steps, bases, evidence.values(metric, sites, steps), strict=True):
        jumps = now / usual[base]
        limit = OPENING_JUMP if step < evidence.run.steps[0] + OPENING_STEPS else JUMP
        jumped = (now > floors[base]) & (jumps > limit)
        # Once the loss is low, one hard batch is a large multiple of a tiny gradient, and a
        # schedule that restarts returns to a level that it has held. Neither is new ground.
        unprecedented = bool((now > JUMP * highest[base])[jumped].any())
        if jumped.any() and (unprecedented or metric == "grad_norm"):
            known = np.flatnonzero(np.isfinite(jumps)).tolist()
            yield _Spike(
                int(step),
                metric,
                {sites[column]: float(now[column]) for column in known},
                {sites[column]: float(jumps[column]) for column in known},
                unprecedented,
            )


def _baselines(values: Floats) -> Floats:
    """The medians of all steps before each of the first steps, then those of each window."""
    usual = np.full((WINDOW, values.shape[1]), np.nan)
    for row in range(FEWEST_BEFORE, WINDOW):
        usual[row] = median(values[:row])
    usual = np.vstack([usual, window_medians(values, WINDOW)])
    return np.where(usual > 0, usual, np.nan)


def _describe(
    evidence: Evidence, event: list[_Spike], grave: bool, events: list[list[_Spike]]
) -> Finding:
    first = event[0]
    source = _source(evidence, first)
    shown = source if source in first.jumps else max(first.jumps, key=first.jumps.__getitem__)
    if first.metric == "lr":
        where = ""
    elif source == MODEL:
        where = " throughout the model"
    else:
        where = f", starting in {place(evidence.sites[source])}"
    message = (
        f"The {metric_label(first.metric)} spikes at step {first.step:,}{where}: "
        f"{number(first.values[shown])}, which is {times(first.jumps[shown])} its usual level"
        f"{'' if shown == source else f' in {place(evidence.sites[shown])}'}."
    )
    if event[-1].step > first.step:
        message += f" Jumps go on until step {event[-1].step:,}."
    if others := [f"{other[0].step:,}" for other in events if other is not event]:
        message += f" {count(len(others), 'other spike')}: step {listing(others)}."
    if not grave:
        message += " Gradients of this order occurred earlier in the run."
    cause = first.metric if first.metric in _ADVICE else "batch" if source == MODEL else "block"
    return evidence.finding(
        "spike",
        "warning" if grave else "note",
        source,
        step=first.step,
        message=message,
        advice=_ADVICE[cause],
        metric=first.metric,
    )


def _source(evidence: Evidence, found: _Spike) -> str:
    """The part in which a spike began, or the model if it has no one source."""
    if found.metric == "grad_norm":
        earlier = evidence.steps[evidence.steps < found.step][-WINDOW:]
        usual = median(evidence.values("act_rms", evidence.blocks, earlier))
        now = evidence.values("act_rms", evidence.blocks, np.array([found.step]))[0]
        if (jumped := now > FORWARD_JUMP * usual).any():
            return evidence.blocks[int(jumped.argmax())]
    # Half of the largest jump, on the log scale, divides the parts that took part from the rest.
    bar = np.sqrt(max(found.jumps.values()))
    involved = [name for name, jump in found.jumps.items() if jump >= bar]
    blocks = [name for name in involved if evidence.sites[name].block is not None]
    if found.metric != "grad_norm":
        everywhere = 2 * len(involved) > len(found.jumps)
        return MODEL if everywhere else max(involved, key=found.jumps.__getitem__)
    # A gradient flows toward the input, so it began in the last part that shows it.
    last = involved[-1]
    if blocks and evidence.order(last) > len(evidence.blocks) - 1:
        return MODEL
    return last
