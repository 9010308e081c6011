"""Charts along the depth of each stack, with a step picker."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from normprobe.record import METRICS
from normprobe.report import profiles, theme
from normprobe.report.chart import Axis, Chart, Lines
from normprobe.report.profiles import Profile
from normprobe.report.subject import BLOCK, Group, Steps, Subject

#: A panel of more named parameters than this needs the whole width.
_MOST_NAMES_BESIDE = 10


@dataclass(frozen=True)
class _Panel:
    """A panel whose steps are yet to be picked."""

    title: str
    x: Axis
    y: Axis
    steps: Steps
    points: int
    read: Callable[[Sequence[int]], list[Profile]]


def gradient(subject: Subject) -> Iterator[Chart | None]:
    groups = subject.groups("grad_norm")
    stacks = [group for group in groups if group.stack]
    # Blocks that share their weights have no gradient of their own, but their stream has.
    sharing = [g for g in subject.groups("act_grad_norm") if g.stack and g not in stacks]
    panels = [
        *_of_groups(subject, "grad_norm", stacks),
        *_of_groups(subject, "act_grad_norm", sharing),
    ]
    caption = (
        "The norm of each block's gradient, before clipping. Block 0 is nearest the input. On "
        "this log axis, a straight slope is exponential growth or decay, and level is even."
    )
    if sharing:
        caption += " Where blocks have no weights of their own to train, it is that of the stream."
    yield _chart(subject, "gradient-by-depth", "Gradient by depth", panels, caption)
    if not stacks:
        panels = [*_of_groups(subject, "grad_norm", groups)]
        yield _chart(subject, "gradient-by-parameter", "Gradient by parameter", panels, "")


def activations(subject: Subject) -> Chart | None:
    metrics = ("act_rms", "act_max", "act_median")

    def read(group: Group, steps: Sequence[int]) -> list[Profile]:
        labels = ("RMS", "largest", "median")
        return [
            replace(profiles.of_group(subject.run, metric, group, steps, label), pen=pen)
            for metric, label, pen in zip(metrics, labels, map(theme.series, range(3)), strict=True)
        ]

    panels = [
        replace(panel, y=replace(panel.y, label="activation"), read=partial(read, group))
        for panel, group in zip(
            _of_groups(subject, "act_rms"), subject.groups("act_rms"), strict=True
        )
    ]
    caption = (
        "The residual stream as it leaves each block, in absolute value. It grows with depth under "
        "Pre-LN, and stays near 1 under Post-LN. A wide gap above the RMS is a few huge values."
    )
    return _chart(subject, "activation-by-depth", "Activation scale by depth", panels, caption)


def inside_blocks(subject: Subject) -> Chart | None:
    kinds = {
        "gradient of the weights": _of_roles(subject, "grad_norm", "grad_rms"),
        "size of each branch": _of_modules(subject, "branch_ratio"),
        "gradient of the stream": _of_groups(subject, "act_grad_norm", pen=theme.MUTED),
    }
    panels = _by_stack(subject, kinds)
    caption = (
        "A branch's size is its RMS over that of the stream leaving its block: far below 1, the "
        "block changes little, and far above 1, it drowns what came before."
    ) * ("branch_ratio" in subject.run.metrics)
    return _chart(subject, "inside-the-blocks", "Inside the blocks", panels, caption, ghost=False)


def weights(subject: Subject) -> Iterator[Chart | None]:
    panels = [*_of_roles(subject, "param_norm", "param_rms")]
    panels += _of_groups(subject, "adapter_norm", pen=theme.MUTED)
    loose = [*_of_groups(subject, "param_rms", [subject.loose], theme.MUTED)]
    caption = "The root mean square of the weights, so that tensors of any size compare."
    if not panels or len(subject.loose.sites) <= _MOST_NAMES_BESIDE:
        panels, loose = panels + loose, []
    yield _chart(subject, "weight-scale", "Weight scale", panels, caption, ghost=False)
    title = "Weight scale by parameter"
    yield _chart(subject, "weight-scale-by-parameter", title, loose, "", ghost=False)


def detail(subject: Subject) -> Iterator[Chart | None]:
    for name, title, metrics in (
        ("attention", "Attention", ("attn_logit_max", "attn_entropy")),
        ("stream", "The stream", ("block_cosine", "token_similarity", "act_kurtosis")),
        ("norms", "Around each norm", ("norm_in_rms", "norm_in_grad_norm", "norm_out_grad_norm")),
    ):
        find = _of_groups if name == "stream" else _of_modules
        by_metric = {metric: list(find(subject, metric)) for metric in metrics}
        caption = " ".join(
            f"{theme.capitalized(METRICS[metric].label)}: {METRICS[metric].formula}."
            for metric, panels in by_metric.items()
            if panels
        )
        panels = _by_stack(subject, {subject.label(m): found for m, found in by_metric.items()})
        yield _chart(subject, f"detail-{name}", title, panels, caption, ghost=name == "stream")


def _by_stack(subject: Subject, kinds: Mapping[str, Iterable[_Panel]]) -> list[_Panel]:
    """Titled by kind. The panels of a stack stand together, so that each stack makes a row."""
    order = {stack.name: index for index, stack in enumerate(subject.stacks)}
    found = [(kind, panel) for kind, panels in kinds.items() for panel in panels]
    return [
        replace(panel, title=f"{panel.title}: {kind}" if len(order) > 1 else kind)
        for kind, panel in sorted(found, key=lambda pair: order.get(pair[1].title, len(order)))
    ]


def _of_groups(
    subject: Subject,
    metric: str,
    groups: Sequence[Group] | None = None,
    pen: theme.Pen = theme.SINGLE,
) -> Iterator[_Panel]:
    def read(group: Group, steps: Sequence[int]) -> list[Profile]:
        return [replace(profiles.of_group(subject.run, metric, group, steps), pen=pen)]

    for group in subject.groups(metric) if groups is None else groups:
        steps, y = subject.steps_of(metric, group.sites), subject.axis(metric)
        if len(steps):
            yield _Panel(group.title, group.axis, y, steps, len(group.sites), partial(read, group))


def _of_modules(subject: Subject, metric: str) -> Iterator[_Panel]:
    for stack in subject.stacks:
        read = partial(profiles.of_modules, subject.run, metric, stack)
        if found := read([]):
            steps = subject.steps_of(metric, found[0].table.sites)
            points = sum(len(profile.places) for profile in found)
            yield _Panel(stack.name, BLOCK, subject.axis(metric), steps, points, read)


def _of_roles(subject: Subject, norm: str, rms: str) -> Iterator[_Panel]:
    for stack in subject.stacks:
        read = partial(profiles.of_roles, subject.run, norm, stack)
        steps = subject.steps_of(norm, stack.blocks)
        if len(steps) and (found := read([])):
            points = len(found) * len(stack.blocks)
            yield _Panel(stack.name, BLOCK, subject.axis(rms), steps, points, read)


def _chart(
    subject: Subject,
    name: str,
    title: str,
    panels: Sequence[_Panel],
    caption: str,
    *,
    ghost: bool = True,
) -> Chart | None:
    """With `ghost`, a panel of one line keeps the first step in view beside the picked one."""
    panels = [panel for panel in panels if len(panel.steps)]
    if not panels:
        return None
    # Panels of different tiers meet at the steps of the sparsest.
    available = min((panel.steps for panel in panels), key=len)
    shown = int(subject.sound(available)[-1])
    wanted = [shown, *(finding.step for finding in subject.findings)]
    steps = profiles.picker_steps(available, wanted, sum(panel.points for panel in panels))
    drawn = []
    for panel in panels:
        found = [profile for profile in panel.read(steps) if not profile.table.empty]
        follows = ghost and len(found) == 1 and len(steps) > 1
        frames = [
            [profile.line(step, f"step {step:,}" if follows else "") for profile in found]
            for step in steps
        ]
        first = [p.line(steps[0], f"at the start (step {steps[0]:,})", theme.FAINT) for p in found]
        lines = [*(first if follows else []), *frames[steps.index(shown)]]
        drawn.append(Lines(panel.title, lines, panel.x, panel.y, frames=frames))
    return Chart(
        name, title, drawn, caption, steps=steps, step=shown if len(subject.run.steps) > 1 else None
    )
