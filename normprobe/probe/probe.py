"""The one line in a training loop."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from normprobe.errors import NormProbeError
from normprobe.probe.optimizers import Optimizers
from normprobe.probe.outlet import Sink
from normprobe.probe.schedule import Schedule, require_count
from normprobe.probe.session import Session
from normprobe.record import METRICS, Info, Run
from normprobe.structure import wrapper_chain
from normprobe.tensors import Scalar


class Probe:
    """Records a model's gradients, activations and parameter norms at every optimizer step.

    It attaches when constructed, and stays attached until `close()`. Values are those of the
    step's whole global batch: free of any loss scale, before clipping, and without padding.

    Args:
        model: The model, wrapped (DDP, compile, PEFT) or not.
        optimizer: One or a list. With none, call `step()` after each update.
        out: The run's folder. A run of this model stored there is continued. None keeps the run
            in memory.
        every: Record the full tier every this many steps (by default 10) after the first 20.
        detail_every: The same for the detail tier. None records it at the first step only.
        scaler: Any object with `get_scale()`. A `torch.amp.GradScaler` is found without it.
        blocks: One list of modules for each stack, in place of discovery.
        start_step: The first step's number, by default the one the optimizer's state shows.
        sinks: Callables that get a dict of each step's model and block scalars, with "step".
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        out: str | PathLike[str] | None = None,
        every: int | None = None,
        detail_every: int | None = 200,
        scaler: Any = None,
        blocks: Sequence[Sequence[nn.Module]] | None = None,
        start_step: int | None = None,
        sinks: Sequence[Sink] = (),
    ) -> None:
        name = model_name(model)
        if start_step is not None:
            require_count("start_step", start_step, 0)
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise NormProbeError(f"scaler must have get_scale(); got {type(scaler).__name__}.")
        if not isinstance(sinks, Iterable) or not all(map(callable, sinks := list(sinks))):
            raise NormProbeError("sinks must be a list of callables, such as sinks=[print].")
        if not isinstance(out, str | PathLike | None):
            raise NormProbeError(f"out must be a folder's path, or None; got {out!r}.")
        folder = None if out is None else Path(out).expanduser().absolute()
        self._session = Session(
            model,
            Optimizers(optimizer),
            info=Info(name=folder.name if folder else name, model=name),
            schedule=Schedule(Schedule.every if every is None else every, detail_every),
            folder=folder,
            scaler=scaler,
            blocks=blocks,
            start_step=None if start_step is None else int(start_step),
            sinks=sinks,
        )

    @property
    def run(self) -> Run:
        """The steps finished so far. Each access reads them anew."""
        return self._session.outlet.run()

    def log(self, loss: float | Tensor | None = None, **scalars: float | Tensor) -> None:
        """Record scalars for this step, before or just after its update. Repeats are averaged."""
        for name, value in (scalars if loss is None else {"loss": loss, **scalars}).items():
            if name == "step" or (name in METRICS and name not in ("loss", "lr")):
                raise NormProbeError(
                    f"The probe records {name!r} itself. Log yours by another name."
                )
            self._session.log(name, _as_scalar(name, value))

    def step(self) -> None:
        """End the step, in a loop that has no optimizer object. Call it after the update."""
        self._session.step_by_hand()

    def close(self) -> None:
        """Store what is waiting, and leave the model as it was. Safe to call twice."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def model_name(model: nn.Module) -> str:
    if not isinstance(model, nn.Module):
        raise NormProbeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    if next(model.parameters(), None) is None:
        raise NormProbeError(
            f"{type(model).__name__} has no parameters, so there is nothing to probe."
        )
    return type(wrapper_chain(model)[-1]).__name__


def _as_scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().reshape(())
        plain = type(value) is Tensor and not value.is_cpu and not value.is_mps
        return value.double().clone() if plain else float(value)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise NormProbeError(f"{name} must be one number; got {value!r:.80}.") from None
