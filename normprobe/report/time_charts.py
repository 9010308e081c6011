"""Charts over the steps of one run or several: whole-model curves, and block × step heatmaps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normprobe.record import METRICS, MODEL
from normprobe.report.chart import Axis, Chart, Heatmap, Line, Lines, Mark, Style
from normprobe.report.subject import Group, Subject

_CURVES = ("loss", "batch_loss", "grad_norm", "lr", "update_ratio", "clip_factor", "loss_scale")
_COMPARED = ("param_norm", "distance")
MOST_SCALARS = 12
_MOST_MARKS, _MOST_HEATMAP_RUNS = 3, 24
#: A loss that spans more than this factor gets a log axis, and so does a user's scalar.
_WIDE_RANGE = 30

HEATMAPS = {
    "grad_norm": ("gradient-heatmap", "Gradient over time"),
    "act_rms": ("activation-heatmap", "Activation scale over time"),
    "update_ratio": ("update-ratio", "Update ratio over time"),
}


_READING = {
    "grad_norm": "A bright column is a spike, and a row that goes dark has lost its gradient.",
    "act_rms": "Growth that starts in one block shows in that row and in all above it.",
    "update_ratio": "It tells how far one step moves the weights, beside their size.",
}


def step_axis(subjects: Sequence[Subject]) -> Axis:
    axes = [subject.step_axis for subject in subjects]
    return next((axis for axis in axes if axis.scale == "log-count"), axes[0])


def curves(subjects: Sequence[Subject], marks: Sequence[Mark] = ()) -> Chart | None:
    metrics = _CURVES + (_COMPARED if len(subjects) > 1 else ())
    return _curves(subjects, "whole-model", "The whole model", metrics, marks)


def logged_scalars(subjects: Sequence[Subject]) -> Chart | None:
    names = list(dict.fromkeys(m for s in subjects for m in s.run.metrics if m not in METRICS))
    title = "Logged with the run"
    if len(names) > MOST_SCALARS:
        title += f", the first {MOST_SCALARS} of {len(names):,}"
    return _curves(subjects, "logged-scalars", title, names[:MOST_SCALARS], ())


def finding_marks(subject: Subject, group: Group | None = None) -> list[Mark]:
    """Where errors and warnings begin: on the whole model, or among the blocks of a stack."""
    marks: dict[int, Mark] = {}
    for finding in subject.findings:
        here = group is None or (group.stack and group.stack.name) == finding.stack
        if finding.severity != "note" and finding.step is not None and here:
            block = None if group is None else finding.block
            marks.setdefault(finding.step, Mark(finding.id, finding.step, block, alarm=True))
    return list(marks.values())[:_MOST_MARKS]


def heatmaps(subjects: Sequence[Subject], metric: str) -> Chart | None:
    panels = []
    ranked = sorted(subjects, key=lambda s: s.status[0] not in ("error", "warning"))
    for subject in (s for s in subjects if s in ranked[:_MOST_HEATMAP_RUNS]):
        groups = subject.groups(metric)
        for group in groups:
            table = subject.run.table(metric, group.sites)
            if len(table.steps) < 2:
                continue
            names = [subject.name] * (len(subjects) > 1)
            names += [group.title] * (len(groups) > 1 or not names)
            panels.append(
                Heatmap(
                    " · ".join(names),
                    table.steps,
                    table.values,
                    step_axis(subjects),
                    group.axis,
                    subject.axis(metric),
                    table.present,
                    finding_marks(subject, group),
                )
            )
    if not panels:
        return None
    colours = " or ".join(dict.fromkeys(panel.colour.label for panel in panels))
    caption = f"Colour is the {colours}, on a log scale. {_READING[metric]}"
    if len(subjects) > _MOST_HEATMAP_RUNS:
        caption += f" Only {_MOST_HEATMAP_RUNS} runs are drawn, those that need attention first."
    return Chart(*HEATMAPS[metric], panels, caption)


def _curves(
    subjects: Sequence[Subject],
    name: str,
    title: str,
    metrics: Sequence[str],
    marks: Sequence[Mark],
) -> Chart | None:
    panels = []
    for metric in metrics:
        having = [s for s in subjects if MODEL in s.sites(metric)]
        style: Style = "line" if metric == "lr" else "noisy"
        lines = [
            Line(s.name if len(subjects) > 1 else "", *s.series(metric), s.pen, style=style)
            for s in having
        ]
        if not any(np.size(line.x) > 1 for line in lines):
            continue
        values = np.concatenate([np.ravel(line.y) for line in lines])
        if metric == "clip_factor" and np.allclose(values, 1):
            continue
        y = max((subject.axis(metric) for subject in having), key=lambda axis: len(axis.label))
        if metric in ("loss", "batch_loss", "clip_factor") or metric not in METRICS:
            values = values[np.isfinite(values)]
            wide = len(values) and 0 < _WIDE_RANGE * values.min() < values.max()
            y = replace(y, scale="log" if wide else "linear")
        shown = marks if metric in ("loss", "grad_norm") else ()
        panels.append(Lines(y.label, lines, step_axis(subjects), replace(y, label=""), shown))
    return Chart(name, title, panels, shared=False) if panels else None
