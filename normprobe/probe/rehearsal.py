"""Traces a pass of a compiled model, whose real passes cannot be watched.

A copy of the model runs on fake tensors, which have shapes and no data. Code that compiles does
not branch on data, so the copy takes the same path, at no cost in memory or random numbers.
"""

import copy
import functools
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normprobe.probe import private
from normprobe.probe.compiled import Inputs
from normprobe.probe.watcher import Watcher
from normprobe.structure import Outline, Part, Trace, leave_block, main_tensor, wrapper_chain

_NOT_COPIED = ("forward", "_compiled_call_impl", "__getstate__", "__prepare_scriptable__")


def rehearse(outline: Outline, module: nn.Module, inputs: Inputs) -> Trace | None:
    """None if the model does not run that way."""
    parts = {id(part.module): part for part in outline.parts.values()}
    python_random_state = random.getstate()
    try:
        with private.fake_tensors(), private.compiler_off(), torch.no_grad():
            trace = Trace()
            stand_in = _stand_in(module, parts, outline, trace, {})
            args, kwargs = tree_map_only(Tensor, _fake, inputs)
            with Watcher(trace.operation):
                stand_in(*args, **kwargs)
    except Exception:
        return None
    finally:
        random.setstate(python_random_state)
    return trace


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _stand_in(
    outer: nn.Module,
    parts: dict[int, Part],
    outline: Outline,
    trace: Trace,
    made: dict[int, nn.Module],
) -> nn.Module:
    """A copy that shares no state with the module, and has only the trace's hooks."""
    module = wrapper_chain(outer)[-1]
    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        if name not in _NOT_COPIED:
            state[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
            if "_hooks" in name and isinstance(value, dict):
                state[name].clear()
    twin.training = False  # Layer dropping would branch on a random number.
    for name, parameter in module._parameters.items():
        if parameter is not None:
            twin._parameters[name] = nn.Parameter(_fake(parameter), requires_grad=False)
            trace.declare_constant(twin._parameters[name])
    for name, buffer in module._buffers.items():
        if buffer is not None:
            twin._buffers[name] = _fake(buffer)
            trace.declare_constant(twin._buffers[name])
    for name, child in module._modules.items():
        twin._modules[name] = (
            None if child is None else _stand_in(child, parts, outline, trace, made)
        )
    if (part := parts.get(id(module))) is not None:
        twin.register_forward_pre_hook(functools.partial(_enter, trace, part), with_kwargs=True)
        leave = functools.partial(_leave, trace, part, outline.is_block(part.name))
        twin.register_forward_hook(leave, with_kwargs=True)
    return twin


def _enter(trace: Trace, part: Part, _: nn.Module, args: Any, kwargs: Any) -> None:
    with private.without_function_modes():
        trace.enter(part, main_tensor((args, kwargs)))


def _leave(
    trace: Trace, part: Part, is_block: bool, _: nn.Module, args: Any, kwargs: Any, output: Any
) -> None:
    with private.without_function_modes():
        if is_block:
            leave_block(trace, part, (args, kwargs), output)
        else:
            trace.leave(part, main_tensor(output, main_tensor((args, kwargs))))
