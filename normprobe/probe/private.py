"""The private torch APIs that the probe leans on. tests/probe/test_private.py pins each one."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])


#: The number of the backward pass under way, or -1.
backward_task: Callable[[], int] = torch._C._current_graph_task_id


def backward_accumulates() -> bool:
    """False inside `autograd.grad`, or a backward restricted to some `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` once DDP and FSDP2 have finished this backward, before it returns.

    They queue callbacks of their own, so ours queues itself again to come last.
    """
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def in_reentrant_forward() -> bool:
    """Tells the forward of an autograd function, as in reentrant checkpointing, from `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def values_are_symbolic() -> bool:
    """True under export, tracing and `torch.func`, where tensors cannot be read."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


#: How many are active.
dispatch_modes = torch._C._len_torch_dispatch_stack
#: Selective checkpointing replays the operations that its mode saw, and would replay ours.
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
#: Several times quicker than entering `torch.no_grad()`.
set_grad_enabled = torch._C._set_grad_enabled


def hook_gradient(tensor: Tensor, callback: Callable[[Any], None]) -> None:
    """`register_hook` without the handle for removing it, which is most of its cost."""
    if type(tensor) is Tensor and tensor._backward_hooks is None and (node := tensor.grad_fn):
        tensor._backward_hooks = OrderedDict({-1: callback})
        node._register_hook_dict(tensor)
    else:
        tensor.register_hook(callback)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def current_scale(scaler: Any) -> Tensor | float:
    """A GradScaler's scale, without the wait for the device that `get_scale` makes."""
    scale = getattr(scaler, "_scale", None)
    return scale.double().clone() if isinstance(scale, Tensor) else float(scaler.get_scale())


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, torch._dynamo.OptimizedModule)
        or module._compiled_call_impl is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def at_compile_time(function: _Function) -> _Function:
    """The compiler calls `function` while it traces, and takes the result as a constant."""
    return cast(_Function, torch.compiler.assume_constant_result(function))


def never_compiled(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


def compiled_only_inline(function: _Function) -> _Function:
    """The compiler traces `function` as part of its caller, but makes no graph of it alone.

    It would otherwise do that with the hooks of the very module that was passed to `compile`.
    """
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


#: Gives a true value while a compiled function is running, even in code that it has skipped.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def compilation() -> object:
    """Identifies the compilation under way, across its restarts."""
    return torch._guards.CompileContext.current_compile_id()


@at_compile_time
def compiling_a_subgraph() -> bool:
    """True while tracing the inside of `checkpoint` and the like, where side effects are errors."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


_hook_users = 0


@contextmanager
def compiler_sees_hooks() -> Iterator[None]:
    """Makes compiled code notice hooks.

    By default a graph compiled without hooks, even for another instance of the class, is reused
    for a hooked module, and the hooks never run.
    """
    global _hook_users, _skipped_hook_guards
    config: Any = torch._dynamo.config
    if not _hook_users:
        _skipped_hook_guards = config.skip_nnmodule_hook_guards
        config.skip_nnmodule_hook_guards = False
        if _skipped_hook_guards and torch._dynamo.convert_frame.input_codes.seen:
            torch._dynamo.reset_code_caches()
    _hook_users += 1
    try:
        yield
    finally:
        _hook_users -= 1
        if not _hook_users:
            config.skip_nnmodule_hook_guards = _skipped_hook_guards


_skipped_hook_guards = True


@contextmanager
def compiler_off() -> Iterator[None]:
    """Compiled functions run eagerly. Unlike `set_stance`, this may be used while compiling."""
    frames = torch._dynamo.eval_frame
    earlier = frames._stance
    frames._stance = frames.DynamoStance("force_eager")
    try:
        yield
    finally:
        frames._stance = earlier


def fake_tensors() -> AbstractContextManager[Any]:
    """Inside, new tensors have shapes and no data, so that nothing is computed or changed."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def fsdp2_groups(model: nn.Module) -> list[Any]:
    states = [m._get_fsdp_state() for m in model.modules() if hasattr(type(m), "_get_fsdp_state")]  # type: ignore[operator]
    return [group for state in states for group in state._fsdp_param_groups]


def fsdp2_originals(groups: list[Any]) -> dict[int, nn.Parameter]:
    """The sharded parameter behind each gathered one, which a module holds while it runs."""
    return {
        id(entry._unsharded_param): entry.sharded_param
        for group in groups
        for entry in group.fsdp_params
        if hasattr(entry, "_unsharded_param")
    }


def prefixed_store(prefix: str) -> Any:
    """A corner of the key-value store through which the default group's ranks found each other."""
    groups: Any = torch.distributed.distributed_c10d
    return groups.PrefixStore(prefix, groups._get_default_store())
