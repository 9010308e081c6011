"""The user's optimizers: what they hold, how far they have got, and when they step."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from normprobe.errors import NormProbeError
from normprobe.probe import private
from normprobe.tensors import Scalar

# Attributes of the optimizers by which DeepSpeed, Apex and Megatron scale the loss themselves.
_OWN_SCALING = ("loss_scaler", "cur_scale", "_amp_stash", "grad_scaler")


class Listener(Protocol):
    def update_begins(self, optimizer: Optimizer) -> None: ...
    def gradients_are_final(self, optimizer: Optimizer) -> None: ...
    def update_ends(self, optimizer: Optimizer) -> None: ...
    def count_changed(self) -> None: ...


class Optimizers:
    def __init__(self, given: Any) -> None:
        outer = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self.scale_themselves = any(hasattr(o, name) for o in outer for name in _OWN_SCALING)
        self.all = list(dict.fromkeys(map(_unwrapped, outer)))
        #: True while a closure is evaluated again, away from the step's weights, as by L-BFGS.
        self.searching = False
        self._depth = 0

    def attach(self, listener: Listener) -> list[Callable[[], None]]:
        """Returns the calls that undo it."""
        self._listener = listener
        return [
            handle.remove
            for optimizer in self.all
            for handle in (
                optimizer.register_step_pre_hook(self._before),
                optimizer.register_step_post_hook(self._after),
                optimizer.register_load_state_dict_pre_hook(self._before_loading),
                optimizer.register_load_state_dict_post_hook(self._after_loading),
            )
        ]

    def parameter_ids(self) -> set[int] | None:
        return {id(p) for o in self.all for p in parameters_of(o)} if self.all else None

    def idle(self, stepped: Collection[Optimizer]) -> list[Tensor]:
        """The parameters that none of these hold."""
        moved = {id(p) for optimizer in stepped for p in parameters_of(optimizer)}
        return [p for o in self.all for p in parameters_of(o) if id(p) not in moved]

    def reset(self) -> None:
        self._depth = 0

    def _before_loading(self, optimizer: Optimizer, _: Any) -> None:
        self._taken_before = steps_taken(optimizer)

    def _after_loading(self, optimizer: Optimizer) -> None:
        if steps_taken(optimizer) != self._taken_before:
            self._listener.count_changed()

    @private.never_compiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass's step calls its parent's, which has hooks too.
            return None
        self._listener.update_begins(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._listener.gradients_are_final(optimizer)
            return None
        closure = self._first_call_only(closure, optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    @private.never_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._listener.update_ends(optimizer)

    def _first_call_only(
        self, closure: Callable[..., Any], optimizer: Optimizer
    ) -> Callable[..., Any]:
        calls = 0

        def observed(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            depth, self._depth, self.searching = self._depth, 0, calls > 1
            try:
                result = closure(*args, **kwargs)
            finally:
                self.searching = False
            self._depth = depth
            if calls == 1:
                self._listener.gradients_are_final(optimizer)
            return result

        return observed


def parameters_of(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def steps_taken(optimizer: Optimizer) -> int | None:
    """None if the state does not tell, as with plain SGD."""
    states = (*optimizer.state.values(), *optimizer.param_groups)
    counts = [state["step"] for state in states if isinstance(state, dict) and "step" in state]
    return max(map(int, counts), default=None)


def learning_rates(optimizer: Optimizer) -> Sequence[Scalar]:
    rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
    return [rate.clone().reshape(()) if isinstance(rate, Tensor) else float(rate) for rate in rates]


def _unwrapped(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise NormProbeError(
            "optimizer must be a torch.optim.Optimizer or a list of them; got "
            f"{type(optimizer).__name__}. With no optimizer object, call probe.step() instead."
        )
    return optimizer
