"""A sink for Weights & Biases."""

from typing import Any

import wandb

from normprobe.errors import NormProbeError


class WandbSink:
    """`Probe(..., sinks=[WandbSink()])`. Logs to the given run, or to the active one.

    Values go under `normprobe/`, and are plotted against `normprobe/step`. They arrive after
    your own call for the same step, so they cannot share its counter: W&B would drop them.
    """

    def __init__(self, run: Any = None) -> None:
        self._run = run
        self._declared = False

    def __call__(self, scalars: dict[str, float]) -> None:
        if (run := self._run or wandb.run) is None:
            raise NormProbeError("No W&B run is active. Call wandb.init() before training.")
        if not self._declared:
            run.define_metric("normprobe/*", step_metric="normprobe/step")
            self._declared = True
        run.log({f"normprobe/{name}": value for name, value in scalars.items()})
