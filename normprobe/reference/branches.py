"""The two kinds of branch, attention and the feed-forward network."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normprobe.reference.design import Place, Variant
from normprobe.reference.norms import Scale

_FIRST_COSINE_SCALE = 10
_LARGEST_COSINE_SCALE = 100


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The preset draws the weights, from the model's own generator."""


class Attention(nn.Module):
    def __init__(self, variant: Variant, place: Place) -> None:
        super().__init__()
        width, self.heads = place.config.width, place.config.heads
        own = place.branch == "attention"
        self.causal = own and place.stack == "decoder"
        self.scale = (width // self.heads) ** -0.5 if variant.attention_logits == "scaled" else 1.0
        self.query = Linear(place.width, width)
        # A key bias would move all of a query's logits alike, which the softmax ignores.
        self.key = Linear(place.width, width, bias=False)
        self.value = Linear(place.width, width)
        self.query_norm = variant.qk_norm(replace(place, width=width // self.heads))
        self.key_norm = variant.qk_norm(replace(place, width=width // self.heads))
        self.log_scale = None
        if variant.attention_logits == "cosine":
            first = math.log(_FIRST_COSINE_SCALE)
            self.log_scale = nn.Parameter(torch.full((self.heads, 1, 1), first))
        scaled_heads = own and variant.head_scale
        self.head_scale = Scale(1.0, (self.heads, 1, 1)) if scaled_heads else nn.Identity()
        self.inner_norm = variant.inner_norm(replace(place, width=width))
        self.output = Linear(width, place.width)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        source = x if memory is None else memory
        query = self.query_norm(self._split_heads(self.query(x)))
        key = self.key_norm(self._split_heads(self.key(source)))
        value = self._split_heads(self.value(source))
        if self.log_scale is not None:
            scale = self.log_scale.clamp(max=math.log(_LARGEST_COSINE_SCALE)).exp()
            query, key = scale * F.normalize(query, dim=-1), F.normalize(key, dim=-1)
        heads = F.scaled_dot_product_attention(
            query, key, value, is_causal=self.causal, scale=self.scale
        )
        joined = self.head_scale(heads).transpose(1, 2).flatten(2)
        result: Tensor = self.output(self.inner_norm(joined))
        return result

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, variant: Variant, place: Place) -> None:
        super().__init__()
        config = place.config
        self.up = Linear(place.width, config.ffn_width)
        self.activation = nn.ReLU() if config.activation == "relu" else nn.GELU()
        self.inner_norm = variant.inner_norm(replace(place, width=config.ffn_width))
        self.down = Linear(config.ffn_width, place.width)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self.inner_norm(self.activation(self.up(x))))
        return result
