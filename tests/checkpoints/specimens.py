"""Small models, and the float64 values that a scan of them must give."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from normprobe.record import MODEL


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        normed = self.ln_1(x)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        x = x + self.attn(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    """With nanoGPT's habits: a tied head, and only the last logits unless it is given targets."""

    def __init__(self, depth=3, width=16, vocabulary=50, context=24):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(width) for _ in range(depth))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets=None):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]))
        for block in self.h:
            x = block(x)
        if targets is None:
            return self.lm_head(self.ln_f(x[:, -1:])), None
        logits = self.lm_head(self.ln_f(x))
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def gpt(seed=0, **shape):
    torch.manual_seed(seed)
    return Gpt(**shape)


def stepped(model):
    """An optimizer that has state, as one in a real checkpoint does."""
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def llama(seed=0, head="LlamaForCausalLM", **settings):
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 64}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(num_attention_heads=2, **shape | settings)
    return getattr(transformers, head)(config)


def norm(tensor):
    return float(tensor.detach().double().norm())


def assert_norms(run, tensors, step=None):
    """The run has exactly these parameters, and their norms and their total are right."""
    expected = {name: norm(tensor) for name, tensor in dict(tensors).items()}
    measured = run.table("param_norm").at(int(run.steps[0]) if step is None else step)
    names = [site.name for site in run.layout.of_kind("parameter")]
    assert {name: measured[name] for name in names} == pytest.approx(expected, rel=1e-6, abs=0)
    assert measured[MODEL] == pytest.approx(math.hypot(*expected.values()), rel=1e-6)
