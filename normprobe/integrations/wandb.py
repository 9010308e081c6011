"""A sink for Weights & Biases."""

from typing import Any

import wandb

from normprobe.errors import NormProbeError


class WandbSink:
    """`Probe(..., sinks=[WandbSink()])`. Values go under `normprobe/`, against `normprobe/step`.

    By default they go to a run of their own, beside the active one. Logging to yours moves its
    step counter on, and W&B then drops whatever you log with an earlier `step=`.
    """

    def __init__(self, run: Any = None) -> None:
        self._given = run
        #: The run that is logged to, from the first step on.
        self.run: Any = None

    def __call__(self, scalars: dict[str, float]) -> None:
        if self.run is None:
            self.run = self._given or _companion_run(wandb.run)
            self.run.define_metric("normprobe/*", step_metric="normprobe/step")
        self.run.log({f"normprobe/{name}": value for name, value in scalars.items()})

    def close(self) -> None:
        if self.run is not None and self.run is not self._given:
            self.run.finish()
        self.run = None


def _companion_run(active: Any) -> Any:
    if active is None:
        raise NormProbeError("No W&B run is active. Call wandb.init() before training.")
    return wandb.init(
        id=f"{active.id}-normprobe",
        resume=None if active.offline else "allow",
        name=f"{active.name or active.id}-normprobe",
        entity=active.entity,
        project=active.project,
        group=active.group,
        dir=active.settings.root_dir,
        mode=active.settings.mode,
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True),
    )
