"""The scale of activations: near the fp16 limit, growing with time, or huge in a few places."""

from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.windows import batches, window_medians, window_size
from normprobe.diagnosis.words import number, place, times

FP16_MAX = 65504.0
#: The largest activation easily doubles between batches, so two doublings is the least room.
FP16_CROWDED = FP16_MAX / 4

#: A healthy stream grows tenfold and more in its first tens of steps.
SETTLING_STEPS = 20
#: Later it grows like a small power of the step, so by less than this while the step doubles.
GROWTH = 10.0
#: Norms put out an RMS near 1. A stream under this has only caught up with its branches.
LARGE_STREAM = 10.0
#: A stream this large drowns every branch however slowly it got there.
HUGE_STREAM = 1000.0
WINDOW = 5

#: The criterion of Sun et al. (arXiv 2402.17762): over 100, and about 1,000 times the median.
MASSIVE, MASSIVE_OVER_MEDIAN = 100.0, 1000.0

_GROWTH_ADVICE = {
    "post": "The norms' gains set this scale. Decay them, or lower the learning rate.",
    "branch-output": "The gains of the branch norms set this scale. Put weight decay on them.",
    "none": "Nothing normalizes this stack: put a norm before each branch.",
}
_GROWTH_OTHERWISE = (
    "Lower the learning rate or raise the weight decay. A norm on each branch's output (as in "
    "OLMo 2 and Peri-LN) bounds what a block can add."
)


def fp16_headroom(evidence: Evidence) -> Iterator[Finding]:
    # Logits are left out: masking them with the lowest finite value is common and harmless.
    sites = [n for n in evidence.measured("act_max") if evidence.sites[n].role != "head"]
    if not sites or len(evidence.forward_steps) == 0:
        raise Unchecked("needs activations")
    crowded, peak = [], 0.0
    for batch in batches(sites):
        table = evidence.table("act_max", batch)
        over = table.values > FP16_CROWDED
        peak = max(peak, table.values[over].max(initial=0))
        crowded += [
            (int(table.steps[over[:, column].argmax()]), evidence.order(name), name)
            for column, name in enumerate(batch)
            if over[:, column].any()
        ]
    if not crowded:
        return
    step, _, site = min(crowded)
    scaled = bool(evidence.measured("loss_scale"))
    in_fp16 = scaled or any(p.dtype in ("float16", "torch.float16") for p in evidence.parameters)
    # In trained weights this is a trait. A fresh model that gets there is ill in any precision.
    share = f"{peak / FP16_MAX:.0%} of" if peak < FP16_MAX else times(peak / FP16_MAX)
    since = f" at step {step:,}" if len(evidence.steps) > 1 else ""
    yield evidence.finding(
        "fp16-headroom",
        "warning" if in_fp16 or evidence.starts_fresh else "note",
        site,
        step=step,
        message=f"Activations reach {number(peak)}, {share} the fp16 limit of "
        f"65,504. They first pass a quarter of it in {place(evidence.sites[site])}{since}.",
        advice="Run this model in bf16 or fp32, or keep at least this block's output and the "
        "residual stream in fp32. Loss scaling does not help the forward pass.",
        metric="act_max",
    )


def activation_growth(evidence: Evidence) -> Iterator[Finding]:
    table = evidence.table("act_rms", evidence.blocks)
    steps, values = table.steps, table.values
    if len(steps) < 2:
        raise Unchecked("needs activations at two steps or more")
    window = 1 if evidence.run.info.kind == "checkpoints" else window_size(len(steps), WINDOW)
    levels = window_medians(values, window)
    starts = steps[: len(levels) * window : window]
    halfway = np.searchsorted(starts, starts / 2)
    settled = starts[halfway, np.newaxis] >= (SETTLING_STEPS if evidence.starts_fresh else 0)
    lasting = np.minimum(levels, levels[-1])
    fast = settled & (lasting > GROWTH * levels[halfway]) & (lasting > LARGE_STREAM)
    since = halfway[fast.any(axis=1).argmax()] if fast.any() else 0
    growth = np.where(levels[since] > 0, levels[-1] / levels[since], np.nan)
    if not (fast.any() or ((growth > GROWTH) & (levels[-1] > HUGE_STREAM)).any()):
        return
    # The stream carries growth on to all later blocks, so the first to show it is its source.
    column = int(np.argmax(growth >= np.sqrt(np.nanmax(growth))))
    calm = np.flatnonzero(values[:, column] <= 2 * levels[since, column])
    step = int(steps[min(calm[-1] + 1, len(steps) - 1)])
    site = evidence.sites[table.sites[column]]
    yield evidence.finding(
        "activation-growth",
        "warning",
        site.name,
        step=step,
        message=f"The stream leaving {place(site)} grew {times(growth[column])} between steps "
        f"{starts[since]:,} and {steps[-1]:,}, to an RMS of {number(levels[-1, column])}. "
        f"It had doubled by step {step:,}.",
        advice=_GROWTH_ADVICE.get(evidence.placement(site.stack), _GROWTH_OTHERWISE),
        metric="act_rms",
    )


def massive_activations(evidence: Evidence) -> Iterator[Finding]:
    medians = evidence.table("act_median", evidence.blocks)
    if medians.empty:
        raise Unchecked("needs the median activation, which is measured at detail steps")
    peaks = evidence.values("act_max", evidence.blocks, medians.steps)
    massive = (peaks > MASSIVE) & (peaks > MASSIVE_OVER_MEDIAN * medians.values)
    massive &= medians.values > 0
    if massive[-1].any():
        column = int(massive[-1].argmax())
        site = evidence.sites[evidence.blocks[column]]
        peak = peaks[-1, column]
        yield evidence.finding(
            "massive-activations",
            "note",
            site.name,
            step=int(medians.steps[massive[:, column].argmax()]),
            message=f"A few activations are massive from {place(site)} on: {number(peak)}, which "
            f"is {times(peak / medians.values[-1, column])} the median. "
            f"{massive[-1].sum()} of {len(evidence.blocks)} blocks carry them.",
            advice="Trained models commonly use these as fixed biases, so do not clip them. They "
            "matter for fp16 and for quantization, and they dominate the stream's RMS.",
            metric="act_max",
        )
