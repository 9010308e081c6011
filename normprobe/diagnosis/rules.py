"""The table of rules, and the review that runs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from normprobe.diagnosis.activations import activation_growth, fp16_headroom, massive_activations
from normprobe.diagnosis.attention import attention_logit_growth
from normprobe.diagnosis.connection import disconnected
from normprobe.diagnosis.depth import exploding_gradients, gradient_mismatch, vanishing_gradients
from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import SEVERITIES, Finding, Unchecked, reaches
from normprobe.diagnosis.idle import dead_rows
from normprobe.diagnosis.initialization import bad_init
from normprobe.diagnosis.nonfinite import nonfinite
from normprobe.diagnosis.runaway import runaway_norm
from normprobe.diagnosis.series import broken_series
from normprobe.diagnosis.spikes import spike
from normprobe.diagnosis.updates import not_updating
from normprobe.diagnosis.words import count
from normprobe.errors import NormProbeError
from normprobe.record import Run

Rule = Callable[[Evidence], Iterable[Finding]]

#: By id: the rule, and what it means to pass it. Likely causes come before their effects.
RULES: dict[str, tuple[Rule, str]] = {
    "nonfinite": (nonfinite, "Every value is finite"),
    "broken-series": (broken_series, "The checkpoints are distinct and in order"),
    "bad-init": (bad_init, "Nothing measured at the first step is out of scale"),
    "disconnected": (disconnected, "A gradient reaches every trainable tensor"),
    "not-updating": (not_updating, "Every tensor that should move does"),
    "dead-rows": (dead_rows, "No used embedding row is dead and no expert is idle"),
    "attention-logit-growth": (attention_logit_growth, "Attention is not saturating"),
    "runaway-norm": (runaway_norm, "No parameter norm accelerates"),
    "activation-growth": (activation_growth, "The residual stream keeps its scale"),
    "vanishing-gradients": (vanishing_gradients, "The gradient reaches the first blocks"),
    "exploding-gradients": (exploding_gradients, "The gradient does not explode with depth"),
    "spike": (spike, "No gradient or update spikes"),
    "fp16-headroom": (fp16_headroom, "Activations stay well below the fp16 limit"),
    "gradient-mismatch": (gradient_mismatch, "Early blocks get no outsized gradient"),
    "massive-activations": (massive_activations, "No activation dwarfs the rest"),
}

_DEPTH = ("vanishing-gradients", "exploding-gradients")
#: What each cause brings about. Effects that begin no earlier than their cause become notes.
EFFECTS = {
    "broken-series": ("runaway-norm", "activation-growth"),
    "bad-init": (*_DEPTH, "disconnected", "attention-logit-growth", "fp16-headroom"),
    "dead-rows": ("spike",),
    "attention-logit-growth": (*_DEPTH, "spike"),
    "runaway-norm": (*_DEPTH, "activation-growth", "spike", "disconnected"),
    "activation-growth": (*_DEPTH, "spike", "fp16-headroom"),
    "exploding-gradients": ("spike",),
}
#: Weights are read every 10th step, so a cause may be dated this much after its effect.
DATING_ERROR = 10


@dataclass(frozen=True)
class Check:
    """A rule that found nothing, or that could not be applied. `text` says which, and why."""

    id: str
    text: str


@dataclass(frozen=True)
class Review:
    """The findings, worst first, the other checks, and the verdict in one sentence."""

    findings: list[Finding]
    passed: list[Check]
    unchecked: list[Check]
    verdict: str


def diagnose(run: Run) -> list[Finding]:
    """What is wrong with a run, worst first. `review` also tells what could not be checked."""
    return review(run).findings


def review(run: Run) -> Review:
    """Apply every rule. One whose data is missing counts as unchecked, never as passed."""
    if not isinstance(run, Run):
        raise NormProbeError(
            f"Expected a Run, got {type(run).__name__}. Pass probe.run or load_run(folder)."
        )
    evidence = Evidence(run)
    findings, passed, unchecked = [], [], []
    for id, (rule, meaning) in RULES.items():
        try:
            # Gaps are NaN and zeros are data; a comparison with either is simply false.
            with np.errstate(all="ignore"):
                found = list(rule(evidence))
        except Unchecked as missing:
            unchecked.append(Check(id, f"Not checked: {missing}."))
            continue
        findings += found
        if not found:
            passed.append(Check(id, f"{meaning}."))
    findings = [_demoted_if_effect(finding, findings) for finding in findings]
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return Review(findings, passed, unchecked, _verdict(findings, len(unchecked)))


def _demoted_if_effect(finding: Finding, findings: list[Finding]) -> Finding:
    """One cause should call for one action. Its effects stay in view, as notes."""
    for cause in findings:
        if (
            finding.id in EFFECTS.get(cause.id, ())
            and finding.severity == "warning"
            and cause.severity != "note"
            and not _came_earlier(finding, cause)
            and _may_share_place(cause, finding)
        ):
            advice = f"This probably follows from {cause.id}, so fix that first. {finding.advice}"
            return replace(finding, severity="note", advice=advice)
    return finding


def _came_earlier(effect: Finding, cause: Finding) -> bool:
    # Growth is dated by when it crosses a threshold, which says nothing of what came first.
    dated = effect.id in (*_DEPTH, "spike", "disconnected") and effect.metric != "param_norm"
    return dated and (effect.step or 0) + DATING_ERROR < (cause.step or 0)


def _may_share_place(cause: Finding, effect: Finding) -> bool:
    if cause.id == "broken-series":
        return True
    if effect.id == "disconnected" and None in (cause.block, effect.block):
        return False
    # The stream carries scale through a whole stack. Spikes and cuts belong to one block.
    local = effect.id in ("spike", "disconnected") and None not in (cause.block, effect.block)
    return cause.stack == effect.stack and (cause.block == effect.block or not local)


def _verdict(findings: list[Finding], unchecked: int) -> str:
    if reaches(findings, "warning"):
        return findings[0].message.split(". ")[0].removesuffix(".") + "."
    if unchecked == len(RULES):
        return "Nothing could be checked: the run holds no measurements."
    notes = f", with {count(len(findings), 'note')}" if findings else ""
    rest = f"; {unchecked} more lacked the data" if unchecked else ""
    return f"Nothing to act on in {count(len(RULES) - unchecked, 'check')}{notes}{rest}."
