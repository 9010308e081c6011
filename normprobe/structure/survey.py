"""Joins the module tree and a trace into a layout, and says where each site is to be read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from normprobe.record import Layout, Role, Site, Stack
from normprobe.structure.dataflow import joint_placement
from normprobe.structure.parts import Part, Shape, own_parameters, part_tree, part_tree_from_names
from normprobe.structure.roles import role_inside_block, role_outside_blocks
from normprobe.structure.stacks import Block, Candidate, given_stacks, propose_stacks
from normprobe.structure.trace import Call, Trace
from normprobe.structure.visits import Visit, visits_of


class Point(NamedTuple):
    """A tensor of a pass: a module's output, or the result of a later add or norm."""

    module: str
    #: Which call of the module in the pass. None stands for all of them.
    repeat: int | None = None
    #: How many adds and norms after the module's return.
    joins: int = 0


@dataclass
class Outline:
    """What the module tree alone shows."""

    root: Part
    stacks: list[Candidate]
    given: bool = False

    def __post_init__(self) -> None:
        self.parts = {part.name: part for part in self.root.walk()}
        #: For each part inside a block: its stack, its block, and its path below the block.
        self.owners = {
            part.name: (stack, block, part.name.removeprefix(block.name + "."))
            for stack in self.stacks
            for block in stack.blocks
            for member in block.members
            for part in member.walk()
        }

    @property
    def holders(self) -> list[str]:
        """The modules that contain a stack, the root among them."""
        firsts = [stack.blocks[0].members[0].name for stack in self.stacks]
        return [n for n in self.parts if not n or any(f.startswith(n + ".") for f in firsts)]

    def is_block(self, name: str) -> bool:
        """Whether one call of this module is a whole block."""
        block = self.owners[name][1] if name in self.owners else None
        return block is not None and block.name == name and block.is_callable

    def parameters(self) -> dict[str, nn.Parameter]:
        """Of a live model. A tied tensor appears under each of its names."""
        return {
            part.path(key): parameter
            for part in self.parts.values()
            if part.module is not None
            for key, parameter in own_parameters(part.module).items()
        }

    def survey(self, trace: Trace | None = None) -> "Survey":
        return _Surveyor(self, trace).survey


@dataclass
class Survey:
    layout: Layout = field(default_factory=Layout)
    #: The sites that each point of a pass feeds.
    points: dict[Point, list[str]] = field(default_factory=dict)
    #: Blocks whose parameters also serve other blocks.
    shared: list[str] = field(default_factory=list)
    repeats: dict[str, int] = field(default_factory=dict)

    def sites_at(self, point: Point) -> list[str]:
        """The sites that one particular call feeds."""
        every_call = self.points.get(Point(point.module, None, point.joins), [])
        return every_call + self.points[point] if point in self.points else every_call

    def calls_of(self, module: str) -> int:
        """How many calls of the module in a pass are told apart."""
        return self.repeats.get(module, 1)

    def feed(self, point: Point, site: str) -> None:
        if point.repeat is not None:
            self.repeats[point.module] = max(self.calls_of(point.module), point.repeat + 1)
        if site not in self.points.setdefault(point, []):
            self.points[point].append(site)


def outline_of(model: nn.Module, blocks: Sequence[Sequence[nn.Module]] | None = None) -> Outline:
    root = part_tree(model)
    if blocks is None:
        return Outline(root, propose_stacks(root))
    return Outline(root, given_stacks(root, blocks), given=True)


def layout_from_names(shapes: Mapping[str, Shape]) -> Layout:
    """The layout that parameter names and shapes suggest. Placement stays unknown."""
    root = part_tree_from_names(shapes)
    layout = Outline(root, propose_stacks(root)).survey().layout
    return Layout(layout.stacks, {name: layout.sites[name] for name in shapes})


