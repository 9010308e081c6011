"""Trainable parameters that no gradient reaches."""

import re
from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Severity, Unchecked
from normprobe.diagnosis.idle import expert_of
from normprobe.diagnosis.windows import Flags, Steps, batches
from normprobe.diagnosis.words import listing
from normprobe.record import MODEL, Site, reasons

#: A matrix whose gradient is under this share of its block's gets only rounding noise: a router
#: whose weights were normalized to a constant gets 1e-8.
NEGLIGIBLE = 1e-6
#: A tensor with an RMS below this is a closed gate (ReZero, LayerScale, LoRA's B), and rightly
#: keeps the gradient from the tensors behind it.
CLOSED_GATE = 1e-3
#: Gates in a row open one a step, and warm-up may spend a step at a learning rate of 0.
STEPS_TO_OPEN = 5
#: A gradient has stopped once it is absent for this long, and for twice its longest pause.
SILENT_STEPS = 10

# Softmax ignores a bias on the keys, so its gradient is zero. Stock models carry the others
# whether or not the task uses them.
_NEEDS_NO_GRADIENT = re.compile(
    r"(^|[._])(k|wk|key|k_proj|k_lin|to_k|linear_k|k_norm|k_layernorm)[._]bias$"
    r"|(^|\.)(pooler|seq_relationship|mask_token|masked_spec_embed)(\.|$)"
)


def disconnected(evidence: Evidence) -> Iterator[Finding]:
    measured = set(evidence.measured("grad_norm"))
    absent = _explained(evidence, reasons.NO_GRADIENT)
    trainable = [site for site in evidence.parameters if site.name in measured | absent.keys()]
    if not trainable or len(evidence.steps) == 0:
        raise Unchecked("needs gradients")
    suspects = [site for site in trainable if not _NEEDS_NO_GRADIENT.search(site.name)]
    since = _silent_since(evidence, suspects, absent)
    silent = [site for site in suspects if site.name in since]
    # An expert that no token chose, beside others that work, is idle and not cut off.
    routed = {(s.stack, s.block) for s in suspects if expert_of(s.name) and s.name not in since}
    silent = [s for s in silent if not (expert_of(s.name) and (s.stack, s.block) in routed)]
    if silent:
        yield _describe(evidence, silent, suspects, min(since[site.name] for site in silent))


def _explained(evidence: Evidence, reason: str) -> dict[str, int]:
    """The sites that lack a value for this reason, and the first step at which each did."""
    return {e.site: e.step or 0 for e in evidence.run.unmeasured if e.reason == reason}


def _silent_since(evidence: Evidence, sites: list[Site], absent: dict[str, int]) -> dict[str, int]:
    steps = evidence.steps
    gated = _behind_gates(evidence, sites)
    frozen = _explained(evidence, reasons.FROZEN)
    # Whatever has a gradient at the end is connected, which spares reading every step of it.
    last = steps[-1:]
    at_end = _flowing(evidence, sites, last, gated)[0]
    suspects = [site for site, flows in zip(sites, at_end, strict=True) if not flows]
    final = evidence.at("grad_norm", int(last[0]))
    since = {}
    for chunk in batches(suspects):
        flowing = _flowing(evidence, chunk, steps, gated)
        for site, flows in zip(chunk, flowing.T, strict=True):
            rows = np.flatnonzero(flows)
            start = int(rows[-1]) + 1 if len(rows) else 0
            if site.name not in final:
                # With no value at all, only the probe's word tells "none" from "not seen".
                if site.name not in absent or frozen.get(site.name, -1) >= steps[start]:
                    continue
                if start == 0:
                    start = min(int(np.searchsorted(steps, absent[site.name])), len(steps) - 1)
            if len(rows):
                needed = max(SILENT_STEPS, 2 * int(np.diff(rows, prepend=-1).max()))
            else:
                needed = STEPS_TO_OPEN if site.name in gated and site.name in final else 1
            if len(steps) - start >= needed:
                since[site.name] = int(steps[start])
    return since


