"""The dataflow of one forward pass: which operation made each tensor, inside which module."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from normprobe.structure.parts import Part

ADDS = {"add", "iadd", "radd", "addcmul", "lerp"}
NORMS = {"layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "normalize"}
PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "baddbmm", "einsum", "tensordot"}
ATTENTIONS = {"scaled_dot_product_attention", "multi_head_attention_forward", "flex_attention"}
_LAYERS = {"linear", "addmm", "grouped_mm", "multi_head_attention_forward", "opaque_layer"}
_OTHER_MIXERS = ("conv", "fft", "lstm", "gru", "rnn")
_STATISTICS = {"mean", "var", "std", "norm", "sum", "var_mean", "linalg_vector_norm", "linalg_norm"}
_SCALINGS = {"mul", "imul", "rmul", "div", "truediv", "itruediv"}


def op_name(function: Any) -> str:
    """`add`, `add_` and `__add__` are all "add"."""
    return str(getattr(function, "__name__", "")).strip("_")


def is_join(op: str) -> bool:
    """An add or a norm: a block that is no module call ends at one of these."""
    return op in ADDS or op in NORMS


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        items: Iterable[Any] = ()
        if isinstance(value, tuple | list):
            items = value
        elif isinstance(value, Mapping):
            items = value.values()
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, entry.name, None) for entry in dataclasses.fields(value)]
        for item in items:
            yield from tensors_in(item, depth - 1)


def main_tensor(value: Any, like: Tensor | None = None) -> Tensor | None:
    """The hidden state among a module's inputs or outputs.

    That is the first float tensor shaped `like` the module's input, else the first that has
    more than one dimension.
    """
    if isinstance(value, Tensor):
        return value if value.is_floating_point() and value.dim() else None
    floats = [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]
    if like is not None and not like.is_nested:
        for tensor in floats:
            if not tensor.is_nested and tensor.shape == like.shape:
                return tensor
    for tensor in floats:
        if tensor.dim() > 1:
            return tensor
    return None


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module. It made the nodes `start` to `end`, the latter excluded."""

    module: str
    #: How many calls of this module came before, in this pass.
    repeat: int
    parent: "Call | None"
    input: "Node | None"
    start: int
    end: int = -1
    output: "Node | None" = None
    #: `Trace.joins` when it returned.
    joins: int = 0

    def holds(self, node: "Node") -> bool:
        return self.start <= node.index < self.end


@dataclass(eq=False, slots=True)
class Node:
    index: int
    op: str
    inputs: list["Node"] = field(repr=False)
    shape: tuple[int, ...]
    call: Call | None = field(repr=False)
    #: Depends on parameters and buffers alone, not on the batch.
    constant: bool
    #: A mean, variance or the like, or computed from such alone.
    statistic: bool = False
    normalizes: bool = False
    #: The most dimensions among the model inputs and embeddings that it comes from.
    origin_rank: int = 0
    #: `Trace.joins` once it was made.
    joins: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def applies_weights(self) -> bool:
        factors = self.inputs[1:] if self.op == "baddbmm" else self.inputs
        return self.op in _LAYERS or (self.op in PRODUCTS and any(n.constant for n in factors))

    @property
    def mixes_otherwise(self) -> bool:
        return self.op.startswith(_OTHER_MIXERS)

    @property
    def mixes(self) -> bool:
        """Combines features or tokens, which nothing on a skip path does."""
        op = self.op
        return op in _LAYERS or op in PRODUCTS or op in ATTENTIONS or self.mixes_otherwise

    def descends_from(self, other: "Node") -> bool:
        waiting, seen = [self], set()
        while waiting:
            node = waiting.pop()
            if node is other:
                return True
            if node.index > other.index and node not in seen:
                seen.add(node)
                waiting += node.inputs
        return False


