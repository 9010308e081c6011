"""Parameters that have a gradient and do not move."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Severity, Unchecked
from normprobe.diagnosis.windows import batches, final_streak, median
from normprobe.diagnosis.words import count, listing
from normprobe.record import MODEL, Site

#: Fewer updates than this can all be lost in the first steps of a warm-up.
FEWEST_UPDATES = 3
#: A tensor that moved at first has stopped once this many updates in a row are zero.
STOPPED_UPDATES = 5
#: Updates count while the learning rate is above this share of its peak. At the ends of a
#: schedule they round away harmlessly.
LIVE_RATE = 0.1
#: Below this share of the model's gradient, Adam's eps or fp32 itself may swallow the update.
#: The gradient is then the matter, and the depth rules speak of it.
FAINT_GRADIENT = 1e-5
#: fp32 resolves 6e-8 of a value. An SGD step under this share of a gain may round away.
FP32_STEP = 1e-6
HALF_PRECISION = ("bfloat16", "float16")

_CAUSES = {
    "outside": (
        "They are not in the optimizer.",
        "Build the optimizer after the model is complete, from all of `model.parameters()`; or "
        "set `requires_grad=False` on what should stay fixed.",
    ),
    "rounded": (
        "They are stored in half precision, which rounds small updates away.",
        "Keep the weights in fp32 and compute in bf16 with autocast, or use an optimizer with "
        "fp32 master weights, Kahan summation or stochastic rounding.",
    ),
    "frozen": (
        "Weights alone cannot tell whether they were frozen on purpose.",
        "If they should train, probe a few steps to see whether they get a gradient.",
    ),
    "other": (
        "Their update is exactly 0.",
        "Check the learning rate of their parameter group, and that nothing clears their "
        "gradients before `optimizer.step()` or restores their values after it.",
    ),
}


def not_updating(evidence: Evidence) -> Iterator[Finding]:
    if evidence.measured("distance"):
        yield from _between_checkpoints(evidence)
        return
    by_cause: dict[str, dict[str, int]] = defaultdict(dict)
    for name, step in _stuck_since(evidence).items():
        by_cause[_cause(evidence.sites[name])][name] = step
    trained = {site.name for site in evidence.parameters} & {*evidence.measured("grad_norm")}
    for cause, since in by_cause.items():
        step = min(since.values())
        opening = f"with a gradient did not move from step {step:,} on"
        severity: Severity = "error" if len(since) > 0.9 * len(trained) else "warning"
        yield _describe(evidence, list(since), severity, step, opening, cause, "update_norm")


def _cause(site: Site) -> str:
    if site.in_optimizer is False:
        return "outside"
    return "rounded" if _half(site) else "other"


def _half(site: Site) -> bool:
    return (site.dtype or "").endswith(HALF_PRECISION)


def _stuck_since(evidence: Evidence) -> dict[str, int]:
    steps = evidence.steps_with("update_norm", evidence.parts("update_norm"))
    rates = evidence.values("lr", [MODEL], steps)
    peak = np.nanmax(rates, initial=0)
    live = ~(rates < LIVE_RATE * peak)
    too_few = Unchecked(f"needs {FEWEST_UPDATES} measured updates, or a series of checkpoints")
    if len(steps) == 0:
        raise too_few
    whole = np.nan_to_num(evidence.values("grad_norm", [MODEL], steps))
    since = {}
    for sites in batches(evidence.parameters):
        names = [site.name for site in sites]
        gradients = evidence.values("grad_norm", names, steps)
        updates = evidence.values("update_norm", names, steps)
        norms = median(evidence.values("param_norm", names, steps[-STOPPED_UPDATES:]))
        resting = final_streak(~(updates > 0))
        at_rest = np.arange(len(steps))[:, np.newaxis] >= len(steps) - resting
        outside = np.array([site.in_optimizer is False for site in sites])
        stuck = at_rest & (gradients > FAINT_GRADIENT * whole) & ((updates == 0) | outside)
        needed = np.select([resting < len(steps), outside], [STOPPED_UPDATES, 1], FEWEST_UPDATES)
        for column in np.flatnonzero((stuck & live).sum(axis=0) >= needed):
            site, rows = sites[column], stuck[:, column]
            if _cause(site) == "other" and peak > 0:
                sgd_step = peak * gradients[rows, column].max() / norms[column]
                if len(site.shape or ()) < 2 and sgd_step < FP32_STEP:
                    continue
                if evidence.run.info.update_norm_estimated and site.role == "embedding":
                    continue  # The sample may hold none of the rows that were used.
            since[site.name] = int(steps[rows.argmax()])
    if not since and live.sum() < FEWEST_UPDATES:
        raise too_few
    return since


def _between_checkpoints(evidence: Evidence) -> Iterator[Finding]:
    """Weights alone cannot tell a frozen tensor from a stuck one, except by what moves near it."""
    table = evidence.table("distance", [site.name for site in evidence.parameters])
    farthest = np.fmax.reduce(table.values, initial=np.nan)
    moving = [evidence.parameters[column] for column in np.flatnonzero(farthest > 0)]
    still = [evidence.parameters[column] for column in np.flatnonzero(farthest == 0)]
    if not moving:
        raise Unchecked("needs checkpoints that differ")
    matrices = {site.name for site in evidence.parameters if len(site.shape or ()) > 1}
    trained_blocks = {site.block for site in moving if site.name in matrices}
    frozen_blocks = {site.block for site in still if site.name in matrices}
    rounded = [
        site.name
        for site in still
        if site.role == "norm" and _half(site) and site.block in trained_blocks - frozen_blocks
    ]
    step = int(evidence.steps[0])
    opening = f"stayed identical over all {len(evidence.steps)} checkpoints"
    if rounded:
        yield _describe(evidence, rounded, "warning", step, opening, "rounded", "distance")
    elif still:
        names = [site.name for site in still]
        yield _describe(evidence, names, "note", step, opening, "frozen", "distance")


def _describe(
    evidence: Evidence,
    names: list[str],
    severity: Severity,
    step: int,
    opening: str,
    cause: str,
    metric: str,
) -> Finding:
    names.sort(key=evidence.order)
    reason, advice = _CAUSES[cause]
    return evidence.finding(
        "not-updating",
        severity,
        names[0],
        step=step,
        message=f"{count(len(names), 'tensor')} {opening}: {listing(names, most=2)}. {reason}",
        advice=advice,
        metric=metric,
    )
