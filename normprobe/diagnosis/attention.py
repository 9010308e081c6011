"""Attention logits that grow until the softmax saturates."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Severity, Unchecked
from normprobe.diagnosis.windows import final_streak
from normprobe.diagnosis.words import count, number, times

#: Wortsman et al. (arXiv 2309.14322) saw damage from about 1e3, and divergence above 1e4.
HARMFUL_LOGIT = 1000.0
#: Healthy small models stay in the tens. Above this it counts if the entropy has collapsed too.
LARGE_LOGIT = 100.0
#: In nats, averaged over all heads: each query then reads fewer than two keys.
COLLAPSED_ENTROPY = 0.5
#: Growth over trained weights that is no longer a trait of the model they came from.
GROWTH = 3.0
#: width · RMS(W_q) · RMS(W_k) is the logits' standard deviation for independent unit inputs.
#: Trained models reach a few tens, so both this level and this growth are needed.
LARGE_WEIGHT_SCALE, WEIGHT_GROWTH = 30.0, 10.0

_QUERY_OR_KEY = re.compile(r"(^|[._])(w?[qk]|query|key)(_proj|_lin)?[._]weight$")
_FUSED = re.compile(r"(qkv|query_key_value|c_attn|in_proj)(_proj)?[._]weight$", re.IGNORECASE)
_QK_NORM = re.compile(r"(^|[._])(q|qk|query)_?(layer_?)?(norm|ln)|logit_scale")
_ADVICE = (
    "Normalize queries and keys (QK-norm), which bounds the logits. Failing that, lower the "
    "learning rate, lengthen the warm-up or put weight decay on the query and key weights."
)
_ADVICE_WITH_NORM = "QK-norm is in place, so its gains set this scale: put weight decay on them."
_ADVICE_AT_START = (
    "Check the 1/√(head width) factor, the scale of the query and key weights, and that this "
    "block's input is normalized. QK-norm bounds the logits whatever the cause."
)
_ADVICE_TRAINED = "Compute attention in fp32 or bf16, and watch these logits if you train further."


def attention_logit_growth(evidence: Evidence) -> Iterator[Finding]:
    logits = evidence.table("attn_logit_max")
    weights = _query_key_weights(evidence) if len(evidence.steps) > 1 else {}
    if logits.empty and not weights:
        raise Unchecked("needs attention logits, or query and key weights at several steps")
    found = [] if logits.empty else list(_from_logits(evidence))
    # Logits are measured rarely. The weights tell what happened since the last time.
    if weights and not any(finding.severity == "warning" for finding in found):
        since = evidence.steps[0] if logits.empty else logits.steps[-1]
        found = list(_from_weights(evidence, weights, since)) or found
    yield from found


def _from_logits(evidence: Evidence) -> Iterator[Finding]:
    table = evidence.table("attn_logit_max")
    logits = table.values
    entropy = evidence.values("attn_entropy", table.sites, table.steps)
    saturated = (logits > HARMFUL_LOGIT) | ((logits > LARGE_LOGIT) & (entropy < COLLAPSED_ENTROPY))
    acquired = saturated[-1] & (evidence.starts_fresh | (logits[-1] > GROWTH * logits[0]))
    if not saturated[-1].any():
        saturated = (logits > LARGE_LOGIT) & (logits > GROWTH * logits[0])  # On the way: a note.
    candidates = acquired if acquired.any() else saturated[-1]
    if not candidates.any():
        return
    column = int(np.argmax(np.where(candidates, logits[-1], 0)))
    row = len(logits) - int(final_streak(saturated[:, column]))
    site = table.sites[column]
    message = f"Attention logits in {site} reach {number(logits[-1, column])}"
    if row > 0:
        message += f" at step {table.steps[-1]:,}, up from {number(logits[0, column])}"
    message += "."
    if np.isfinite(entropy[-1, column]):
        message += f" The attention entropy is {number(entropy[-1, column])} nats."
    if candidates.sum() > 1:
        message += (
            f" The same holds in {count(int(candidates.sum()) - 1, 'other attention module')}."
        )
    if row == 0:
        advice = _ADVICE_AT_START if acquired.any() else _ADVICE_TRAINED
    else:
        advice = _ADVICE_WITH_NORM if _has_qk_norm(evidence) else _ADVICE
    yield evidence.finding(
        "attention-logit-growth",
        "warning" if acquired.any() else "note",
        site,
        step=int(table.steps[row]),
        message=message,
        advice=advice,
        metric="attn_logit_max",
    )


def _has_qk_norm(evidence: Evidence) -> bool:
    return any(_QK_NORM.search(name) for name, s in evidence.sites.items() if s.block is not None)


def _query_key_weights(evidence: Evidence) -> dict[str, tuple[str, str]]:
    """By attention module, the two weights whose product scales its logits."""
    if _has_qk_norm(evidence):
        return {}
    found: dict[str, list[str]] = defaultdict(list)
    for site in evidence.parameters:
        if site.block is not None and len(site.shape or ()) == 2:
            if match := _FUSED.search(site.name):
                found[site.name[: match.start()]] += [site.name] * 2
            elif match := _QUERY_OR_KEY.search(site.name):
                found[site.name[: match.start()]].append(site.name)
    known = evidence.first_weights.keys()
    return {m: (n[0], n[1]) for m, n in found.items() if len(n) == 2 and known >= set(n)}


def _from_weights(
    evidence: Evidence, weights: dict[str, tuple[str, str]], since: int
) -> Iterator[Finding]:
    queries, keys = (list(names) for names in zip(*weights.values(), strict=True))
    query = evidence.run.table("param_rms", queries, evidence.steps[evidence.steps >= since])
    if query.empty:
        return
    widths = [min(evidence.sites[name].shape or ()) for name in queries]
    scales = query.values * evidence.values("param_rms", keys, query.steps) * widths
    growth = scales / scales[0]
    grown = (scales > LARGE_WEIGHT_SCALE) & (growth > WEIGHT_GROWTH) & (growth < math.inf)
    if grown[-1].any():
        column = int(np.argmax(np.where(grown[-1], scales[-1], 0)))
        # Between checkpoints lies a whole training, in which healthy weights grow this much too.
        severity: Severity = "note" if evidence.run.info.kind == "checkpoints" else "warning"
        yield evidence.finding(
            "attention-logit-growth",
            severity,
            queries[column],
            step=int(query.steps[-final_streak(grown[:, column])]),
            message=f"The query and key weights of {list(weights)[column].rstrip('._')} have "
            f"scaled its logits up {times(growth[-1, column])} from step {query.steps[0]:,} to "
            f"step {query.steps[-1]:,}. They imply a spread of about "
            f"{number(scales[-1, column])}; the logits themselves were not measured then.",
            advice=_ADVICE,
            metric="param_norm",
        )
