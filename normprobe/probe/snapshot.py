"""One forward and backward pass that leaves no mark on the model."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from normprobe.errors import NormProbeError
from normprobe.probe import private
from normprobe.probe.optimizers import Optimizers
from normprobe.probe.probe import model_name
from normprobe.probe.schedule import Schedule
from normprobe.probe.session import Session, other_sessions_paused
from normprobe.record import Info, Run

_Model = TypeVar("_Model", bound=nn.Module)


def snapshot(
    model: _Model,
    loss_fn: Callable[[_Model], Any],
    *,
    blocks: Sequence[Sequence[nn.Module]] | None = None,
) -> Run:
    """Measure every tier on one pass of `loss_fn(model)`, in the mode that the model is in.

    Weights, `.grad`, buffers and random state are left as they were. Use a real token loss: the
    mean square of a normalized output is nearly constant, so its gradient looks like vanishing.
    """
    name = model_name(model)
    if not callable(loss_fn):
        raise NormProbeError(
            "loss_fn must be a function of the model, such as lambda m: m(**batch).loss; got "
            f"{type(loss_fn).__name__}."
        )
    info = Info(name=name, kind="snapshot", model=name)
    with (
        other_sessions_paused(),
        private.compiler_off(),
        torch.inference_mode(False),
        torch.enable_grad(),
        _restored(model),
    ):
        session = Session(model, Optimizers(None), info=info, schedule=Schedule(), blocks=blocks)
        with closing(session):
            loss = _checked(loss_fn(model))
            session.log("loss", float(loss.detach()))
            loss.backward()
            session.step_by_hand()
    return session.outlet.run()


def _checked(result: Any) -> Tensor:
    loss = getattr(result, "loss", result)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise NormProbeError(f"loss_fn must return the loss, a tensor of one number; got {got}.")
    if not loss.requires_grad:
        raise NormProbeError(
            "The loss has no gradient: the model is frozen, or loss_fn detaches it or runs under "
            "no_grad."
        )
    return loss


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    modules = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {p.device for p, _ in gradients if p.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cpu")
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, training, own_buffers in modules:
            module.training = training
            module._buffers.update(own_buffers)
        for buffer, saved in buffers:
            if not buffer.is_meta and not torch.equal(buffer, saved):
                buffer.data.copy_(saved)
