"""Spikes of the gradient or the update: which of them matter, and where they began."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.jumps import (
    FEWEST_BEFORE,
    JUMP,
    WINDOW,
    Jump,
    jumps,
    unmeasured_update_jumps,
)
from normprobe.diagnosis.windows import median
from normprobe.diagnosis.words import count, listing, number, place, times
from normprobe.record import MODEL, metric_label

#: A block that wakes from a plateau can jump a hundredfold and stay near levels that blocks have
#: held before, and a schedule may restart at any of them. So a warning needs this jump over the
#: highest level so far; healthy runs rarely pass 10.
OVER_HIGHEST = 20.0
#: Some healthy models jump a lot, and now and then by more. Up to this size, a gradient must
#: also be a jump over the largest recent value.
OVER_HIGHEST_IN_NOISE = 100.0
#: Or the whole model's gradient jumps, and a part's is this far over every recent value. It
#: takes more once the task is solved and gradients are erratic.
OVER_RECENT, OVER_RECENT_IF_SOLVED = 20.0, 300.0
#: Or a block jumps this many times more than the next. A hard batch lifts neighbours alike, to
#: within 20 times.
EDGE = 30.0
#: A lesser jump just before a spike is its beginning if it is this far over every recent value.
PRELUDE = 3.0
#: The stream varies little between batches, so this jump puts the source in the forward pass.
FORWARD_JUMP = 3.0
#: Jumps within this many steps of each other are one spike.
SAME_SPIKE = 20
#: Until this step, lesser jumps are part of how a healthy run settles, and get no note.
SETTLING = 100
#: A spike did harm if the median loss of the next steps is this far above that of those before.
HARM = 1.25
#: A bad batch, such as one wrong label on a solved task, multiplies the loss by at least this.
HARD_BATCH = 3.0

_ADVICE = {
    "lr": "The schedule jumps here. Check it, above all after a restart.",
    "update_norm": "The optimizer's step jumped. Check the learning rate of each group, and that "
    "optimizer state was not reset; a lower Adam β₂ (0.95) follows changes in the gradient sooner.",
    "batch": "All blocks jumped together, which points to the batch or the loss. Look at this "
    "step's data, and clip the gradient norm.",
    "block": "Look at this block's attention logits and norm inputs, and clip the gradient norm. "
    "If spikes recur, lower the learning rate or add QK-norm.",
}


def spike(evidence: Evidence) -> Iterator[Finding]:
    if len(evidence.steps) <= FEWEST_BEFORE or not evidence.parts("grad_norm"):
        raise Unchecked(f"needs gradients at {FEWEST_BEFORE + 1} steps or more")
    # Of several jumps at one step, the one that tells the place best comes first.
    found = [
        *jumps(evidence, "grad_norm", evidence.parts("grad_norm")),
        *jumps(evidence, "update_norm", evidence.parts("update_norm")),
        *unmeasured_update_jumps(evidence),
        *jumps(evidence, "lr", [MODEL]),
    ]
    found = [jump for jump in found if jump.metric == "grad_norm" or jump.over_highest > JUMP]
    found.sort(key=lambda jump: jump.step)
    if grave := [jump for jump in found if _is_grave(evidence, jump)]:
        # It may have begun smaller, in the steps just before.
        first = grave[0]
        by_step = {jump.step: jump for jump in reversed(found) if jump.over_recent > PRELUDE}
        while first.step - 1 in by_step:
            first = by_step[first.step - 1]
        yield _describe(evidence, [first, *grave], grave=True)
        return
    settled = evidence.run.steps[0] + SETTLING
    notable = [
        jump
        for jump in found
        if jump.over_recent > JUMP or jump.over_highest > OVER_HIGHEST or jump.step >= settled
    ]
    if notable:
        yield _describe(evidence, notable, grave=False)


def _is_grave(evidence: Evidence, jump: Jump) -> bool:
    steps, losses = evidence.losses
    row = int(np.searchsorted(steps, jump.step))
    if not 0 < row < len(steps):
        return _is_extreme(evidence, jump, OVER_RECENT)
    before, after = np.median(losses[max(row - WINDOW, 0) : row]), losses[row : row + WINDOW]
    lowest = losses[max(row - FEWEST_BEFORE, 0) : row].min()
    settled = np.median(after) if len(after) == WINDOW else np.nan
    if evidence.is_solved(lowest):
        hard_batch = HARD_BATCH * lowest < losses[row] < 2 * evidence.untrained_loss
        lost = settled > max(HARM * before, evidence.untrained_loss / 2)
        return bool(lost or (_is_extreme(evidence, jump, OVER_RECENT_IF_SOLVED) and not hard_batch))
    return bool(_is_extreme(evidence, jump, OVER_RECENT) or settled > HARM * before > 0)


def _is_extreme(evidence: Evidence, jump: Jump, over_recent: float) -> bool:
    if jump.metric != "grad_norm":
        return jump.over_highest > OVER_HIGHEST
    sharp = any(
        jump.factors.get(block, 0) > EDGE * jump.factors.get(following, np.inf) > 0
        for stack in evidence.layout.stacks
        for block, following in pairwise(stack.blocks)
    )
    if sharp or (jump.over_recent > over_recent and jump.overall > JUMP):
        return jump.over_highest > 1
    return jump.over_highest > (OVER_HIGHEST if jump.over_recent > JUMP else OVER_HIGHEST_IN_NOISE)


def _describe(evidence: Evidence, found: list[Jump], *, grave: bool) -> Finding:
    first, steps = found[0], np.array([jump.step for jump in found])
    spikes = np.split(steps, np.flatnonzero(np.diff(steps) > SAME_SPIKE) + 1)
    source = _source(evidence, first)
    shown = source if source in first.factors else max(first.factors, key=first.factors.__getitem__)
    where = f", starting in {place(evidence.sites[source])}"
    if source == MODEL:
        where = "" if first.metric == "lr" else " throughout the model"
    size = f"{number(first.values[shown])}, which is {times(first.factors[shown])}"
    if first.metric == "param_norm":
        metric, size = "update_norm", f"the weights moved at least {size} a usual update"
    else:
        metric, size = first.metric, f"{size} its usual level"
    message = f"The {metric_label(metric)} spikes at step {first.step:,}{where}: {size}"
    message += "." if shown == source else f" in {place(evidence.sites[shown])}."
    if spikes[0][-1] > first.step:
        peak = max(max(jump.factors.values()) for jump in found[: len(spikes[0])])
        message += f" Jumps of up to {times(peak)} go on until step {spikes[0][-1]:,}."
    if later := [f"{spike[0]:,}" for spike in spikes[1:]]:
        message += f" There came {count(len(later), 'more spike')}, at step {listing(later)}."
    if not grave:
        message += " Healthy runs show such jumps too: act if they grow or the loss suffers."
    cause = metric if metric in _ADVICE else "batch" if source == MODEL else "block"
    return evidence.finding(
        "spike",
        "warning" if grave else "note",
        source,
        step=first.step,
        message=message,
        advice=_ADVICE[cause],
        metric=first.metric,
    )


def _source(evidence: Evidence, jump: Jump) -> str:
    """The part in which a spike began, or the model if it has no one source."""
    # Half of the largest jump, on the log scale, divides the parts that took part from the rest.
    bar = np.sqrt(max(jump.factors.values()))
    involved = [name for name, factor in jump.factors.items() if factor >= bar]
    blocks = {evidence.layout.block_of(evidence.sites[name]) for name in involved} - {None}
    if jump.metric != "grad_norm":
        everywhere = len(blocks) > max(len(evidence.blocks) / 2, 1)
        return MODEL if everywhere else max(involved, key=jump.factors.__getitem__)
    earlier = evidence.steps[evidence.steps < jump.step][-WINDOW:]
    usual = median(evidence.values("act_rms", evidence.blocks, earlier))
    now = evidence.values("act_rms", evidence.blocks, np.array([jump.step]))[0]
    if (jumped := now > FORWARD_JUMP * usual).any():
        return evidence.blocks[int(jumped.argmax())]
    losses = evidence.values("loss", [MODEL], np.append(earlier, jump.step))[:, 0]
    if losses[-1] > HARD_BATCH * median(losses[:-1]) > 0 and len(blocks) > len(evidence.blocks) / 2:
        return MODEL
    source = evidence.gradient_source(involved)
    after_the_blocks = evidence.order(source) > len(evidence.blocks) - 1
    whole = len(blocks) > 0 if evidence.blocks else len(involved) == len(jump.factors)
    return MODEL if after_the_blocks and whole else source
