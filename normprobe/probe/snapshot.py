"""One forward and backward pass that leaves no mark on the model."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import filterfalse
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
        _gradients_set_aside(list(model.parameters())),
    ):
        session = Session(model, Optimizers(None), info=info, schedule=Schedule(), blocks=blocks)
        with closing(session):
            loss = _checked(loss_fn(model))
            session.log("loss", float(loss.detach()))
            with _gradients_set_aside(_leaves(loss, apart_from=model)):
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


def _leaves(loss: Tensor, apart_from: nn.Module) -> list[Tensor]:
    """The other tensors that backward gives a gradient, such as those of a model around it."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    own = set(map(id, apart_from.parameters()))
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return [leaf for leaf in leaves if id(leaf) not in own]


@contextmanager
def _gradients_set_aside(tensors: Sequence[Tensor]) -> Iterator[None]:
    gradients = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    modules = [(m, m.training, dict(vars(m)), dict(m._buffers)) for m in model.modules()]
    clipped = [m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm]
    changing = filterfalse(nn.parameter.is_lazy, (*model.buffers(), *clipped))
    tensors = [(tensor, tensor.detach().clone()) for tensor in changing]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cpu")
    try:
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        changed = [(tensor, saved) for tensor, saved in tensors if not _same(tensor, saved)]
        changed_ids = {id(tensor) for tensor, _ in changed}
        for module, training, attributes, buffers in modules:
            module.training = training
            before, now = ({*map(id, table.values())} for table in (buffers, module._buffers))
            if before != now or before & changed_ids:
                # A cache's buffer must agree with the attributes that describe it.
                for table, saved in ((vars(module), attributes), (module._buffers, buffers)):
                    table.clear()
                    table.update(saved)
        for tensor, values in changed:
            tensor.data = tensor.data.copy_(values) if tensor.shape == values.shape else values


def _same(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.is_meta or torch.equal(tensor, saved)
