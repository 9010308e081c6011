"""The table of rules, and the review that runs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis import depth
from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import SEVERITIES, Finding, Unchecked, reaches
from normprobe.diagnosis.words import count
from normprobe.errors import NormProbeError
from normprobe.record import Run

Rule = Callable[[Evidence], Iterable[Finding]]

#: By id: the rule, and what it means to pass it. Likely causes come before their effects.
RULES: dict[str, tuple[Rule, str]] = {
    "vanishing-gradients": (depth.vanishing_gradients, "The gradient reaches the first blocks"),
    "exploding-gradients": (depth.exploding_gradients, "The gradient does not explode with depth"),
    "gradient-mismatch": (depth.gradient_mismatch, "Early blocks get no outsized gradient"),
}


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
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return Review(findings, passed, unchecked, _verdict(findings, len(unchecked)))


def _verdict(findings: list[Finding], unchecked: int) -> str:
    if reaches(findings, "warning"):
        return findings[0].message.split(". ")[0].removesuffix(".") + "."
    if unchecked == len(RULES):
        return "Nothing could be checked: the run holds no measurements."
    notes = f", with {count(len(findings), 'note')}" if findings else ""
    rest = f"; {unchecked} more lacked the data" if unchecked else ""
    return f"Nothing to act on in {count(len(RULES) - unchecked, 'check')}{notes}{rest}."