class _Surveyor:
    def __init__(self, outline: Outline, trace: Trace | None) -> None:
        self.trace = trace or Trace()
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for call in self.trace.calls:
            self.calls[call.module].append(call)
        weighted = {name for name, part in outline.parts.items() if part.shapes or part.matrices}
        visits = {stack: visits_of(stack, self.trace, weighted) for stack in outline.stacks}
        stacks = outline.stacks if outline.given or not trace else _confirmed(visits)
        never = len(self.trace.nodes)
        stacks = sorted(stacks, key=lambda s: visits[s][0].calls[0].start if visits[s] else never)
        self.outline = replace(outline, stacks=stacks)
        self.survey = Survey()
        self.sites: dict[str, Site] = {}
        #: Roles seen in the trace, by module.
        self.roles: dict[str, Role] = {}
        self.positions: dict[Block, int | None] = {}
        self.stacks_end = 0
        laid_out = [self._add_stack(stack, visits[stack]) for stack in stacks]
        self._add_ends()
        self._add_parameters()
        self.survey.layout = Layout(laid_out, self.sites)

    def _add_stack(self, stack: Candidate, visits: list[Visit]) -> Stack:
        slots = _slots(stack, visits)
        counts = Counter(block for block, _ in slots)
        names: list[str] = []
        # For each module, the calls that make it a site in each block.
        uses: dict[str, dict[int, tuple[Role, list[Call]]]] = defaultdict(dict)
        for index, (block, block_visits) in enumerate(slots):
            shared = counts[block] > 1
            names.append(
                f"{block.name}#{block_visits[0].calls[0].repeat}" if shared else block.name
            )
            self.positions[block] = None if shared else index
            self.survey.shared += names[-1:] if shared else []
            self._locate_block(block, block_visits, names[-1], shared)
            for visit in block_visits:
                for role, call in self._modules_of(visit):
                    uses[call.module].setdefault(index, (role, []))[1].append(call)
        for module, by_block in uses.items():
            for index, (role, calls) in by_block.items():
                numbered = len(by_block) > 1
                name = f"{module}#{calls[0].repeat}" if numbered else module
                if name not in names:
                    site = Site(name, "module", role, stack.name, index)
                    self._add_module(site, calls if numbered else [])
        self._lend_sites(slots)
        return Stack(stack.name, names, joint_placement(v.anatomy.placement for v in visits))

    def _locate_block(self, block: Block, visits: list[Visit], name: str, shared: bool) -> None:
        if not visits and block.members[0].module is not None and block.is_callable:
            self.survey.feed(Point(block.name), name)
        for visit in visits:
            if (output := visit.output) is None:
                continue
            anchor = next(
                (call for call in reversed(visit.calls) if call.output is output),
                max((c for c in visit.calls if c.start <= output.index), key=lambda c: c.start),
            )
            joins = 0 if anchor.output is output else output.joins - anchor.joins
            self.survey.feed(Point(anchor.module, anchor.repeat if shared else None, joins), name)
            self.stacks_end = max(self.stacks_end, output.index)

    def _modules_of(self, visit: Visit) -> list[tuple[Role, Call]]:
        """The branch and norm calls of a visit. Notes the role of every module that took part."""
        found: list[tuple[Role, Call]] = []
        for branch in visit.anatomy.branches:
            for call in branch.members:
                self.roles.setdefault(call.module, branch.role)
            if branch.call is not None:
                found.append((branch.role, branch.call))
        for node in visit.anatomy.norms:
            if node.call is not None and not self.outline.parts[node.call.module].matrices:
                self.roles[node.call.module] = "norm"
                found.append(("norm", node.call))
        return list(dict.fromkeys(found))

    def _add_module(self, site: Site, calls: Sequence[Call] = ()) -> None:
        """The site is fed by these `calls`, or else by every call of the module that it names."""
        self.sites[site.name] = site
        for point in [Point(call.module, call.repeat) for call in calls] or [Point(site.name)]:
            self.survey.feed(point, site.name)

    def _lend_sites(self, slots: list[tuple[Block, list[Visit]]]) -> None:
        """A block that the pass skipped, as layer dropping does, is read like its siblings."""
        models = {b.members[0].signature: b for b, visits in slots if visits and b.is_callable}
        for index, (block, visits) in enumerate(slots):
            if visits or (model := models.get(block.members[0].signature)) is None:
                continue
            for part in block.members[0].walk():
                twin = model.name + part.name.removeprefix(block.name)
                if twin in self.roles:
                    self.roles[part.name] = self.roles[twin]
                if twin in self.sites:
                    self._add_module(replace(self.sites[twin], name=part.name, block=index))

    def _add_ends(self) -> None:
        """The embeddings, the head, and the norms outside the stacks."""
        outline = self.outline
        holders = outline.holders
        outside = [
            part
            for name, part in outline.parts.items()
            if part.module is not None and name not in outline.owners and name not in holders
            if (part.shapes or part.matrices or part.is_norm)
            and (self.calls[name] or not self.trace.calls)
            and type(part.module).forward is not nn.Module.forward
        ]
        head = self._head(outside)
        inside_embedding = "\0"
        for part in outside:
            role: Role = "norm" if part.is_norm else role_outside_blocks(part.name, part)
            if part is head:
                role = self.roles[part.name] = "head"
            elif role == "embedding" and not part.name.startswith(inside_embedding):
                inside_embedding = part.name + "."
            elif role != "norm":
                continue
            self._add_module(Site(part.name, "module", role))

    def _head(self, outside: list[Part]) -> Part | None:
        """The last linear map that follows a stack."""
        linear = [
            part
            for part in outside
            if any(len(shape) == 2 for shape in part.shapes.values())
            and not isinstance(part.module, nn.Embedding)
            and "pool" not in part.name
        ]
        named = [part for part in linear if role_outside_blocks(part.name, part) == "head"]
        if not self.trace.calls or not self.outline.stacks:
            return named[-1] if named else None
        late = [part for part in linear if self.calls[part.name][-1].start > self.stacks_end]
        choices = [part for part in late if part in named] or late
        # A model with several heads is judged by its widest, the one over the vocabulary.
        late_first = sorted(choices, key=lambda part: -self.calls[part.name][-1].start)
        if named and len({part.name.rpartition(".")[0] for part in choices}) > 1:
            return max(late_first, key=lambda part: part.matrices[0][0])
        return late_first[0] if late_first else None

    def _add_parameters(self) -> None:
        parameters = self.outline.parameters()
        first_names: dict[int, str] = {}
        for part in self.outline.parts.values():
            stack, block, _ = self.outline.owners.get(part.name, (None, None, ""))
            for key, shape in part.shapes.items():
                name, dtype = part.path(key), None
                if name in parameters:
                    first = first_names.setdefault(id(parameters[name]), name)
                    if first != name:
                        tied = self.sites[first]
                        self.sites[first] = replace(tied, aliases=(*tied.aliases, name))
                        continue
                    dtype = str(parameters[name].dtype).removeprefix("torch.")
                self.sites[name] = Site(
                    name,
                    "parameter",
                    self._parameter_role(part, key),
                    stack.name if stack else None,
                    self.positions[block] if block else None,
                    shape,
                    dtype,
                )

    def _parameter_role(self, part: Part, key: str) -> Role:
        if part.is_norm:
            return "norm"
        name = part.name
        while name:
            if name in self.roles:
                return self.roles[name]
            name = name.rpartition(".")[0]
        if part.name in self.outline.owners:
            return role_inside_block(f"{self.outline.owners[part.name][2]}.{key}")
        return role_outside_blocks(part.path(key), part)


