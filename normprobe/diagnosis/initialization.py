"""A bad start: logits far too large, or a tensor far from its peers in other blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.words import count, number, times
from normprobe.record import MODEL, Site

#: A uniform guess costs ln(classes), and usual initializations add less than 1 to that.
LOSS_OVER_UNIFORM = 2.0
#: Usual initializations give logits an RMS of 0.1 to 1.5. From 5 on, the softmax is saturated.
LOGIT_RMS = 5.0
#: Below this the logits cannot be what makes a loss high: it is summed, or no cross-entropy.
SMALL_LOGITS = 2.0
#: Fresh peers agree within a few percent, or change smoothly where depth scales them.
FRESH_PEER_GAP = 8.0
#: Trained peers drift tens of times apart. This gap means a tensor that was never loaded.
TRAINED_PEER_GAP = 1000.0
#: A gap to the next block that no scaling by depth explains: 1/depth gives at most 2.
NEIGHBOUR_GAP = 3.0
#: The RMS of fewer random values can be far from its peers by chance.
FEWEST_ELEMENTS = 16


def bad_init(evidence: Evidence) -> Iterator[Finding]:
    peers = _peers(evidence)
    logits = _logit_scale(evidence)
    if not peers and logits is None:
        raise Unchecked("needs the weights of two blocks, or the logits, at the first step")
    yield from _large_logits(evidence, logits)
    yield from _odd_tensors(evidence, peers)


def _logit_scale(evidence: Evidence) -> tuple[str, float] | None:
    if len(evidence.forward_steps) == 0 or not evidence.starts_fresh:
        return None
    scales = evidence.at("act_rms", int(evidence.run.steps[0]))
    heads = [(n, rms) for n, rms in scales.items() if evidence.sites[n].role == "head"]
    return heads[-1] if heads and math.isfinite(heads[-1][1]) else None


def _large_logits(evidence: Evidence, logits: tuple[str, float] | None) -> Iterator[Finding]:
    if len(evidence.forward_steps) == 0 or not evidence.starts_fresh:
        return
    step = int(evidence.run.steps[0])
    loss = evidence.at("loss", step).get(MODEL, math.nan)
    classes = evidence.run.info.classes or 0
    if logits is None:
        # A head written as `x @ embedding.weight.T` is no module, but its scale can be foreseen.
        tables = [
            s for s in evidence.parameters if s.role == "embedding" and len(s.shape or ()) == 2
        ]
        if not tables or math.isnan(loss):
            return
        table = max(tables, key=lambda site: site.numel)
        classes, width = table.shape or (0, 0)
        site, rms = table.name, evidence.first_weights.get(table.name, 0) * math.sqrt(width)
        if not LOGIT_RMS < rms < loss:
            return
    else:
        site, rms = logits
    uniform = math.log(classes) if classes > 1 else math.nan
    costly = loss > LOSS_OVER_UNIFORM * uniform and rms > SMALL_LOGITS
    # Logits that are masked or share an offset have a large RMS, and a normal loss.
    if costly or (rms > LOGIT_RMS and not loss < 1.5 * uniform):
        scale = f"have an RMS of {number(rms)}" if logits else f"would be {number(rms)} in RMS"
        cost = f", and the loss is {number(loss)} where guessing gives {number(uniform)}"
        yield evidence.finding(
            "bad-init",
            "warning",
            site,
            step=step,
            message=f"The first logits from {site} {scale}{cost if costly else ''}.",
            advice="Initialize the head with a standard deviation of 0.02 or 1/√width, and put a "
            "norm before it. If it is tied, do that to the embedding: `nn.Embedding` starts at 1.",
            metric="loss" if costly else "act_rms",
        )


def _peers(evidence: Evidence) -> list[list[Site]]:
    """Tensors of one name and shape across the blocks of a stack."""
    groups: dict[object, list[Site]] = defaultdict(list)
    for site in evidence.parameters:
        known = math.isfinite(evidence.first_weights.get(site.name, math.nan))
        if site.block is not None and known and site.numel >= FEWEST_ELEMENTS:
            groups[site.stack, evidence.path_in_block(site), site.shape].append(site)
    return [sorted(g, key=lambda site: site.block or 0) for g in groups.values() if len(g) > 1]


def _odd_tensors(evidence: Evidence, peers: list[list[Site]]) -> Iterator[Finding]:
    limit = FRESH_PEER_GAP if evidence.starts_fresh else TRAINED_PEER_GAP
    weights = evidence.first_weights
    matrices = [weights[s.name] for group in peers for s in group if len(s.shape or ()) > 1]
    odd = []
    for group in peers:
        rms = np.array([weights[site.name] for site in group])
        is_matrix = len(group[0].shape or ()) > 1
        usual = float(np.median(rms))
        if len(group) == 2:
            # Two peers have no majority: trust the one nearer to what such tensors usually are.
            expected = np.median(matrices) if is_matrix else float(group[0].name.endswith("weight"))
            gaps = [_gap(value, expected) if expected else value for value in rms]
            usual = float(rms[np.argmin(gaps)])
        for index, site in enumerate(group):
            neighbours = rms[max(index - 1, 0) : index + 2]
            if not is_matrix and (usual == 0 or not evidence.starts_fresh):
                # A bias or gate may rightly be near 0 in one block, but not huge.
                gap = rms[index] / max(usual, 0.1)
            else:
                gap = _gap(rms[index], usual)
            if gap > limit and max(_gap(rms[index], n) for n in neighbours) > NEIGHBOUR_GAP:
                odd.append((gap, site.name, usual))
    if odd:
        _, name, usual = max(odd, key=lambda entry: entry[0])
        size = "is all zeros" if weights[name] == 0 else f"has an RMS of {number(weights[name])}"
        ratio = f" ({times(weights[name] / usual)} theirs)" if weights[name] * usual else ""
        others = f" So far off too: {count(len(odd) - 1, 'other tensor')}." if odd[1:] else ""
        yield evidence.finding(
            "bad-init",
            "warning",
            name,
            step=int(evidence.run.steps[0]),
            message=f"{name} {size} at the start, where its peers in other blocks have "
            f"{number(usual)}{ratio}.{others}",
            advice="Check that initialization or loading reaches this tensor. Modules built on "
            "the meta device, or added after the init function ran, are often missed.",
            metric="param_rms",
        )


def _gap(a: float, b: float) -> float:
    low, high = sorted((float(a), float(b)))
    return 1.0 if low == high else math.inf if low == 0 else high / low
