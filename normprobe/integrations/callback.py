"""What the Trainer callbacks have in common."""

import inspect
from os import PathLike
from typing import Any

from torch import nn

from normprobe.errors import NormProbeError
from normprobe.probe import Probe
from normprobe.record import Run


class ProbeHolder:
    """Takes `Probe`'s keyword arguments, and makes the probe when training starts."""

    def __init__(self, out: str | PathLike[str] | None = None, **options: Any) -> None:
        if unknown := options.keys() - inspect.signature(Probe).parameters.keys():
            raise NormProbeError(f"Probe has no option {min(unknown)!r}.")
        self._options = {"out": out, **options}
        self.probe: Probe | None = None

    @property
    def run(self) -> Run:
        if self.probe is None:
            raise NormProbeError("There is no run yet: training has not started.")
        return self.probe.run

    def _attach(self, model: nn.Module, optimizer: Any, step: int) -> None:
        self._detach()
        self.probe = Probe(model, optimizer, **{"start_step": step, **self._options})

    def _detach(self) -> None:
        if self.probe is not None:
            self.probe.close()

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer is pickled with its callbacks, and a live probe stays behind.
        return {**vars(self), "probe": None}