def _slots(stack: Candidate, visits: list[Visit]) -> list[tuple[Block, list[Visit]]]:
    """The stack's blocks in forward order, each with its visits.

    A block that runs again on its own output, as in ALBERT, takes a new slot. One that runs
    again on other data, as in a siamese model, does not.
    """
    by_block: dict[Block, list[Visit]] = {block: [] for block in stack.blocks}
    for visit in visits:
        by_block[visit.block].append(visit)
    if any(later.follows(first) for own in by_block.values() for first, later in pairwise(own)):
        idle: list[tuple[Block, list[Visit]]] = [(b, []) for b, own in by_block.items() if not own]
        return [(visit.block, [visit]) for visit in visits] + idle
    slots = list(by_block.items())
    if all(by_block.values()):
        slots.sort(key=lambda slot: slot[1][0].calls[0].start)
    return slots


def _confirmed(visits: Mapping[Candidate, list[Visit]]) -> list[Candidate]:
    """Drops lists that turned out to run side by side, or to be plain layers beside a stack."""
    residual = {stack for stack in visits if any(v.anatomy.branches for v in visits[stack])}
    confirmed = []
    for stack, own in visits.items():
        attends = any(block.names_attention for block in stack.blocks)
        chained = len(own) < 2 or any(b.follows(a) for a, b in pairwise(own))
        if stack in residual:
            keep = chained or attends
        elif own:
            keep = attends or (chained and not residual and len(stack.blocks) > 1)
        else:
            keep = attends or not residual
        confirmed += [stack] if keep else []
    return confirmed
