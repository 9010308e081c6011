"""The residual formula, a block of two or three such sub-layers, and the rewired blocks.

`history` starts as the stack's input alone. Blocks of designs that look back add to it.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from normprobe.reference.branches import Attention, FeedForward
from normprobe.reference.design import Branch, Place, Variant


class Sublayer(nn.Module):
    def __init__(self, variant: Variant, place: Place) -> None:
        super().__init__()
        self.place = place
        self.in_norm = variant.in_norm(place)
        self.branch = (FeedForward if place.branch == "ffn" else Attention)(variant, place)
        self.out_norm = variant.out_norm(place)
        self.branch_scale = variant.branch_scale(place)
        self.skip_scale = variant.skip_scale(place)
        self.post_norm = variant.post_norm(place)

    def forward(
        self,
        x: Tensor,
        *memory: Tensor,
        shortcut: Tensor | None = None,
        keep: float = 1.0,
        branches: list[Tensor] | None = None,
    ) -> Tensor:
        """`shortcut` joins the sum, `keep` divides the branch, and `branches` collects it."""
        branch = self.branch_scale(self.out_norm(self.branch(self.in_norm(x), *memory)))
        if branches is not None:
            branches.append(branch)
        total = self.skip_scale(x) + (branch if keep == 1 else branch / keep)
        result: Tensor = self.post_norm(total if shortcut is None else total + shortcut)
        return result


class Block(nn.Module):
    def __init__(self, variant: Variant, place: Place) -> None:
        super().__init__()
        if variant.shared_branch_scale:
            shared = variant.branch_scale(place)
            variant = replace(variant, branch_scale=lambda place: shared)

        def sublayer(branch: Branch) -> Sublayer:
            return Sublayer(variant, replace(place, branch=branch))

        self.attention = sublayer("attention")
        crosses = "cross_attention" in place.branches
        self.cross_attention = sublayer("cross_attention") if crosses else None
        self.ffn = sublayer("ffn")

    def forward(
        self, x: Tensor, memory: Tensor | None, history: list[Tensor], keep: float = 1.0
    ) -> Tensor:
        return self._sublayers(x, memory, keep=keep)

    def _sublayers(
        self,
        x: Tensor,
        memory: Tensor | None,
        *,
        shortcut: Tensor | None = None,
        keep: float = 1.0,
        branches: list[Tensor] | None = None,
    ) -> Tensor:
        x = self.attention(x, keep=keep, branches=branches)
        if self.cross_attention is not None:
            x = self.cross_attention(x, memory, keep=keep, branches=branches)
        result: Tensor = self.ffn(x, shortcut=shortcut, keep=keep, branches=branches)
        return result


class B2TBlock(Block):
    """The block's input joins its last sum, and so passes every norm but the last."""

    def forward(
        self, x: Tensor, memory: Tensor | None, history: list[Tensor], keep: float = 1.0
    ) -> Tensor:
        return self._sublayers(x, memory, shortcut=x)


class DualBlock(Block):
    """ResiDual: each branch also goes to a second stream, which is the sum of `history`."""

    def forward(
        self, x: Tensor, memory: Tensor | None, history: list[Tensor], keep: float = 1.0
    ) -> Tensor:
        return self._sublayers(x, memory, branches=history)


class DenseBlock(Block):
    """Post-norm DLCL: hands on a normalized, learned mix of the embedding and every output."""

    def __init__(self, variant: Variant, place: Place) -> None:
        super().__init__(variant, place)
        terms = place.block + 2
        self.mix = nn.Parameter(torch.full((terms,), 1 / terms))
        self.mix_norm = variant.post_norm(place)

    def forward(
        self, x: Tensor, memory: Tensor | None, history: list[Tensor], keep: float = 1.0
    ) -> Tensor:
        history.append(self._sublayers(x, memory))
        # Summed term by term: stacking would keep a copy of the history for every block.
        result: Tensor = self.mix_norm(sum(w * y for w, y in zip(self.mix, history, strict=True)))
        return result