def _flowing(evidence: Evidence, sites: list[Site], steps: Steps, gated: set[str]) -> Flags:
    """Steps × sites: where a real gradient arrived."""
    gradients = evidence.values("grad_norm", [site.name for site in sites], steps)
    pools = [evidence.layout.block_of(site) or MODEL for site in sites]
    distinct = list(dict.fromkeys(pools))
    peers = evidence.values("grad_norm", distinct, steps)[:, [distinct.index(p) for p in pools]]
    # Queries and keys rightly get almost nothing where tokens are alike, and a vanishing
    # gradient leaves almost nothing for the embedding.
    comparable = [
        len(site.shape or ()) > 1
        and site.block is not None
        and site.role not in ("attention", "cross_attention")
        and site.name not in gated
        for site in sites
    ]
    return np.asarray(gradients > np.where(comparable, NEGLIGIBLE * np.nan_to_num(peers), 0))


def _behind_gates(evidence: Evidence, sites: list[Site]) -> set[str]:
    """The tensors whose gradient a gate or projection that starts near zero may hold back.

    A gate acts on its own block, and on all before it that feeds only gated paths: the whole
    model before a zero head, an encoder before gated cross-attention.
    """
    gates = {
        evidence.order(name)
        for name, rms in evidence.first_weights.items()
        if rms < CLOSED_GATE and not name.endswith("bias")
    }
    first = evidence.at("grad_norm", int(evidence.steps[0]))
    return {
        site.name
        for site in sites
        if evidence.order(site.name) in gates or (gates and first.get(site.name) == 0)
    }


def _describe(evidence: Evidence, silent: list[Site], trainable: list[Site], step: int) -> Finding:
    silent.sort(key=lambda site: evidence.order(site.name))
    names = {site.name for site in silent}
    touched = list(dict.fromkeys(filter(None, map(evidence.layout.block_of, silent))))
    alive = {evidence.layout.block_of(site) for site in trainable if site.name not in names}
    whole = [block for block in touched if block not in alive]
    advice = (
        "If it should train, look for a `.detach()`, `no_grad`, `.data` or an operation without a "
        "backward between it and the loss. If it is unused, set `requires_grad=False`."
    )
    if whole:
        # A cut in the stream silences all that comes before it, so it follows the last of them.
        site = whole[-1]
        what = f"{len(whole)} whole blocks, up to {site}" if whole[1:] else f"all of {site}"
        advice = (
            f"Look for a `.detach()` or `no_grad` at the output of {site}, and check that it is "
            "called. Reentrant checkpointing with frozen inputs also does this: pass "
            "`use_reentrant=False`."
        )
    else:
        site = silent[0].name
        what = listing([site.name for site in silent], most=2)
    since = f", since step {step:,}" if len(evidence.steps) > 1 else ""
    return evidence.finding(
        "disconnected",
        _severity(evidence, silent, trainable, whole),
        site,
        step=step,
        message=f"No gradient reaches {len(silent):,} of {len(trainable):,} trainable tensors"
        f"{since}: {what}.",
        advice=advice,
        metric="grad_norm",
    )


def _severity(
    evidence: Evidence, silent: list[Site], trainable: list[Site], whole: list[str]
) -> Severity:
    info = evidence.run.info
    if info.kind == "snapshot" and info.weights == "trained":
        return "note"  # One stock loss need not use every part of a finished model.
    dropped = _explained(evidence, reasons.NOT_CALLED).keys() & whole
    if dropped and len(evidence.steps) < STEPS_TO_OPEN:
        return "note"  # Layer dropping skips blocks at random.
    inside = sum(site.block is not None for site in trainable) or len(trainable)
    nothing_trains = sum(site.block is not None for site in silent) == inside
    return "error" if nothing_trains or len(silent) == len(trainable) else "warning"
