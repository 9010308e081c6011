"""Checkpoints that repeat another, or that do not lie between their neighbours."""

from collections.abc import Iterator

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.finding import Finding, Unchecked
from normprobe.diagnosis.words import listing, number, place
from normprobe.record import MODEL

#: Training moves away from where it was, so two steps of a series span at least as much as
#: either alone. Swapping two checkpoints gives 0.5 of that on a straight path, 0.71 on a random.
DOUBLING_BACK = 0.8

_ADVICE = (
    "Check how the files were saved, named and copied, shard by shard, and leave this one out "
    "before reading growth from the series."
)


def broken_series(evidence: Evidence) -> Iterator[Finding]:
    sites = [MODEL, *evidence.blocks]
    table = evidence.table("distance", sites)
    if table.empty:
        raise Unchecked("needs a series of checkpoints")
    steps, moves = table.steps, table.values
    previous = evidence.run.steps[np.searchsorted(evidence.run.steps, steps) - 1]

    # A block that rests in one interval only was copied; a frozen one rests from some point on.
    moved = moves > 0
    between = np.maximum.accumulate(moved) & np.maximum.accumulate(moved[::-1])[::-1]
    between[:, 0] = True
    repeated = (moves == 0) & between
    if repeated.any():
        row, column = np.argwhere(repeated)[0]
        later = [f"{step:,}" for step in steps[repeated.any(axis=1)][1:]]
        part = f" in {place(evidence.sites[sites[column]])}" if column else ""
        yield evidence.finding(
            "broken-series",
            "warning",
            sites[column],
            step=int(steps[row]),
            message=f"The checkpoint at step {steps[row]:,} is identical to the one at step "
            f"{previous[row]:,}{part}."
            + (f" More repeats: step {listing(later)}." if later else ""),
            advice=_ADVICE,
            metric="distance",
        )

    spans = evidence.values("skip_distance", sites, steps)[1:]
    longer = np.maximum(moves[:-1], moves[1:])
    ratios = np.where(longer > 0, spans / longer, np.nan)
    if (ratios < DOUBLING_BACK).any():
        # A stray checkpoint upsets its neighbours' ratios too, but makes the longest detour.
        detours = np.where(ratios < DOUBLING_BACK, moves[:-1] + moves[1:] - spans, 0)
        row = np.unravel_index(detours.argmax(), detours.shape)[0]
        astray = np.flatnonzero(detours[row, 1:])
        everywhere = len(astray) == 0 or 2 * len(astray) > len(evidence.blocks)
        column = 0 if everywhere else int(astray[0]) + 1
        part = f" in {place(evidence.sites[sites[column]])}" if column else ""
        yield evidence.finding(
            "broken-series",
            "warning",
            sites[column],
            step=int(steps[row]),
            message=f"The checkpoint at step {steps[row]:,} is out of place{part}: it lies "
            f"{number(longer[row, column])} from one neighbour, while its neighbours at steps "
            f"{previous[row]:,} and {steps[row + 1]:,} are {number(spans[row, column])} apart.",
            advice=_ADVICE,
            metric="distance",
        )
