"""Finds the residual stream among a block's outputs, where several are shaped like it."""

import inspect
from typing import Any

from torch import Tensor

from normprobe.structure.dataflow import Flow
from normprobe.structure.parts import Part
from normprobe.structure.trace import Trace, main_tensor, tensors_in

#: Positions among those outputs. Of two, the stream is the sum, and the first has its gradient.
Stream = tuple[int, ...]
FIRST: Stream = (0,)


def stream_terms(output: Any, like: Tensor | None, stream: Stream) -> list[Tensor]:
    """The tensors that add up to the hidden state: usually one, and none if there is none."""
    if stream != FIRST and len(alike := _alike(output, like)) > max(stream):
        return [alike[position] for position in stream]
    return [] if (x := main_tensor(output, like)) is None else [x]


def leave_block(trace: Trace, part: Part, inputs: Any, output: Any) -> Stream:
    """Ends the block's call in the trace, at the stream that leaves it."""
    like = main_tensor(inputs)
    stream = trace.streams.setdefault(part.kind, _find_stream(trace, part, inputs, output))
    terms = stream_terms(output, like, stream)
    if len(terms) > 1:
        total = terms[0] + terms[1]
        trace.operation("add", tuple(terms), {}, total)
        terms = [total]
    trace.leave(part, terms[0] if terms else None)
    return stream


def _find_stream(trace: Trace, part: Part, inputs: Any, output: Any) -> Stream:
    like, call = main_tensor(inputs), trace.open_call
    nodes = [trace.node_of(tensor) for tensor in _alike(output, like)]
    if len(nodes) < 2 or call is None or call.input is None or part.module is None:
        return FIRST
    flow = Flow(trace, call.input, call.start, len(trace.nodes))
    # As in Mamba, a block may hand on its last branch and the stream, for the next one to add.
    if len(nodes) == 2:
        args, kwargs = inputs
        takes_two = len(_alike(inputs, like)) > 1 or any(
            a is None for a in (*args, *kwargs.values())
        )
        # A reversible block's second output has a skip path too, from its second input.
        sources = map(trace.node_of, _alike(inputs, like))
        others = (Flow(trace, source, call.start, len(trace.nodes)).carrying for source in sources)
        carrying = flow.carrying.union(*others)
        for branch, skip in ((0, 1), (1, 0)):
            apart = nodes[skip] in carrying and nodes[branch] not in carrying
            if takes_two and apart and nodes[branch].descends_from(nodes[skip]):
                return branch, skip
        # A fused kernel hides the add.
        if "residual" in inspect.signature(type(part.module).forward).parameters:
            return 0, 1
    changed = (i for i, node in enumerate(nodes) if node in flow.carrying and node in flow.mixed)
    return (next(changed, 0),)


def _alike(value: Any, like: Tensor | None) -> list[Tensor]:
    if like is None or like.is_nested:
        return []
    return [t for t in tensors_in(value) if t.is_floating_point() and t.shape == like.shape]
