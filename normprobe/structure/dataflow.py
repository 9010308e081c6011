"""Reads one block's skip path, branches and norm placement off a trace. No names are used.

A node *carries* the stream if it can be reached from the block's input without mixing features
or tokens. The skip path is the chain of such nodes that ends at the block's output. A branch is
whatever else gets added onto that path.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from normprobe.record import Placement, Role
from normprobe.structure.trace import ADDS, ATTENTIONS, NORMS, PRODUCTS, Call, Node, Trace


@dataclass
class Branch:
    role: Role
    placement: Placement
    #: The module call that yields the branch. None if the block computes it inline.
    call: Call | None
    #: All the calls that take part in it.
    members: list[Call]


@dataclass
class Anatomy:
    placement: Placement = "unknown"
    branches: list[Branch] = field(default_factory=list)
    #: Norms of the stream and of a branch's input or output, not those inside a branch.
    norms: list[Node] = field(default_factory=list)


def joint_placement(placements: Iterable[Placement]) -> Placement:
    known = set(placements) - {"unknown"}
    if len(known) > 1:
        known.discard("none")  # A first sub-layer often leans on the embedding's norm.
    return "unknown" if not known else known.pop() if len(known) == 1 else "mixed"


class Flow:
    """What follows from `source` among the nodes before `end`."""

    def __init__(self, trace: Trace, source: Node, start: int, end: int) -> None:
        self.source = source
        self.nodes = trace.nodes[start:end]
        self.carrying = {source}
        #: Descendants of the source that passed through some mixing.
        self.mixed: set[Node] = set()
        self.reached = {source}
        for node in self.nodes:
            if not self.reached.isdisjoint(node.inputs):
                self.reached.add(node)
                if node.mixes or not self.mixed.isdisjoint(node.inputs):
                    self.mixed.add(node)
                if not (node.mixes or node.statistic or self.carrying.isdisjoint(node.inputs)):
                    self.carrying.add(node)

    def added_to_stream(self, node: Node) -> list[Node]:
        """The branch operands, if `node` is a residual add."""
        if node.op not in ADDS or node not in self.carrying:
            return []
        return [n for n in node.inputs if n in self.mixed and n not in self.carrying]

    def open_output(self, calls: list[Call]) -> Node | None:
        """Where the stream leaves a block whose `calls` are made by its parent."""
        outputs = {call.output for call in calls}
        stream = [n for n in self.nodes if n in self.carrying and n.shape == self.source.shape]
        ends = [n for n in stream if self.added_to_stream(n) or (n in outputs and n in self.mixed)]
        if not ends:
            return None
        last = ends[-1]
        if not last.normalizes and any(node.normalizes for node in self._skip_path(last)):
            # Post-LN with function calls for norms.
            return next((n for n in stream if n.op in NORMS and last in n.inputs), last)
        return last

    def anatomy(self, output: Node) -> Anatomy:
        path = self._skip_path(output)
        on_path = {self.source, *path}
        found = Anatomy(norms=[node for node in path if node.normalizes])
        post = bool(found.norms)
        for add in path:
            for operand in self.added_to_stream(add):
                tail = list(_upstream(operand, lambda n: n.mixes, self._in_tail(operand)))
                out_norms = [node for node in tail if node.normalizes]
                for end, call in self._ends(operand, add).items():
                    body = list(_upstream(end, on_path.__contains__, self.reached.__contains__))
                    body = [node for node in body if node not in on_path]
                    in_norms = [n for n in body if n.normalizes and n in self.carrying]
                    placement = _placement(post, bool(in_norms), bool(out_norms))
                    members = _calls_apart_from(add, body)
                    found.branches.append(Branch(self._role(body), placement, call, members))
                    found.norms += in_norms + out_norms
        found.placement = joint_placement(branch.placement for branch in found.branches)
        return found

    def _skip_path(self, output: Node) -> list[Node]:
        path = []
        node = output
        while node in self.carrying and node is not self.source:
            path.append(node)
            # Of two skips, as in B2T, the later one passes every residual add.
            node = max((n for n in node.inputs if n in self.carrying), key=lambda n: n.index)
        return [*reversed(path)]

    def _in_tail(self, operand: Node) -> Callable[[Node], bool]:
        return lambda node: (
            node in self.mixed and node not in self.carrying and node.numel == operand.numel
        )

    def _ends(self, operand: Node, add: Node) -> dict[Node, Call | None]:
        """Where each branch in `operand` ends, past dropout and norms. Parallel ones are two."""
        ends: dict[Node, Call | None] = {}
        waiting, seen = [operand], set()
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            call = _outermost_apart_from(add, node)
            if call is not None and any(n.mixes and call.holds(n) for n in self.nodes):
                ends[node] = call if call.output and call.output.numel == node.numel else None
            elif node.mixes:
                ends[node] = None
            else:
                inputs = [n for n in node.inputs if n in self.mixed and n not in self.carrying]
                # One number a token is a gate on the branch, and no branch itself.
                waiting += [n for n in inputs if not n.statistic and n.shape[-1:] != (1,)]
        return dict(sorted(ends.items(), key=lambda item: item[0].index))

    def _role(self, body: list[Node]) -> Role:
        products = [n for n in body if n.op in PRODUCTS and not n.applies_weights]
        fused = any(node.op in ATTENTIONS for node in body)
        softmax = len(products) > 1 and any(node.op == "softmax" for node in body)
        if any(node.mixes_otherwise for node in body) and not (fused or softmax):
            return "other"  # A convolution or a state-space mixer.
        if len(products) < 2 and not fused:
            return "ffn"
        # Cross-attention projects a sequence that did not come through this block's input.
        for node in self.nodes:
            if node.applies_weights and (node in body or self._feeds(node, body)):
                foreign = [n for n in node.inputs if not n.constant and n not in self.reached]
                if any(self._is_sequence(source) for source in foreign):
                    return "cross_attention"
        return "attention"

    def _feeds(self, node: Node, body: list[Node]) -> bool:
        """Whether `node` flows into `body` without having depended on the stream."""
        if node in self.reached:
            return False
        entries = (n for inside in body for n in inside.inputs if n not in self.reached)
        return any(entry.descends_from(node) for entry in entries)

    def _is_sequence(self, node: Node) -> bool:
        """Tells a memory from a mask, a conditioning vector or an encoding of positions."""
        while node.op in ("view", "reshape", "contiguous", "flatten") and node.inputs:
            node = node.inputs[0]
        rank = len(self.source.shape)
        return len(node.shape) == rank <= node.origin_rank and node.op not in _MASKING


_MASKING = {"masked_fill", "where", "triu", "tril"}


def _placement(post: bool, in_norm: bool, out_norm: bool) -> Placement:
    if post:
        return "mixed" if in_norm or out_norm else "post"
    if in_norm:
        return "sandwich" if out_norm else "pre"
    return "branch-output" if out_norm else "none"


def _upstream(
    start: Node, stop_at: Callable[[Node], bool], within: Callable[[Node], bool]
) -> Iterator[Node]:
    waiting, seen = [start], set()
    while waiting:
        node = waiting.pop()
        if node not in seen and within(node):
            seen.add(node)
            yield node
            if not stop_at(node):
                waiting += node.inputs


def _outermost_apart_from(add: Node, node: Node) -> Call | None:
    """The largest module call that made `node` but not the residual `add`."""
    outermost, call = None, node.call
    while call is not None and not call.holds(add):
        outermost, call = call, call.parent
    return outermost


def _calls_apart_from(add: Node, nodes: list[Node]) -> list[Call]:
    calls = (_outermost_apart_from(add, node) for node in nodes)
    return [call for call in dict.fromkeys(calls) if call is not None]
