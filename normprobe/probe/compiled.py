"""Reads activations inside compiled code, where a hook may have no side effects.

A tap is an identity function whose backward hands the statistics of both directions to an opaque
operator. So validation passes and recomputation never count, and the graph never breaks.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from normprobe.probe import private
from normprobe.probe.activations import nonfinite_padding, real_elements
from normprobe.structure import main_tensor, stream_terms

if TYPE_CHECKING:
    from normprobe.probe.hooks import ModuleHook

#: A call's positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
#: What a tap delivers, followed by the gradient's norm.
DELIVERED = ("act_rms", "act_rms/n", "act_max", "pad_nonfinite")

_hooks: "weakref.WeakValueDictionary[int, ModuleHook]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_asked: set[tuple[int, object]] = set()


def register(hook: "ModuleHook") -> tuple[int, Tensor]:
    """The hook's number, and the same as a tensor for compiled code to carry."""
    number = next(_numbers)
    _hooks[number] = hook
    return number, torch.tensor([number], dtype=torch.float64, device="cpu", requires_grad=True)


@torch.library.custom_op("normprobe::deliver", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _deliver(token: Tensor, values: Tensor) -> Tensor:
    if (hook := _hooks.get(int(token))) is not None:
        hook.reader.deliver(hook, values.clone())
    # As the token's gradient, this keeps the call from being pruned.
    return torch.zeros_like(token)


_deliver.register_fake(lambda token, values: torch.empty_like(token))


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stream: Tensor, token: Tensor, real: Tensor | None) -> Tensor:
        kept = _kept(stream, real)
        count = kept.new_full((), x.numel()) if real is None else real_elements(x, real)
        bad_padding = kept.new_zeros(()) if real is None else nonfinite_padding(stream, real)
        values = torch.stack([kept.square().sum().sqrt(), count, kept.abs().max(), bad_padding])
        ctx.save_for_backward(values, token, real)
        return x.clone()  # An alias could not be changed in place. The compiler drops the copy.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        values, token, real = ctx.saved_tensors
        norm = _kept(gradient, real).square().sum().sqrt()
        return gradient, None, _deliver(token, torch.cat([values, norm[None]])), None


def _kept(x: Tensor, real: Tensor | None) -> Tensor:
    return (x if real is None else torch.where(real, x, 0)).double()


def tap(hook: "ModuleHook", output: Any, inputs: Inputs) -> Any:
    """`output`, with its hidden state passed through a tap."""
    _note_compiling()
    terms = stream_terms(output, main_tensor(inputs) if hook.in_block else None, hook.stream)
    x = terms[0] if terms else None
    if x is None or not x.requires_grad or x.is_nested or x.is_mps or hasattr(x, "placements"):
        return output
    fits = hook.fitting_masks(x)
    if len(fits) > 1 or x.numel() == 0:
        return output
    stream = x if len(terms) == 1 else x + terms[1]
    tapped = _Tap.apply(x, stream.detach(), hook.token, fits[0] if fits else None)  # type: ignore[no-untyped-call]
    return _replaced(output, x, tapped)


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(value, Tensor):
        return new if value is old else value
    if isinstance(value, tuple | list):
        items = [_replaced(item, old, new) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        for key in list(value):
            if value[key] is old:
                value[key] = new
    else:
        for name in getattr(value, "__dataclass_fields__", ()):
            if getattr(value, name) is old:
                object.__setattr__(value, name, new)
    return value


@private.at_compile_time
def _note_compiling() -> None:
    for reader in {hook.reader for hook in _hooks.values()}:
        reader.compiling(None, None)


def announce(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """While the compiler traces a call of the model, tell the reader what the call looks like."""
    if _wants_inputs(number):
        tensors: list[Tensor] = []
        named = {
            k: v
            for k, v in kwargs.items()
            if not isinstance(v, int | float) or v is True or v is False
        }
        _take_inputs(number, _described((args, named), tensors), *tensors)


@private.at_compile_time
def _wants_inputs(number: int) -> bool:
    # The compiler may trace a function twice, and must be given the same answer both times.
    question = number, private.compilation()
    if _hooks[number].reader.discovering:
        _asked.add(question)
    return question in _asked


@private.at_compile_time
def _take_inputs(number: int, description: Any, *tensors: Tensor) -> None:
    hook = _hooks[number]
    hook.reader.compiling(hook, _rebuilt(description, iter(tensors)))


def _described(value: Any, tensors: list[Tensor]) -> tuple[str, Any]:
    """`value` as constants, which is all that the compiler will pass out besides bare tensors."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", None
    if isinstance(value, tuple | list):
        return "tuple", tuple([_described(item, tensors) for item in value])
    if isinstance(value, dict):
        return "dict", tuple([(key, _described(item, tensors)) for key, item in value.items()])
    return "constant", value if isinstance(value, bool | str) else None


def _rebuilt(description: tuple[str, Any], tensors: Iterator[Tensor]) -> Any:
    kind, content = description
    if kind == "tuple":
        return tuple(_rebuilt(item, tensors) for item in content)
    if kind == "dict":
        return {key: _rebuilt(item, tensors) for key, item in content}
    return next(tensors) if kind == "tensor" else content
