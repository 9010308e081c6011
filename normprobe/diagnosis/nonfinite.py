"""The first NaN or inf: its step, its block, and the direction it was travelling in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from normprobe.diagnosis.activations import FP16_CROWDED
from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.words import count, number, place
from normprobe.record import MODEL

#: A GradScaler halves its scale at each skip, so this many take the default 65,536 below 1.
#: An overflow that outlasts them does not come from the scale.
SKIPS_IN_A_ROW = 17
#: Growth of the largest activation beforehand that marks an overflow, and not a bad operation.
GRADUAL = 100.0

_ADVICE = {
    "weights": "If they were so from the start, initialize or load this tensor: memory from "
    "`torch.empty` or the meta device holds anything. Otherwise go back to the last checkpoint, "
    "and look for a zero Adam eps, fp16 optimizer state or code that edits the weights.",
    "update": "The optimizer made it from finite gradients. Keep its state in fp32 and Adam's eps "
    "above 0 (1e-8 is 0 in fp16), and check the learning rate at this step.",
    "sudden": "Look in this place for a softmax over a fully masked row, a division by zero, or "
    "a log or root of a negative number, and check this step's batch.",
    "overflow": "This is an overflow. Stop the growth with a lower learning rate, a longer "
    "warm-up or QK-norm. If you compute in fp16, move to bf16.",
    "loss": "Check for a batch in which every label is ignored, for a log of 0, and for logits "
    "that overflow: compute the loss in fp32.",
    "backward": "Look in this place for an operation whose derivative is infinite, such as a root "
    "or norm of 0 or `torch.where` over a NaN. `torch.autograd.detect_anomaly()` names it.",
}


@dataclass(frozen=True)
class _Origin:
    direction: str
    site: str
    metric: str
    detail: str
    advice: str


def nonfinite(evidence: Evidence) -> Iterator[Finding]:
    found = dict(evidence.nonfinite_steps)
    if not any(evidence.measured(metric) for metric in found):
        raise Unchecked("needs weights, gradients or activations")
    # A scaler provokes overflows in the backward pass on purpose, and throws those steps away.
    found["grad_norm"] = np.setdiff1d(found["grad_norm"], evidence.skipped)
    steps = np.unique(np.concatenate(list(found.values())))
    if stall := _stall(evidence):
        steps = np.union1d(steps, stall)
    if len(steps) == 0:
        yield from _at_padding(evidence)
        return

    # An early NaN that the run survived matters less than the one that it died of.
    after_sound = steps[steps > evidence.steps.max(initial=-1)]
    stored = np.union1d(found["param_norm"], found["update_norm"])
    fatal = np.union1d(after_sound[:1], stored[:1])
    step = int(steps[0])
    origin = _origin(evidence, step)
    if len(fatal) == 0:
        outcome = f" The run recovered, after {count(len(steps), 'such step')}."
    elif fatal[0] > step:
        outcome = f" The run recovered at first, but not from the one at step {fatal[0]:,}."
    else:
        outcome = ""
    if stall:
        outcome += f" The scaler skipped {len(stall):,} steps in a row from step {stall[0]:,}."
    yield evidence.finding(
        "nonfinite",
        "error" if len(fatal) else "warning",
        origin.site,
        step=step,
        message=f"The first NaN or inf is at step {step:,}, in the {origin.direction} of "
        f"{place(evidence.sites[origin.site])}. {origin.detail}{outcome}",
        advice=_ADVICE[origin.advice],
        metric=origin.metric,
    )


def _stall(evidence: Evidence) -> list[int]:
    """The first run of skipped steps that is too long to be routine."""
    rows = np.searchsorted(evidence.run.steps, evidence.skipped).tolist()
    for _, group in groupby(enumerate(rows), key=lambda pair: pair[1] - pair[0]):
        streak = [row for _, row in group]
        if len(streak) >= SKIPS_IN_A_ROW:
            steps: list[int] = evidence.run.steps[streak].tolist()
            # A scale that began far above the default is still on its way down.
            if evidence.at("loss_scale", steps[-1]).get(MODEL, 0) <= 1:
                return steps
    return []


def _origin(evidence: Evidence, step: int) -> _Origin:
    """Follows the step in the order of its events: weights, forward, loss, backward, update."""

    def broken(metric: str, *kinds: str) -> list[str]:
        values = evidence.at(metric, step)
        names = [name for name in values if not np.isfinite(values[name])]
        return sorted((n for n in names if evidence.sites[n].kind in kinds), key=evidence.order)

    if names := broken("param_norm", "parameter"):
        detail = f"It is in {count(len(names), 'tensor')} of {len(evidence.parameters):,}."
        return _Origin("weights", names[0], "param_norm", detail, "weights")

    bad_loss = bool(broken("loss", "model"))
    for metric in ("act_max", "act_rms"):
        # Logits that were masked with -inf are harmless as long as the loss is finite.
        names = broken(metric, "block", "module")
        if names := [name for name in names if bad_loss or evidence.sites[name].role != "head"]:
            return _forward_origin(evidence, step, metric, names[0])
    gradients = broken("grad_norm", "parameter")
    if padded := sorted(evidence.at("pad_nonfinite", step), key=evidence.order):
        return _Origin("forward pass", padded[0], "grad_norm", "It is at padding.", "sudden")
    if bad_loss:
        finite = evidence.at("act_max", step) or evidence.at("act_rms", step)
        detail = "The loss has it" + (", though every block's output is finite." if finite else ".")
        return _Origin("forward pass", MODEL, "loss", detail, "loss")
    if gradients:
        source = evidence.sites[evidence.gradient_source(gradients)]
        site = evidence.layout.block_of(source) or source.name
        detail = f"It reached {count(len(gradients), 'gradient')}, starting from {source.name}."
        return _Origin("backward pass", site, "grad_norm", detail, "backward")
    if names := broken("update_norm", "parameter"):
        return _Origin("weights", names[0], "update_norm", "The update put it there.", "update")
    return _Origin("backward pass", MODEL, "loss_scale", "No gradient shows where.", "backward")


def _forward_origin(evidence: Evidence, step: int, metric: str, name: str) -> _Origin:
    site = evidence.layout.block_of(evidence.sites[name]) or name
    steps, values = evidence.table(metric, [site]).series(site)
    before = values[(steps < step) & np.isfinite(values)]
    entering = [
        value
        for other, value in evidence.at(metric, step).items()
        if evidence.order(site) - 1 <= evidence.order(other) <= evidence.order(site)
        and np.isfinite(value)
    ]
    if len(before) and before[-1] > GRADUAL * before[0] > 0:
        detail = f"Its output had grown from {number(before[0])} to {number(before[-1])}."
        return _Origin("forward pass", site, metric, detail, "overflow")
    if (largest := max([*entering, *before[-1:]], default=0)) > FP16_CROWDED:
        detail = f"Activations were at {number(largest)} just before."
        return _Origin("forward pass", site, metric, detail, "overflow")
    detail = "No growth in its output came before it."
    return _Origin("forward pass", site, metric, detail, "sudden")


def _at_padding(evidence: Evidence) -> Iterator[Finding]:
    table = evidence.table("pad_nonfinite")
    if not table.empty:
        step = int(table.steps[0])
        amounts = table.at(step)
        site = min(amounts, key=evidence.order)
        yield evidence.finding(
            "nonfinite",
            "note",
            site,
            step=step,
            message=f"At step {step:,}, the forward pass of {place(evidence.sites[site])} leaves "
            f"a NaN or inf at {count(int(amounts[site]), 'padded position')}. "
            "It has reached neither the loss nor a gradient.",
            advice=_ADVICE["sudden"],
            metric="pad_nonfinite",
        )
