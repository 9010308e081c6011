"""Finds each block's stretch of a trace, whether or not the block is a module that gets called."""

from dataclasses import dataclass, field
from itertools import pairwise

from normprobe.structure.dataflow import Anatomy, Flow
from normprobe.structure.stacks import Block, Candidate
from normprobe.structure.trace import NORMS, Call, Node, Trace


@dataclass(eq=False)
class Visit:
    """One run of a block: its own call, or the calls that its parent made of its parts."""

    block: Block
    calls: list[Call]
    output: Node | None = None
    anatomy: Anatomy = field(default_factory=Anatomy)

    @property
    def is_one_call(self) -> bool:
        return self.block.is_callable and self.calls[0].module == self.block.members[0].name

    def follows(self, earlier: "Visit") -> bool:
        source = self.calls[0].input
        return bool(source and earlier.output and source.descends_from(earlier.output))


def visits_of(stack: Candidate, trace: Trace, weighted: set[str]) -> list[Visit]:
    """The stack's visits in forward order. `weighted` names the modules with parameters."""
    owner = {
        part.name: block
        for block in stack.blocks
        for member in block.members
        for part in member.walk()
    }
    visits: list[Visit] = []
    limits: dict[Visit, int] = {}
    inside_until = 0
    inside: set[Call] = set()
    for call in trace.calls:
        block = owner.get(call.module)
        last = visits[-1] if visits else None
        if call.parent in inside:
            inside.add(call)
        elif block is None:
            if last and call.module in weighted and call.start >= inside_until:
                limits.setdefault(last, call.start)
        elif call.end >= 0:
            inside.add(call)
            inside_until = call.end
            if last and last.block is block and call.module != last.calls[0].module:
                last.calls.append(call)
                limits.pop(last, None)
            else:
                visits.append(Visit(block, [call]))
    for visit, following in pairwise(visits):
        limits.setdefault(visit, following.calls[0].start)
    for visit in visits:
        _dissect(visit, trace, limits.get(visit, len(trace.nodes)))
    # Stochastic depth may return a block's input as it came, which tells nothing of the block.
    return [v for v in visits if v.output is None or v.output is not v.calls[0].input]


def _dissect(visit: Visit, trace: Trace, limit: int) -> None:
    first = visit.calls[0]
    if visit.is_one_call:
        visit.output = first.output
        if first.input and first.output:
            flow = Flow(trace, first.input, first.start, first.end)
            visit.anatomy = flow.anatomy(first.output)
        return
    if first.input is None:
        return
    starts = [(first.input, first.start)]
    if first.input.op in NORMS:  # Perhaps the block's own, written as a function call.
        starts.insert(0, (first.input.inputs[0], first.input.index))
    options = []
    for source, start in starts:
        flow = Flow(trace, source, start, limit)
        if output := flow.open_output(visit.calls):
            anatomy = flow.anatomy(output)
            options.append((output, anatomy))
    if options:
        # The earlier start is right only if the skip path passes that norm by.
        bypassing = [option for option in options if option[1].placement in ("pre", "sandwich")]
        visit.output, visit.anatomy = (bypassing or options[-1:])[0]
