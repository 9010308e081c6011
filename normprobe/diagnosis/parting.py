"""Where two runs part."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis.evidence import Evidence
from normprobe.diagnosis.windows import (
    Flags,
    Floats,
    Steps,
    log_of_positive,
    window_medians,
    window_size,
)
from normprobe.diagnosis.words import number
from normprobe.record import MODEL, Run, metric_label

#: The factor between two runs that counts, by metric. Seeds alone move a block's gradient by up
#: to about 3, its activations by less, and its weights hardly at all.
GAPS = {"act_rms": 3.0, "grad_norm": 5.0, "param_norm": 1.5}
#: Steps under one median, so that a single odd batch does not part two runs.
WINDOW = 10


@dataclass(frozen=True)
class Divergence:
    """The first step at which two runs differ for a while. The place is named as in the first."""

    stack: str | None
    block: int | None
    step: int
    metric: str
    message: str


def divergence(run_a: Run, run_b: Run) -> Divergence | None:
    """None where the runs stay alike on all the steps that both have.

    Stacks are paired by name, else in forward order, and their blocks by relative depth.
    """
    runs = Evidence(run_a), Evidence(run_b)
    common = np.intersect1d(run_a.steps, run_b.steps)
    steps = np.setdiff1d(common, np.union1d(runs[0].skipped, runs[1].skipped))
    found = [
        parting
        for metric in GAPS
        for pairs in _paired_sites(run_a, run_b)
        if (parting := _parting(runs, metric, pairs, steps))
    ]
    return min(found, key=lambda parting: parting.step, default=None)


def _paired_sites(run_a: Run, run_b: Run) -> Iterator[list[tuple[str, str]]]:
    ours, theirs = run_a.layout.stacks, run_b.layout.stacks
    by_name = [(a, b) for a in ours for b in theirs if a.name == b.name]
    for a, b in by_name or zip(ours[::-1], theirs[::-1], strict=False):
        depths = np.linspace(0, 1, min(len(a.blocks), len(b.blocks))).tolist()
        yield [
            (a.blocks[round(at * (len(a.blocks) - 1))], b.blocks[round(at * (len(b.blocks) - 1))])
            for at in depths
        ]
    if not (ours and theirs):
        yield [(MODEL, MODEL)]


def _parting(
    runs: tuple[Evidence, Evidence], metric: str, pairs: list[tuple[str, str]], steps: Steps
) -> Divergence | None:
    sites = list(zip(*pairs, strict=True))
    for evidence, names in zip(runs, sites, strict=True):
        steps = evidence.run.table(metric, names, steps).steps
    if len(steps) == 0:
        return None
    a, b = (e.run.table(metric, names, steps) for e, names in zip(runs, sites, strict=True))
    gaps = log_of_positive(a.values) - log_of_positive(b.values)
    broken = a.present & b.present & (np.isfinite(a.values) != np.isfinite(b.values))
    apart = broken | _lasting(gaps, np.log(GAPS[metric]))
    if not apart.any():
        return None
    row = int(apart.any(axis=1).argmax())
    # Activations carry a difference to all later blocks, so the first block is its source.
    sizes = np.where(broken[row], np.inf, np.abs(gaps[row]))
    column = int(np.argmax(apart[row] if metric == "act_rms" else np.where(apart[row], sizes, 0)))
    ours, theirs = (e.sites[name] for e, name in zip(runs, pairs[column], strict=True))
    where = "" if ours.block is None else f", in block {ours.block} of {ours.stack}"
    other = "" if theirs.block == ours.block else f" (its block {theirs.block})"
    message = (
        f"The runs part at step {steps[row]:,}{where}: the {metric_label(metric)} is "
        f"{number(a.values[row, column])} in {runs[0].run.info.name} and "
        f"{number(b.values[row, column])} in {runs[1].run.info.name}{other}."
    )
    return Divergence(ours.stack, ours.block, int(steps[row]), metric, message)


def _lasting(gaps: Floats, limit: float) -> Flags:
    """The cells past `limit` that lie in, or just before, a window whose median is past it."""
    size = window_size(len(gaps), WINDOW)
    held = np.abs(window_medians(gaps, size)) > limit
    rows = np.arange(len(gaps))
    own, coming = (np.minimum(at // size, len(held) - 1) for at in (rows, rows + size // 2))
    return np.asarray((np.abs(gaps) > limit) & (held[own] | held[coming]))
