"""The way into the stream and the way out of it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normprobe.reference.branches import Linear
from normprobe.reference.config import Config
from normprobe.reference.design import Variant

_FIXNORM_BOUND = 0.01


class Embedding(nn.Embedding):
    """Tokens and their positions, `width` wide."""

    positions: Tensor

    def __init__(
        self, variant: Variant, config: Config, width: int, generator: torch.Generator
    ) -> None:
        shape = config.vocabulary, width
        super().__init__(*shape, _weight=_token_matrix(variant, config, width, generator))
        preset = config.preset
        self.unit_rows = variant.unit_embeddings
        self.scale = math.sqrt(config.width) if preset.scale_embeddings or self.unit_rows else 1.0
        table = torch.zeros(config.context, width)
        if preset.positions == "learned":
            std = preset.embedding_std(config.width)
            self.positions = nn.Parameter(table.normal_(std=std, generator=generator))
        else:
            fixed = _sinusoids(config)[:, :width] if preset.positions == "sinusoids" else table
            self.register_buffer("positions", fixed)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = super().forward(tokens)
        rows = F.normalize(rows, dim=-1) if self.unit_rows else rows
        return self.scale * rows + self.positions[: tokens.shape[1]]


class Head(Linear):
    def __init__(
        self, variant: Variant, config: Config, embedding: Embedding, generator: torch.Generator
    ) -> None:
        width = embedding.embedding_dim
        super().__init__(width, config.vocabulary, bias=config.head_bias)
        self.unit_rows = variant.unit_embeddings
        own = nn.Parameter(_token_matrix(variant, config, width, generator))
        self.weight = embedding.weight if config.tied else own
        if config.head_bias:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = F.normalize(self.weight, dim=-1) if self.unit_rows else self.weight
        return F.linear(x, weight, self.bias)


def _token_matrix(
    variant: Variant, config: Config, width: int, generator: torch.Generator
) -> Tensor:
    matrix = torch.empty(config.vocabulary, width)
    if variant.unit_embeddings:
        return matrix.uniform_(-_FIXNORM_BOUND, _FIXNORM_BOUND, generator=generator)
    return matrix.normal_(std=config.preset.embedding_std(config.width), generator=generator)


def _sinusoids(config: Config) -> Tensor:
    rates = 10_000 ** (-torch.arange(0, config.width, 2) / config.width)
    angles = torch.outer(torch.arange(config.context), rates)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
