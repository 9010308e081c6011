"""The step that is timed: a GPT in the usual style, with AdamW and clipping."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Shape:
    depth: int
    width: int
    batch: int
    length: int
    vocabulary: int

    def __str__(self):
        return f"{self.depth} × {self.width}, batch {self.batch}×{self.length}"


SHAPES = {
    "cpu": [Shape(12, 64, 8, 32, 256), Shape(6, 256, 4, 128, 256)],
    "cuda": [
        Shape(12, 768, 16, 1024, 50304),
        Shape(24, 1024, 4, 1024, 50304),
        Shape(6, 384, 64, 256, 256),
    ],
}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(width // 64, 4)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.wte = nn.Embedding(shape.vocabulary, shape.width)
        self.wpe = nn.Embedding(shape.length, shape.width)
        self.h = nn.ModuleList(Block(shape.width) for _ in range(shape.depth))
        self.ln_f = nn.LayerNorm(shape.width)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.lm_head.weight = self.wte.weight
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, targets):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        for block in self.h:
            x = block(x)
        return F.cross_entropy(self.lm_head(self.ln_f(x)).flatten(0, 1), targets.flatten())


class Training:
    """Each contender gets its own copy, with the same weights and data."""

    def __init__(self, shape, device="cpu", compiled=False):
        torch.manual_seed(0)
        self.on_gpu = device != "cpu"
        self.model = Gpt(shape).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=self.on_gpu or None)
        self.forward = torch.compile(self.model) if compiled else self.model
        self.text = torch.randint(
            shape.vocabulary, (64, 2, shape.batch, shape.length), device=device
        )
        self.steps = 0

    def batch(self):
        return tuple(self.text[self.steps % len(self.text)])

    def backward(self):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu):
            loss = self.forward(*self.batch())
        loss.backward()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def step(self):
        self.backward()
        self.update()
