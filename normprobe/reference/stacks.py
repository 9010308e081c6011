"""Blocks in a row, and the designs that change how the row is run."""

import math

import torch
from torch import Tensor, nn

from normprobe.reference.blocks import B2TBlock, Block, DenseBlock, DualBlock
from normprobe.reference.design import Place, Variant


class Stack(nn.Module):
    def __init__(
        self, variant: Variant, place: Place, block: type[Block], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.generator = generator
        self.blocks = nn.ModuleList(
            block(variant, Place(place.config, place.stack, place.width, index))
            for index in range(place.config.depth)
        )
        self.final_norm = variant.final_norm(place)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        history = [x]
        for block, keep in self._chosen_blocks():
            x = block(x, memory, history, keep)
        return self._finish(x, history)

    def _chosen_blocks(self) -> list[tuple[nn.Module, float]]:
        """The blocks of this pass, each with the probability that it had of running."""
        return [(block, 1.0) for block in self.blocks]

    def _finish(self, x: Tensor, history: list[Tensor]) -> Tensor:
        result: Tensor = self.final_norm(x)
        return result


class DualStack(Stack):
    """ResiDual: the Post-LN stream plus the normalized second stream."""

    def _finish(self, x: Tensor, history: list[Tensor]) -> Tensor:
        result: Tensor = x + self.final_norm(sum(history))
        return result


class DroppingStack(Stack):
    """Progressive layer dropping: in training, block i of L runs with chance 1 − i(1 − θ)/L.

    θ falls from 1 to `floor` as exp(−rate·t), where t counts training passes.
    """

    floor = 0.5
    rate = 0.001
    passes = 0

    def _chosen_blocks(self) -> list[tuple[nn.Module, float]]:
        if not self.training:
            return super()._chosen_blocks()
        theta = self.floor + (1 - self.floor) * math.exp(-self.rate * self.passes)
        self.passes += 1
        depth = len(self.blocks)
        keeps = [1 - index * (1 - theta) / depth for index in range(depth)]
        draws = torch.rand(depth, generator=self.generator).tolist()
        return [(b, p) for b, p, draw in zip(self.blocks, keeps, draws, strict=True) if draw < p]


_WIRINGS: dict[str, tuple[type[Stack], type[Block]]] = {
    "plain": (Stack, Block),
    "b2t": (Stack, B2TBlock),
    "dual": (DualStack, DualBlock),
    "dense": (Stack, DenseBlock),
    "drop": (DroppingStack, Block),
}


def build_stack(variant: Variant, place: Place, generator: torch.Generator) -> Stack:
    stack, block = _WIRINGS[variant.wiring]
    return stack(variant, place, block, generator)
