"""Where values are measured: the stacks of a model, and its sites."""

import math
from dataclasses import dataclass, field
from typing import Literal

MODEL = "(model)"

Role = Literal[
    "block", "attention", "cross_attention", "ffn", "norm", "embedding", "head", "model", "other"
]
Placement = Literal["pre", "post", "branch-output", "sandwich", "mixed", "none", "unknown"]
# A "module" is a branch, a norm, an embedding or the head. An "expert" is one slice,
# `name[3]`, of a parameter that stacks all the experts of a layer.
Kind = Literal["model", "block", "module", "parameter", "expert"]


@dataclass(frozen=True)
class Site:
    """One named place in the model. The fields after `block` describe parameters only."""

    name: str
    kind: Kind
    role: Role
    stack: str | None = None
    block: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    #: The other names of a tied tensor.
    aliases: tuple[str, ...] = ()
    #: None where no optimizer was in sight.
    in_optimizer: bool | None = None
    #: For a parameter resized in training: (step, the element count before that step).
    resized: tuple[tuple[int, int], ...] = ()

    @property
    def numel(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)


@dataclass(frozen=True)
class Stack:
    """Blocks that run one after another, such as an encoder. `blocks` holds their site names."""

    name: str
    blocks: list[str]
    placement: Placement = "unknown"


@dataclass(frozen=True)
class Layout:
    """The stacks in forward order, and every site by name, `(model)` and the blocks included."""

    stacks: list[Stack] = field(default_factory=list)
    sites: dict[str, Site] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.sites.setdefault(MODEL, Site(MODEL, "model", "model"))
        for stack in self.stacks:
            for index, name in enumerate(stack.blocks):
                self.sites[name] = Site(name, "block", "block", stack.name, index)

    def stack(self, name: str) -> Stack:
        return next(stack for stack in self.stacks if stack.name == name)

    def of_kind(self, kind: Kind) -> list[Site]:
        return [site for site in self.sites.values() if site.kind == kind]

    def block_of(self, site: Site) -> str | None:
        """The name of the block that holds `site`."""
        if site.stack is None or site.block is None:
            return None
        return self.stack(site.stack).blocks[site.block]

    def pools_of(self, name: str) -> list[str]:
        """The sites that pool this parameter's metrics: the model, and its block."""
        site = self.sites[name]
        if site.kind != "parameter":
            return []
        block = self.block_of(site)
        return [MODEL] if block is None else [MODEL, block]
