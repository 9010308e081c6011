"""What a row of the variant table can say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import nn

from normprobe.errors import NormProbeError
from normprobe.reference.config import Config
from normprobe.reference.presets import Matrix

Branch = Literal["attention", "cross_attention", "ffn"]


@dataclass(frozen=True)
class Place:
    """Where in the model a slot is being filled."""

    config: Config
    stack: Literal["encoder", "decoder"]
    #: The width of the tensor that the slot receives.
    width: int
    block: int = 0
    branch: Branch = "attention"

    @property
    def branches(self) -> tuple[Branch, ...]:
        """The branches of each block of this stack, in order."""
        if self.stack == "decoder" and self.config.has_encoder:
            return "attention", "cross_attention", "ffn"
        return "attention", "ffn"

    @property
    def sublayers(self) -> int:
        return len(self.branches) * self.config.depth


#: Makes the module for one place in the formula.
Slot = Callable[[Place], nn.Module]


def empty(place: Place) -> nn.Module:
    return nn.Identity()


@dataclass(frozen=True)
class Variant:
    """A normalization design, as a way to fill the slots of one formula for each branch f:

    x ← post_norm(skip_scale(x) + branch_scale(out_norm(f(in_norm(x)))))
    """

    name: str
    summary: str
    citation: str
    in_norm: Slot = empty
    out_norm: Slot = empty
    post_norm: Slot = empty
    skip_scale: Slot = empty
    branch_scale: Slot = empty
    #: Before the last matrix of a branch.
    inner_norm: Slot = empty
    #: On each head's queries and keys.
    qk_norm: Slot = empty
    #: After the last block.
    final_norm: Slot = empty
    #: Multiplies a matrix as the preset drew it.
    gain: Callable[[Place, Matrix], float] = lambda place, matrix: 1.0
    #: Reparametrizes each matrix of a block in place.
    reparametrize: Callable[[nn.Module], object] | None = None
    #: Designs that reach beyond one sub-layer; see `blocks.py` and `stacks.py`.
    wiring: Literal["plain", "b2t", "dual", "dense", "drop"] = "plain"
    attention_logits: Literal["scaled", "unscaled", "cosine"] = "scaled"
    #: Whether each self-attention head has a learned gain.
    head_scale: bool = False
    #: Whether the branches of a block share one `branch_scale`.
    shared_branch_scale: bool = False
    #: Whether `skip_scale` is set from one forward pass.
    profiled: bool = False
    #: Whether the rows of the embedding and the head are scaled to unit length on use.
    unit_embeddings: bool = False
    #: Whether the stream has zero mean and is stored without its last coordinate.
    compressed: bool = False
    #: Whether a position's output depends on later tokens, even in a causal stack.
    leaks: bool = False

    def check(self, config: Config) -> None:
        """Refuse a pairing that could only give NaN."""
        width = config.width
        if self.reparametrize is not None and config.preset.variance("query", width, width) == 0:
            raise NormProbeError(
                f"{self.name} divides each matrix by its norm, and this init starts Q and K at 0. "
                "Choose another init."
            )
