"""The depth profile that a run has settled into, which is the one that the findings judge."""

from dataclasses import dataclass

import numpy as np

from normprobe.diagnosis import depth_profile
from normprobe.diagnosis.depth import WINDOW
from normprobe.diagnosis.windows import Floats, Steps, log_of_positive, window_medians, window_size
from normprobe.record import Stack
from normprobe.report.subject import Subject


@dataclass(frozen=True)
class Settled:
    """`values[i]` is the median gradient of block `blocks[i]` over `steps`, the last few."""

    metric: str
    steps: Steps
    blocks: Steps
    values: Floats

    @property
    def ratio(self) -> float:
        return float(self.values[0]) / float(self.values[-1])

    @property
    def when(self) -> str:
        first, last = self.steps[[0, -1]]
        return f"at step {last:,}" if first == last else f"median of steps {first:,}–{last:,}"


def settled_gradient(subject: Subject, stack: Stack) -> Settled | None:
    """None unless two blocks have a gradient at some sound step."""
    for metric in ("grad_norm", "act_grad_norm"):
        steps = subject.sound(subject.steps_of(metric, stack.blocks))
        table = subject.run.table(metric, stack.blocks, steps)
        logs = log_of_positive(table.values)
        usable = np.isfinite(logs).sum(axis=1) > 1
        steps, logs = table.steps[usable], logs[usable]
        judged = depth_profile(subject.run, stack.name, int(steps[-1])) if len(steps) else None
        if judged and judged.metric == metric:
            size = window_size(len(steps), WINDOW)
            last = slice(-size - len(steps) % size, None)
            medians = window_medians(logs[last], size)[-1]
            blocks = np.flatnonzero(np.isfinite(medians))
            return Settled(metric, steps[last], blocks, np.exp(medians[blocks]))
    return None
