"""Dead rows: embeddings that are near zero though the data uses them, and idle experts."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.windows import Flags, Steps, final_streak
from normprobe.diagnosis.words import count, listing, number
from normprobe.record import reasons

#: Rows of a working table lie within a factor of about 10. A norm that follows a row this far
#: under the median multiplies its gradient by as much.
DEAD_ROW = 1e-3
#: An expert is idle if no measured step used it, in a run of at least this many.
FEWEST_STEPS = 5
#: One that worked at first must miss this many, and twice its longest earlier pause.
IDLE_STEPS = 10

_EXPERT = re.compile(r".*experts?[._]\d+(?=\.)")


def expert_of(name: str) -> str | None:
    """The expert module that a parameter belongs to, where each expert has its own."""
    match = _EXPERT.match(name)
    return match.group() if match else None


def dead_rows(evidence: Evidence) -> Iterator[Finding]:
    experts = _expert_use(evidence) if len(evidence.steps) >= FEWEST_STEPS else {}
    if not experts and not evidence.measured("row_norm_median"):
        raise Unchecked("needs an embedding's row norms, or experts over several steps")
    yield from _embedding_rows(evidence)
    yield from _idle_experts(evidence, experts)


def _embedding_rows(evidence: Evidence) -> Iterator[Finding]:
    with_data = bool(evidence.measured("used_row_norm_min"))
    metric = "used_row_norm_min" if with_data else "row_norm_min"
    # Without data there is no telling whether a row is used, and only the latest weights matter.
    steps = evidence.forward_steps
    table = evidence.run.table(metric, steps=steps if with_data else steps[-1:])
    medians = evidence.values("row_norm_median", table.sites, table.steps)
    for row, column in np.argwhere(table.values < DEAD_ROW * medians)[:1]:
        site = table.sites[column]
        subject = "The data uses a near-zero row of" if with_data else "There is a near-zero row in"
        doubt = "" if with_data else " It is harmless if it is padding or is never used."
        yield evidence.finding(
            "dead-rows",
            "warning" if with_data else "note",
            site,
            step=int(table.steps[row]),
            message=f"{subject} {site}: its norm is {number(table.values[row, column])}, against "
            f"a median of {number(medians[row, column])}.{doubt}",
            advice="Such rows are usually reserved or added tokens that were never trained; "
            "`weight.norm(dim=1).argsort()` lists them first. Before training on them, set them "
            "to the mean of the other rows.",
            metric=metric,
        )


def _expert_use(evidence: Evidence) -> dict[str, tuple[str, Steps, Flags]]:
    """By expert: a site of it, the steps measured, and at which of them it had a gradient."""
    use = {}
    stacked = evidence.table("expert_grad_norm")
    for column, name in enumerate(stacked.sites):
        tensor, _, index = name.rpartition("[")
        rows = stacked.present[:, column]
        expert = f"{tensor.rpartition('.')[0]}[{index}"
        use[expert] = (name, stacked.steps[rows], stacked.values[rows, column] > 0)
    trainable = {*evidence.measured("grad_norm")}
    trainable |= {e.site for e in evidence.run.unmeasured if e.reason == reasons.NO_GRADIENT}
    trainable -= {e.site for e in evidence.run.unmeasured if e.reason == reasons.FROZEN}
    members: dict[str, list[str]] = defaultdict(list)
    for site in evidence.parameters:
        if (module := expert_of(site.name)) and site.name in trainable:
            members[module].append(site.name)
    for module, names in members.items():
        used = np.nansum(evidence.values("grad_norm", names, evidence.steps), axis=1) > 0
        use[module] = (names[0], evidence.steps, used)
    return use


def _idle_experts(
    evidence: Evidence, use: dict[str, tuple[str, Steps, Flags]]
) -> Iterator[Finding]:
    idle, working = {}, set()
    for expert, (site, steps, used) in use.items():
        streak = int(final_streak(~used)) if len(used) else 0
        pause = int(np.diff(np.flatnonzero(used), prepend=-1).max(initial=0))
        if streak >= (max(IDLE_STEPS, 2 * pause) if used.any() else FEWEST_STEPS):
            idle[expert] = int(steps[-streak])
        else:
            working.add(evidence.order(site))
    # Where no expert of a block works, the block is disconnected, and that rule says so.
    names = [expert for expert in idle if evidence.order(use[expert][0]) in working]
    if names:
        names.sort(key=idle.__getitem__)
        site = use[names[0]][0]
        yield evidence.finding(
            "dead-rows",
            "warning",
            site,
            step=idle[names[0]],
            message=f"No token goes to {len(names):,} of {count(len(use), 'expert')}, the first "
            f"since step {idle[names[0]]:,}: {listing(names)}.",
            advice="Add or strengthen the router's load-balancing loss, and check the router's "
            "initialization and bias.",
            metric="expert_grad_norm" if evidence.sites[site].kind == "expert" else "grad_norm",
        )
