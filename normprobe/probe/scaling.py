"""Learns the loss scale, and of skipped steps, from whichever GradScaler is really in use.

A scaler has no hooks, and an optimizer is not even called on a skipped step. So while a probe
is attached, `GradScaler.scale` and `GradScaler.step` are wrapped. They compute what they did.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from normprobe.probe import private
from normprobe.structure import tensors_in


class Listener(Protocol):
    def scaled_backward_begins(self, scaler: GradScaler) -> None: ...
    def scaler_will_step(self, scaler: GradScaler, optimizer: Optimizer) -> None: ...
    def scaler_has_stepped(self, optimizer: Optimizer) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_plain_scale: Any = GradScaler.scale
_plain_step: Any = GradScaler.step


@contextmanager
def listening(listener: "weakref.ref[Listener]") -> Iterator[None]:
    global _plain_scale, _plain_step
    if GradScaler.step is not _step:
        _plain_scale, _plain_step = GradScaler.scale, GradScaler.step
        _install(_scale, _step)
    _listeners.update(filter(None, [listener()]))
    try:
        yield
    finally:
        _listeners.difference_update(filter(None, [listener()]))
        if not _listeners and GradScaler.step is _step:
            _install(_plain_scale, _plain_step)


def _install(scale: Any, step: Any) -> None:
    GradScaler.scale, GradScaler.step = scale, step  # type: ignore[method-assign]


@functools.wraps(GradScaler.scale)
def _scale(self: GradScaler, outputs: Any) -> Any:
    scaled = _plain_scale(self, outputs)
    if self.is_enabled() and not torch.compiler.is_compiling():
        for loss in tensors_in(scaled):
            if loss.requires_grad:
                loss.register_hook(functools.partial(_announce_backward, self))
    return scaled


def _announce_backward(scaler: GradScaler, _: Tensor) -> None:
    for listener in list(_listeners):
        listener.scaled_backward_begins(scaler)


@functools.wraps(GradScaler.step)
@private.never_compiled
def _step(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    listeners = list(_listeners) if self.is_enabled() else []
    for listener in listeners:
        listener.scaler_will_step(self, optimizer)
    result = _plain_step(self, optimizer, *args, **kwargs)
    for listener in listeners:
        listener.scaler_has_stepped(optimizer)
    return result
