"""Proposes stacks from the shape of the module tree. A watched pass confirms or drops them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from normprobe.errors import NormProbeError
from normprobe.record import MODEL
from normprobe.structure.parts import Part, wrapper_chain

_NUMBERED = re.compile(r"(.*?)_?(\d+)")
_SIDE_BY_SIDE = re.compile(r"expert|(^|_)heads?$", re.IGNORECASE)


@dataclass(eq=False)
class Block:
    """Usually one module. Sub-layers kept in flat or parallel lists make a block of several."""

    name: str
    members: list[Part]

    @property
    def is_callable(self) -> bool:
        module = self.members[0].module
        return len(self.members) == 1 and type(module).forward is not nn.Module.forward  # type: ignore[union-attr]

    @property
    def names_attention(self) -> bool:
        return any(member.names_attention for member in self.members)


@dataclass(eq=False)
class Candidate:
    name: str
    blocks: list[Block]


def propose_stacks(root: Part) -> list[Candidate]:
    found = _search(root)
    if any(block.names_attention for stack in found for block in stack.blocks):
        # Beside a real stack, a list of modules with neither attention nor norms is some head.
        found = [
            stack
            for stack in found
            if any(b.names_attention or any(m.norms for m in b.members) for b in stack.blocks)
        ]
    # Names in a checkpoint are sorted, which puts the decoder first.
    return sorted(found, key=lambda stack: "decoder" in stack.name)


def given_stacks(root: Part, blocks: Sequence[Sequence[nn.Module]]) -> list[Candidate]:
    """The stacks that the user passed as `blocks=`."""
    parts = {id(part.module): part for part in root.walk()}
    stacks: list[Candidate] = []
    for modules in blocks if isinstance(blocks, Iterable) else [blocks]:
        if not hasattr(modules, "__len__") or not len(modules):
            raise NormProbeError(
                "blocks must be a list of non-empty lists of modules, one list a stack, such as "
                f"blocks=[model.layers]; got an entry of type {type(modules).__name__}."
            )
        members = []
        for module in modules.values() if isinstance(modules, nn.ModuleDict) else modules:
            inner = wrapper_chain(module)[-1] if isinstance(module, nn.Module) else module
            if id(inner) not in parts or parts[id(inner)] is root:
                raise NormProbeError(
                    f"blocks holds a {type(module).__name__} that is not a submodule of the model."
                )
            members.append(parts[id(inner)])
        members = list(dict.fromkeys(members))
        stem = os.path.commonprefix([m.name.rstrip("0123456789") for m in members])  # noqa: RUF071
        name = stem.rstrip("._") or MODEL
        if any(stack.name == name for stack in stacks):
            name = f"{name}[{len(stacks)}]"
        stacks.append(Candidate(name, [Block(member.name, [member]) for member in members]))
    return stacks


def _search(part: Part) -> list[Candidate]:
    if _SIDE_BY_SIDE.search(part.key) and _is_list(part):
        return []
    below = {child: _search(child) for child in part.children.values() if child.matrices}
    found = []
    if zipped := _zipped_lists(part):
        found.append(zipped)
        taken = {member for block in zipped.blocks for member in block.members}
        below = {c: s for c, s in below.items() if taken.isdisjoint(c.children.values())}
    for name, group in _groups(part):
        members = _block_like(group, part)
        alone = len(members) == 1
        # Parallel lists inside each of many members are one block's sub-layers, as in LongCat.
        stages = [
            member
            for member in members
            if _holds_stack(below.get(member, []), alone=alone)
            and (alone or not _zipped_lists(member))
        ]
        if members and not stages:
            found.append(Candidate(name, _blocks(name, members)))
            below = {child: stacks for child, stacks in below.items() if child not in members}
    return found + [stack for stacks in below.values() for stack in stacks]


def _is_list(part: Part) -> bool:
    if part.module is not None:
        return isinstance(part.module, nn.ModuleList | nn.Sequential) or _all_numbered(part)
    return _all_numbered(part)


def _all_numbered(part: Part) -> bool:
    return bool(part.children) and all(key.isdecimal() for key in part.children)


def _groups(part: Part) -> list[tuple[str, list[Part]]]:
    """The runs of children that could be a stack, each with the name it would have."""
    children = list(part.children.values())
    if _all_numbered(part):
        children.sort(key=lambda child: int(child.key))
    alike = len({child.signature for child in children}) == 1
    keyed = isinstance(part.module, nn.ModuleDict) or (part.module is None and len(children) > 2)
    if _is_list(part) or (keyed and alike):
        return [(part.name or MODEL, children)]
    by_stem: dict[str, dict[int, Part]] = defaultdict(dict)
    for child in children:
        if match := _NUMBERED.fullmatch(child.key):
            by_stem[match[1]][int(match[2])] = child
    return [
        (part.path(stem).rstrip(".") or MODEL, [numbered[number] for number in sorted(numbered)])
        for stem, numbered in by_stem.items()
        if len(numbered) > 1
    ]


def _block_like(group: list[Part], container: Part) -> list[Part]:
    members = [
        part
        for part in group
        if len(part.matrices) >= (1 if part.children and not _is_list(part) else 2)
        and not isinstance(part.module, nn.RNNBase | nn.RNNCellBase)
    ]
    convolutions = all(len(shape) > 2 for part in members for shape in part.matrices)
    if convolutions and not any(part.names_attention for part in members):
        return []  # a feature extractor
    if isinstance(container.module, nn.Sequential) or len(members) < len(group):
        # A whole model in one list has an embedding and a head at its ends.
        kinds = Counter(part.kind or part.signature for part in members)
        typical = max(kinds.values()) > 1 or any(part.names_attention for part in members)
        for end in (0, -1):
            part = members[end]
            if typical and kinds[part.kind or part.signature] == 1 and not part.names_attention:
                del members[end]
    return members


def _holds_stack(inner: list[Candidate], *, alone: bool) -> bool:
    """Whether a member is a stage of whole blocks, not one block with a list of sub-layers."""
    for stack in inner:
        parts = [member for block in stack.blocks for member in block.members]
        if all(sum(m.norms for m in block.members) >= 2 for block in stack.blocks):
            # Sandwiched sub-layers have two norms too, but differ from one another.
            if len({part.kind for part in parts}) == 1 or len(stack.blocks) > 3:
                return len({block.names_attention for block in stack.blocks}) == 1 or alone
        elif alone and len(parts) > 1 and len({part.signature for part in parts}) == 1:
            return all(part.names_attention for part in parts)
    return False


def _blocks(stack: str, members: list[Part]) -> list[Block]:
    """One block a member, unless the list alternates attention and feed-forward sub-layers."""
    if all(member.norms <= 1 for member in members):
        for period in (2, 3):
            runs = [members[i : i + period] for i in range(0, len(members), period)]
            pattern = [True] * (period - 1) + [False]
            if len(runs) > 1 and all([m.names_attention for m in run] == pattern for run in runs):
                return [Block(f"{stack}[{index}]", run) for index, run in enumerate(runs)]
    return [Block(member.name, [member]) for member in members]


def _zipped_lists(part: Part) -> Candidate | None:
    """XLM's way: a list of attentions, one of FFNs and some of norms, all of one length."""
    lists = [
        child
        for child in part.children.values()
        if _is_list(child) and len({member.signature for member in child.children.values()}) == 1
    ]
    for attention in lists:
        depth = len(attention.children)
        peers = [other for other in lists if len(other.children) == depth]
        has_ffn = any(other.matrices and not other.names_attention for other in peers)
        norm_lists = sum(other.norms == depth and not other.matrices for other in peers)
        bare = norm_lists > 1 or all(other.norms <= depth for other in peers)
        no_own_ffn = all(len(child.matrices) <= 5 for child in attention.children.values())
        if attention.names_attention and has_ffn and bare and no_own_ffn:
            columns = [_groups(other)[0][1] for other in peers]
            name = part.name or MODEL
            rows = zip(*columns, strict=True)
            return Candidate(name, [Block(f"{name}[{i}]", [*row]) for i, row in enumerate(rows)])
    return None
