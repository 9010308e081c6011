"""How the gradient changes with depth: vanishing, exploding, or merely uneven."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Severity, Unchecked
from normprobe.diagnosis.windows import (
    Flags,
    Floats,
    Steps,
    final_streak,
    log_of_positive,
    window_medians,
    window_size,
)
from normprobe.diagnosis.words import number, times
from normprobe.errors import NormProbeError
from normprobe.record import Run, Stack, metric_label

# All three are the first block's gradient over the last block's.
#: The Post-LN decoder of an 18-block nn.Transformer, the textbook failure, starts between 1/21
#: and 1/73. Its encoder, which trains, stays above 1/4.
VANISHING = 1 / 20
#: Pre-LN gives about √depth, and up to a few tens with small embeddings.
EXPLODING = 100.0
#: Healthy Pre-LN stacks show this, hence only a note.
MISMATCH = 2.0
#: Less counts if a line explains half of the profile's variance. At initialization an
#: nn.Transformer of 12 to 24 blocks gives 1.45 to 2.5 with Pre-LN, and under 1 with Post-LN.
STEADY_MISMATCH, STEADY = 1.4, 0.5
#: Post-LN stacks that go on to train well dip to 1/60 for some tens of steps. So there, a tilt
#: that arose in training is a note until it is this steep, or has lasted this many steps.
STEEP, LASTING = 100.0, 100
#: Steps under one median, so that a single odd batch decides nothing.
WINDOW = 10
#: Blocks whose trained parameters differ more than this in number are not like for like.
UNEQUAL_BLOCKS = 4

_VANISHING_ADVICE = {
    "post": "Each Post-LN norm shrinks the gradient that passes through it. Use a longer warm-up "
    "and a lower peak learning rate, scale the skip as DeepNorm does, or move to Pre-LN.",
    "none": "Nothing normalizes this stack. Check that every block adds its input to its output, "
    "and put a norm before each branch (Pre-LN).",
}
_VANISHING_OTHERWISE = (
    "Check that the skip path runs through every block unscaled and with no norm on it. If it "
    "passes through norms, use a longer warm-up, DeepNorm or Pre-LN."
)
_EXPLODING_ADVICE = {
    "pre": "The stream enters far smaller than the branches make it. Scale the embeddings up (by "
    "√width, or with a norm), and the branches' output weights down by 1/√(2 × blocks).",
    "none": "Nothing normalizes this stack. Put a norm before each branch (Pre-LN), or start the "
    "branches near zero (ReZero, LayerScale).",
}
_EXPLODING_OTHERWISE = (
    "Each block amplifies the gradient. Initialize the branches smaller, and look for saturated "
    "attention (QK-norm cures it) and for norm gains far above 1."
)
_SOLVED_ADVICE = "The loss is already low, so little is left to learn and this does no harm."
_YOUNG_ADVICE = "It is recent and mild, and often passes. If it stays or deepens, act on it."
_MISMATCH_ADVICE = {
    "pre": "This is usual for Pre-LN, whose stream grows with depth, and Adam evens most of it "
    "out. If late blocks learn too little, try NormFormer, Mix-LN or LayerNorm Scaling.",
}
_MISMATCH_OTHERWISE = "Adam evens most of this out. Act only if it keeps growing."


@dataclass(frozen=True)
class DepthProfile:
    """The gradient of each block of a stack at one step, NaN where a block has none.

    `ratio` is the first block that has a gradient over the last. `slope` is the least-squares
    slope of log10(gradient) per block, so it is positive where the gradient vanishes.
    """

    metric: str
    values: Floats
    ratio: float
    slope: float


def depth_profile(run: Run, stack: str, step: int) -> DepthProfile | None:
    """None where fewer than two blocks have a finite, non-zero gradient at `step`."""
    names = [known.name for known in run.layout.stacks]
    if stack not in names:
        raise NormProbeError(f"No stack {stack!r}. This run has: {', '.join(names) or 'none'}.")
    found = run.layout.stack(stack)
    for metric in _metrics(run, found):
        values = run.table(metric, found.blocks, [step]).values
        ratios, slopes, _ = _shapes(log_of_positive(values))
        if np.isfinite(ratios).any():
            ratio = float(np.exp(ratios[0]))
            return DepthProfile(metric, values[0], ratio, float(slopes[0]) / math.log(10))
    return None


def vanishing_gradients(evidence: Evidence) -> Iterator[Finding]:
    for history in _histories(evidence):
        advice = _VANISHING_ADVICE.get(history.stack.placement, _VANISHING_OTHERWISE)
        yield from history.alarm(evidence, "vanishing-gradients", "vanishes", VANISHING, advice)


def exploding_gradients(evidence: Evidence) -> Iterator[Finding]:
    for history in _histories(evidence):
        advice = _EXPLODING_ADVICE.get(history.stack.placement, _EXPLODING_OTHERWISE)
        yield from history.alarm(evidence, "exploding-gradients", "explodes", EXPLODING, advice)


def gradient_mismatch(evidence: Evidence) -> Iterator[Finding]:
    for history in _histories(evidence):
        limit = STEADY_MISMATCH if history.explained() > STEADY else MISMATCH
        held = history.beyond(limit) & ~history.beyond(EXPLODING)
        if held[-1]:
            advice = _MISMATCH_ADVICE.get(history.stack.placement, _MISMATCH_OTHERWISE)
            step = history.onset(limit, held)
            yield history.finding("gradient-mismatch", "note", "grows", step, advice)


class _History:
    """A stack's profile at each step, and its median over each window of steps."""

    def __init__(self, stack: Stack, metric: str, steps: Steps, logs: Floats) -> None:
        self.stack, self.metric = stack, metric
        step_ratios = _shapes(logs)[0]
        known = np.isfinite(step_ratios)
        self.steps, self.step_ratios = steps[known], step_ratios[known]
        self.window = window_size(len(self.steps), WINDOW)
        self.logs = window_medians(logs[known], self.window)
        self.ratios, self.slopes, self.spans = _shapes(self.logs)

    def beyond(self, limit: float) -> Flags:
        """The windows past `limit`.

        The line fitted through all blocks must cover half of the way too, on the log scale:
        one odd block at an end is not a trend.
        """
        fitted = -self.slopes * self.spans
        return np.asarray((self.ratios / math.log(limit) > 1) & (fitted / math.log(limit) > 0.5))

    def explained(self) -> float:
        """The share of the latest profile's variance that the fitted line accounts for."""
        known = np.flatnonzero(np.isfinite(self.logs[-1]))
        return float(self.slopes[-1] ** 2 * known.var() / self.logs[-1, known].var())

    def alarm(
        self, evidence: Evidence, id: str, verb: str, limit: float, advice: str
    ) -> Iterator[Finding]:
        held = self.beyond(limit)
        if not held[-1]:
            return
        step = self.onset(limit, held)
        losses = evidence.losses[1][-self.window :]
        young = not held[0] and step > self.steps[-1] - LASTING
        if len(self.steps) > 1 and len(losses) and evidence.is_solved(np.median(losses)):
            yield self.finding(id, "note", verb, step, _SOLVED_ADVICE)
        elif young and self.stack.placement == "post" and abs(self.ratios[-1]) < math.log(STEEP):
            yield self.finding(id, "note", verb, step, f"{_YOUNG_ADVICE} {advice}")
        else:
            yield self.finding(id, "warning", verb, step, advice)

    def onset(self, limit: float, held: Flags) -> int:
        """The step since which the profile has been past `limit`."""
        start = (len(held) - int(final_streak(held))) * self.window
        past = self.step_ratios / math.log(limit) > 1
        # The onset lies within a window of where the medians cross.
        start = max(start - self.window // 2, 0)
        return int(self.steps[start + np.argmax(past[start:])])

    def finding(self, id: str, severity: Severity, verb: str, step: int, advice: str) -> Finding:
        first, last = np.flatnonzero(np.isfinite(self.logs[-1]))[[0, -1]].tolist()
        since = f", since step {step:,}" if len(self.steps) > 1 else ""
        taken = len(self.steps) - (len(self.logs) - 1) * self.window
        basis = f" These are medians of the last {taken} measured steps." if taken > 1 else ""
        message = (
            f"The gradient {verb} toward the input of {self.stack.name}: block {first} gets "
            f"{times(np.exp(self.ratios[-1]))} the {metric_label(self.metric)} of block {last}"
            f"{since}. The fitted change is {number(np.exp(abs(self.slopes[-1])))}× a block."
            f"{basis}"
        )
        return Finding(
            id=id,
            severity=severity,
            stack=self.stack.name,
            step=step,
            message=message,
            advice=advice,
            metric=self.metric,
        )


def _histories(evidence: Evidence) -> list[_History]:
    histories = []
    for stack in evidence.layout.stacks:
        for metric in _metrics(evidence.run, stack):
            table = evidence.table(metric, stack.blocks)
            logs = log_of_positive(table.values)
            if (np.isfinite(logs).sum(axis=1) > 1).any():
                histories.append(_History(stack, metric, table.steps, logs))
                break
    if not histories:
        raise Unchecked("needs gradients in at least two blocks of a stack")
    return histories


def _metrics(run: Run, stack: Stack) -> tuple[str, ...]:
    """The metrics that can show this stack's profile, best first.

    The gradient of the stream serves where blocks share their weights or train unlike parts.
    """
    sizes: Counter[int | None] = Counter()
    for name in run.table("grad_norm", steps=[]).sites:
        site = run.layout.sites[name]
        if site.kind == "parameter" and site.stack == stack.name:
            sizes[site.block] += site.numel
    if sizes and max(sizes.values()) > UNEQUAL_BLOCKS * min(sizes.values()):
        return ("act_grad_norm",)
    return ("grad_norm", "act_grad_norm")


def _shapes(logs: Floats) -> tuple[Floats, Floats, Floats]:
    """For each row: the log of first over last, the fitted slope, and the blocks between them."""
    known = np.isfinite(logs)
    rows = np.arange(len(logs))
    first, last = known.argmax(axis=1), logs.shape[1] - 1 - known[:, ::-1].argmax(axis=1)
    amount = known.sum(axis=1)
    depth = np.arange(logs.shape[1], dtype=np.float64)
    filled = np.where(known, logs, 0)
    with np.errstate(all="ignore"):
        middle = known @ depth / amount
        variance = known @ depth**2 - amount * middle**2
        slopes = (filled @ depth - middle * filled.sum(axis=1)) / variance
    ratios = np.where(amount > 1, logs[rows, first] - logs[rows, last], np.nan)
    return ratios, slopes, (last - first).astype(np.float64)
