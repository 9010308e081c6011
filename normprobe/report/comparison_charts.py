"""Depth profiles of several runs in one panel, also where their depths differ."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from normprobe.record import Stack
from normprobe.report import profiles
from normprobe.report.chart import Axis, Chart, Lines
from normprobe.report.subject import BLOCK, MOST_STACKS, Subject, group_of

Pairing = list[tuple[Subject, Stack]]

PROFILES = {
    "grad_norm": ("gradient-by-depth", "Gradient by depth"),
    "act_rms": ("activation-by-depth", "Activation scale by depth"),
    "param_rms": ("weight-scale", "Weight scale by depth"),
}
DETAIL = ("attn_logit_max", "attn_entropy", "block_cosine", "token_similarity")
_RELATIVE = Axis("relative depth: 0 is the first block, 1 the last")


def paired_stacks(subjects: Sequence[Subject]) -> list[Pairing]:
    """By name where a run has the same names as the one with most stacks, else from the end."""
    names = [stack.name for stack in max(subjects, key=lambda s: len(s.stacks)).stacks]
    pairings: list[Pairing] = [[] for _ in names]
    for subject in subjects:
        by_name = all(stack.name in names for stack in subject.stacks)
        for index, stack in enumerate(subject.stacks, start=-len(subject.stacks)):
            pairings[names.index(stack.name) if by_name else index].append((subject, stack))
    return pairings[:MOST_STACKS]


def by_depth(subjects: Sequence[Subject], name: str, title: str, *metrics: str) -> Chart | None:
    wanted = [
        (metric, having)
        for metric in metrics
        for pairing in paired_stacks(subjects)
        if (having := [pair for pair in pairing if _profile(*pair, metric, [])])
    ]
    own = {
        subject: subject.steps_of(metric, found.table.sites)
        for metric, pairing in wanted
        for subject, stack in pairing
        if (found := _profile(subject, stack, metric, []))
    }
    own = {subject: steps for subject, steps in own.items() if len(steps)}
    if not own:
        return None
    common = reduce(np.intersect1d, (subject.sound(steps) for subject, steps in own.items()))
    if len(common):
        points = sum(len(stack.blocks) for _, pairing in wanted for _, stack in pairing)
        shown = dict.fromkeys(own, int(common[-1]))
        steps = profiles.picker_steps(reduce(np.union1d, own.values()), common[-1:], points)
        early = steps[-1] > common[-1]
        caption = "Drawn at the last step that every run reached without a NaN." * bool(early)
    else:
        shown = {subject: int(subject.sound(steps)[-1]) for subject, steps in own.items()}
        steps, caption = [], "The runs share no step, so each is drawn at its own last."
    panels = [depth_panel(metric, pairing, shown, steps) for metric, pairing in wanted]
    if len(metrics) > 1:
        stacks = len(paired_stacks(subjects)) > 1
        panels = [replace(p, title=f"{p.title}: " * stacks + p.y.label) for p in panels]
    step = int(common[-1]) if steps and any(len(s.run.steps) > 1 for s in subjects) else None
    return Chart(name, title, panels, caption, steps=steps, step=step)


def _profile(
    subject: Subject, stack: Stack, metric: str, steps: Sequence[int]
) -> profiles.Profile | None:
    if not set(stack.blocks).isdisjoint(subject.sites(metric)):
        return profiles.of_group(subject.run, metric, group_of(stack), steps)
    # Attention is measured at each block's first attention branch, and not at the block.
    return next(iter(profiles.of_modules(subject.run, metric, stack, steps)), None)


def depth_panel(
    metric: str, pairing: Pairing, shown: dict[Subject, int], steps: list[int]
) -> Lines:
    relative = len({len(stack.blocks) for _, stack in pairing}) > 1
    drawn = []
    for subject, stack in pairing:
        if subject in shown and (
            found := _profile(subject, stack, metric, [*steps, shown[subject]])
        ):
            found = found.relative(len(stack.blocks)) if relative else found
            drawn.append((replace(found, label=subject.name, pen=subject.pen), shown[subject]))
    names = list(dict.fromkeys(stack.name for _, stack in pairing))
    return Lines(
        " / ".join(names[:3]) + " / …" * (len(names) > 3),
        [profile.line(step) for profile, step in drawn],
        _RELATIVE if relative else BLOCK,
        pairing[0][0].axis(metric),
        frames=[[profile.line(step) for profile, _ in drawn] for step in steps],
    )
