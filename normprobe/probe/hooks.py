"""The hooks on a model's modules. Copies and pickles of the model never get them."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from normprobe.probe import compiled, private
from normprobe.probe.loss import loss_statistics
from normprobe.probe.padding import (
    MaskArguments,
    Masks,
    argument_names,
    decoder_side,
    fitting_masks,
)
from normprobe.probe.schedule import Tier
from normprobe.probe.tally import Statistics
from normprobe.structure import FIRST, Outline, Part

_LABELS = re.compile(r"label|target|^y$")
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_OWN_ATTRIBUTES = ("__getstate__", "__prepare_scriptable__")
# torch's own keys count up from 0.
_keys = itertools.count(-1, -1)


class Reader(Protocol):
    cruising: bool

    @property
    def discovering(self) -> bool: ...
    def enter(self, hook: "ModuleHook", args: Any, kwargs: Any, compiler_is_on: bool) -> None: ...
    def leave(self, hook: "ModuleHook", args: Any, kwargs: Any, output: Any) -> None: ...
    def glance(self, hook: "ModuleHook", args: Any, kwargs: Any, output: Any) -> None: ...
    def compiling(self, hook: "ModuleHook | None", inputs: compiled.Inputs | None) -> None: ...
    def deliver(self, hook: "ModuleHook", values: Tensor) -> None: ...


class Scope:
    """The masks of the innermost call under way."""

    def __init__(self) -> None:
        self.masks: Masks = ()


class ModuleHook:
    """The pair of hooks on one module.

    The compiler traces `enter` and `leave`, and all blocks should share one graph. So what tells
    one block's hook from another's is the tensor `token`, and never a name or a number.
    """

    def __init__(self, part: Part, module: nn.Module, reader: Reader, scope: Scope) -> None:
        self.part, self.module, self.reader, self.scope = part, module, reader, scope
        self.number, self.token = compiled.register(self)
        self.in_block = self.is_block = self.is_holder = self.is_tapped = False
        #: The first tier at which its output is read.
        self.tier = Tier.DETAIL
        #: Gives the loss and describes the model's inputs.
        self.is_top = False
        #: The arguments that take labels, with their positions.
        self.labels: tuple[tuple[int, str], ...] = ()
        self.stream = FIRST
        self.loss: Statistics = {}
        self.mask_arguments: MaskArguments | None = None
        self.masks: Masks = ()
        self._outer_masks: Masks = ()
        #: Whose masks apply to this module's output, innermost first.
        self.mask_sources: tuple[ModuleHook | Scope, ...] = (scope,)
        self.decoder = decoder_side(part.name)
        self.order = "batch"

    def __deepcopy__(self, memo: object) -> "ModuleHook":
        return self

    @private.compiled_only_inline
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling():
            if module is self.module and not (self.reader.cruising and self.mask_arguments is None):
                self.reader.enter(self, args, kwargs, bool(private.compiler_callback()))
        elif torch.is_grad_enabled() and not torch.compiler.is_exporting():
            if self.is_top:
                compiled.announce(self.number, args, kwargs)
            if self.mask_arguments is not None and not private.compiling_a_subgraph():
                self.push_masks(args, kwargs)

    @private.compiled_only_inline
    def leave(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if module is not self.module:
                return None
            if self.reader.cruising and self.mask_arguments is None:
                self.reader.glance(self, args, kwargs, output)
            else:
                self.reader.leave(self, args, kwargs, output)
            return None
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return None
        if self.is_tapped:
            output = compiled.tap(self, output, (args, kwargs))
        if (self.mask_arguments is not None or self.is_top) and not private.compiling_a_subgraph():
            self.pop_masks()
            if self.is_top:
                self.loss = loss_statistics(output, args, kwargs, self.labels)
        return output

    def push_masks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.mask_arguments is not None:
            outer = self.scope.masks if self.is_holder else ()
            self.masks = self.mask_arguments.masks(args, kwargs, outer, self.scope.masks)
            if self.is_holder:
                self._outer_masks, self.scope.masks = outer, self.masks

    def pop_masks(self) -> None:
        if self.is_holder:
            self.scope.masks = self._outer_masks

    def masks_in_force(self) -> Masks:
        for source in self.mask_sources:
            if source.masks:
                return source.masks
        return ()

    def fitting_masks(self, x: Tensor) -> list[Tensor]:
        masks = self.masks_in_force()
        return (
            fitting_masks(masks, x, self.decoder, self.order) if masks and not x.is_nested else []
        )


class HookSet:
    """A hook for every module, of which `install` puts a chosen few in place."""

    def __init__(self, wrappers: Iterable[nn.Module], reader: Reader) -> None:
        self.scope = Scope()
        # PEFT calls the model's `forward` directly, so its wrapper has to stand in for the root.
        self._wrappers, self._reader = list(wrappers), reader
        self._by_module: dict[nn.Module, ModuleHook] = {}
        self._installed: set[ModuleHook] = set()
        # One key for all modules, since compiled code is specialized on it.
        self._key = next(_keys)

    def fit(self, outline: Outline) -> None:
        """A module keeps its hook from one outline to the next, since it may be running."""
        earlier, self._by_module = self._by_module, {}

        def hook_of(part: Part, module: nn.Module) -> ModuleHook:
            hook = earlier.get(module) or ModuleHook(part, module, self._reader, self.scope)
            hook.part, self._by_module[module] = part, hook
            return hook

        self.by_name = {
            name: hook_of(part, part.module)
            for name, part in outline.parts.items()
            if part.module is not None and not isinstance(part.module, torch.jit.ScriptModule)
        }
        outer = [hook_of(outline.root, module) for module in self._wrappers]
        self.holders = [*outer, *(self.by_name[n] for n in outline.holders if n in self.by_name)]
        for hook in self.holders:
            hook.is_holder, hook.is_top = True, "." not in hook.part.name
            hook.mask_arguments = MaskArguments(hook.module, is_block=False)
            arguments = enumerate(argument_names(hook.module))
            hook.labels = tuple((i, name) for i, name in arguments if _LABELS.search(name))
        self._describe_blocks(outline)

    def install(self, wanted: Collection[ModuleHook]) -> None:
        for hook in self._installed.difference(wanted):
            state = vars(hook.module)
            for table in _HOOK_TABLES:
                state[table].pop(self._key, None)
            if not any(map(_is_ours, state["_forward_hooks"])):
                for name in _OWN_ATTRIBUTES:
                    state.pop(name, None)
        for hook in set(wanted) - self._installed:
            state = vars(hook.module)
            entries = (hook.enter, True, hook.leave, True, True)
            for table, entry in zip(_HOOK_TABLES, entries, strict=True):
                state[table][self._key] = entry
            # pickle and deepcopy look for this on the instance before the class.
            state["__getstate__"] = functools.partial(_state_without_hooks, hook.module)
            if hook.is_holder and not hasattr(hook.module, "__prepare_scriptable__"):
                state["__prepare_scriptable__"] = functools.partial(_unhooked, hook.module)
        self._installed = set(wanted)

    def follow_last_stack(self, head: ModuleHook) -> None:
        """The head's tokens are those of the last stack, whatever masks its own caller has."""
        if self._last_holders:
            head.mask_sources = self._last_holders
            head.decoder = True

    def _describe_blocks(self, outline: Outline) -> None:
        tokens_first = set()
        last_holders: tuple[ModuleHook, ...] = ()
        for stack in outline.stacks:
            parts = [p for block in stack.blocks for member in block.members for p in member.walk()]
            if any(getattr(part.module, "batch_first", None) is False for part in parts):
                tokens_first.add(stack)
        for name, (stack, block, _) in outline.owners.items():
            if (hook := self.by_name.get(name)) is None:
                continue
            hook.in_block, hook.is_block = True, outline.is_block(name)
            hook.order = "tokens" if stack in tokens_first else "batch"
            hook.decoder = decoder_side(stack.name)
            if hook.is_block and (own := MaskArguments(hook.module, is_block=True)).declared:
                hook.mask_arguments = own
            around = [h for h in self.holders if name.startswith(h.part.path(""))]
            callable_ = [h for h in around if type(h.module).forward is not nn.Module.forward]
            last_holders = tuple(callable_[-1:])
            outer = self.by_name.get(block.name)
            inner = (outer,) if outer is not None and outer.mask_arguments is not None else ()
            hook.mask_sources = (*inner, *last_holders)
        self._last_holders = last_holders
        for hook in self.by_name.values():
            if not hook.in_block and tokens_first:
                hook.order = "either"


def _is_ours(key: object) -> bool:
    return isinstance(key, int) and key < 0


def _unhooked(module: nn.Module) -> nn.Module:
    """A copy with the same tensors, for TorchScript, which would try to compile the hooks."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def _state_without_hooks(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in _OWN_ATTRIBUTES}
        for table in set(_HOOK_TABLES) & state.keys():
            kept = [(key, hook) for key, hook in state[table].items() if not _is_ours(key)]
            state[table] = type(state[table])(kept)
    return state