class Trace:
    """Is told of each operation and module call. It keeps no tensor alive."""

    def __init__(self, buffers: Iterable[Tensor] = ()) -> None:
        self.nodes: list[Node] = []
        self.calls: list[Call] = []
        #: Adds and norms so far.
        self.joins = 0
        #: For each class of block, which of its outputs make the stream.
        self.streams: dict[str, tuple[int, ...]] = {}
        self._buffers = {id(buffer) for buffer in buffers}
        self._made_by = WeakIdKeyDictionary()
        self._views_of = WeakIdKeyDictionary()
        self._repeats: dict[str, int] = {}
        self.open_call: Call | None = None

    def declare_constant(self, tensor: Tensor | None) -> None:
        self._buffers.add(id(tensor))

    def operation(self, op: str, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        self.joins += is_join(op)
        outputs = [args[0]] if op == "setitem" else list(tensors_in(result, 1))
        if not outputs:
            return
        inputs = list(tensors_in((args, kwargs)))
        if op.endswith("_like") or op.startswith("new_"):
            inputs = []
        elif op.endswith("_as") or op == "to":
            inputs = inputs[:1]
        sources = [self.node_of(tensor) for tensor in inputs]
        for tensor in outputs:
            self._add(op, sources, tensor)

    def enter(self, part: Part, hidden: Tensor | None) -> None:
        source = None if hidden is None else self.node_of(hidden)
        repeat = self._repeats[part.name] = self._repeats.get(part.name, -1) + 1
        self.open_call = Call(part.name, repeat, self.open_call, source, len(self.nodes))
        self.calls.append(self.open_call)

    def leave(self, part: Part, hidden: Tensor | None) -> None:
        call = self.open_call
        if call is None:
            return
        if hidden is not None:
            call.output = self.node_of(hidden)
            if call.input is not None and not call.output.inputs and call.output is not call.input:
                # A custom kernel made it, out of sight.
                op = "opaque_layer" if part.matrices else "opaque"
                call.output = self._add(op, [call.input], hidden)
            call.output.normalizes |= part.is_norm and call.output is not call.input
        call.end, call.joins = len(self.nodes), self.joins
        self.open_call = call.parent

    def node_of(self, tensor: Tensor) -> Node:
        node: Node | None = self._made_by.get(tensor)
        if node is not None:
            return node
        # Autograd functions, as in FSDP, DTensor and checkpointing, hand on views of their input.
        if (viewed := self._views_of.get(_memory(tensor))) is not None:
            return viewed if viewed.shape == _shape(tensor) else self._add("view", [viewed], tensor)
        node = self._add("source", [], tensor)
        node.constant = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
        return node

    def _add(self, op: str, inputs: list[Node], tensor: Tensor) -> Node:
        live = [node for node in inputs if not node.constant]
        node = Node(len(self.nodes), op, inputs, _shape(tensor), self.open_call, constant=not live)
        statistics = sum(source.statistic for source in live)
        # A sum that leaves the features in place combines experts or streams.
        reduces = op != "sum" or node.shape[-1:] != inputs[0].shape[-1:]
        node.statistic = (op in _STATISTICS and reduces) or (
            0 < statistics == len(live) and not node.mixes
        )
        node.normalizes = op in NORMS or (op in _SCALINGS and 0 < statistics < len(live))
        own_rank = len(node.shape) if op in ("embedding", "source") else 0
        node.origin_rank = max([own_rank, *(source.origin_rank for source in live)])
        node.joins = self.joins
        self.nodes.append(node)
        self._made_by[tensor] = node
        self._views_of[_memory(tensor)] = node
        return node


def _memory(tensor: Tensor) -> Tensor:
    """The plain tensor that owns the values, inside any DTensor or pending collective."""
    for wrapped in ("_local_tensor", "elem"):
        tensor = getattr(tensor, wrapped, tensor)
    return tensor if tensor._base is None else tensor._base


def _shape(tensor: Tensor) -> tuple[int, ...]:
    if nn.parameter.is_lazy(tensor):
        return ()
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
