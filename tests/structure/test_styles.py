"""Blocks, branches and placement in the ways that people write them, under unhelpful names."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from models import VOCABULARY, WIDTH, Attention, Block, Gpt, feed_forward, token_loss, tokens, value
from torch import nn
from twin import assert_matches, expected_values, norm

from normprobe import Probe, snapshot

IDS = tokens()


def loss_of(model):
    return model(IDS, IDS)[1]


class Rescale(nn.Module):
    """An RMS norm by another name."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


class Mix(Attention):
    pass


NORMS = {
    "module": lambda: nn.LayerNorm(WIDTH),
    "custom": Rescale,
    "function": lambda: lambda x: F.layer_norm(x, (WIDTH,)),
    "inline": lambda: lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
}
WIRINGS = {
    "pre": lambda x, f, n, m: x + F.dropout(f(n(x)), 0.0),
    "post": lambda x, f, n, m: n(2 * x + f(x)),
    "branch-output": lambda x, f, n, m: x + n(f(x)),
    "sandwich": lambda x, f, n, m: torch.add(x, m(f(n(x))), alpha=0.5),
    "none": lambda x, f, n, m: x + 0.1 * f(x),
}


@given(st.sampled_from(list(WIRINGS)), st.sampled_from(list(WIRINGS)), st.sampled_from(list(NORMS)))
def test_placement_and_roles_come_from_the_wiring(first, second, kind):
    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.p, self.q = Mix(), feed_forward()
            self.a, self.b, self.c, self.d = (NORMS[kind]() for _ in range(4))

        def forward(self, x):
            return WIRINGS[second](
                WIRINGS[first](x, self.p, self.a, self.b), self.q, self.c, self.d
            )

    layout = snapshot(Gpt(Unit, depth=2), loss_of).layout
    kinds = {first, second} - {"none"} or {"none"}
    assert layout.stacks[0].placement == (kinds.pop() if len(kinds) == 1 else "mixed")
    roles = [layout.sites[f"h.1.{name}"].role for name in ("p", "p.qkv.weight", "q", "q.2.bias")]
    assert roles == ["attention", "attention", "ffn", "ffn"]


class Model(nn.Module):
    """`layers` is registered as given, and `run` takes the stream through it."""

    def __init__(self, layers, run):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        for name, module in layers.items():
            self.add_module(name, module)
        self.head, self.run = nn.Linear(WIDTH, VOCABULARY), run

    def forward(self, ids, targets):
        return None, token_loss(self.head(self.run(self, self.embed(ids)).tanh()), targets)


def through(blocks, x):
    for block in blocks:
        x = block(x)
    return x


CONTAINERS = {
    "numbered": (
        lambda: {f"layer_{i}": Block() for i in (10, 2, 1)},
        lambda m, x: through([m.layer_1, m.layer_2, m.layer_10], x),
        ("layer", ["layer_1", "layer_2", "layer_10"]),
    ),
    "dict": (
        lambda: {"parts": nn.ModuleDict({key: Block() for key in "cab"})},
        lambda m, x: through([m.parts[key] for key in "abc"], x),
        ("parts", ["parts.a", "parts.b", "parts.c"]),
    ),
    "sequential": (
        lambda: {
            "net": nn.Sequential(
                OrderedDict(a=nn.Dropout(0), b=Block(), c=Block(), d=nn.LayerNorm(WIDTH))
            )
        },
        lambda m, x: m.net(x),
        ("net", ["net.b", "net.c"]),
    ),
    "one-block": (lambda: {"h": nn.ModuleList([Block()])}, lambda m, x: m.h[0](x), ("h", ["h.0"])),
    "siamese": (
        lambda: {"h": nn.ModuleList([Block(), Block()])},
        lambda m, x: through(m.h, x) * through(m.h, x.flip(1)),
        ("h", ["h.0", "h.1"]),
    ),
    "beside-heads": (
        lambda: {
            "h": nn.ModuleList([Block(), Block()]),
            "tasks": nn.ModuleList([feed_forward(), feed_forward()]),
        },
        lambda m, x: sum(task(y) for y in [through(m.h, x)] for task in m.tasks),
        ("h", ["h.0", "h.1"]),
    ),
}


@pytest.mark.parametrize("style", CONTAINERS)
def test_containers(style):
    layers, run_layers, expected = CONTAINERS[style]
    model = Model(layers(), run_layers)
    run = snapshot(model, loss_of)
    assert [(s.name, s.blocks, s.placement) for s in run.layout.stacks] == [(*expected, "pre")]
    assert_matches(run, 0, expected_values(model, loss_of, run.layout))


def pre(module):
    return nn.Sequential(nn.LayerNorm(WIDTH), module)


def nested(model, x, keep):
    for attend, feed in model.layers:
        x = attend(x) + x
        x = keep(x + F.dropout(feed(x), 0.0))
    return x


def flat(model, x, keep):
    for index, layer in enumerate(model.layers):
        x = x + layer(x)
        keep(x) if index % 2 else None
    return x


def zipped(model, x, keep):
    for attend, feed in zip(model.attns, model.ffns, strict=True):
        x = F.layer_norm(x + attend(x), (WIDTH,))
        x = keep(F.layer_norm(x + feed(x), (WIDTH,)))
    return x


UNCALLED = {
    nested: lambda: {
        "layers": nn.ModuleList(
            nn.ModuleList([pre(Attention()), pre(feed_forward())]) for _ in range(3)
        )
    },
    flat: lambda: {"layers": nn.ModuleList(pre(f()) for f in [Attention, feed_forward] * 3)},
    zipped: lambda: {
        "attns": nn.ModuleList(Attention() for _ in range(3)),
        "ffns": nn.ModuleList(feed_forward() for _ in range(3)),
    },
}


@pytest.mark.parametrize("wiring", UNCALLED)
def test_a_block_that_is_never_called_still_gives_the_stream_that_leaves_it(wiring):
    streams = []

    def keep(x):
        x.retain_grad()
        streams.append(x)
        return x

    model = Model(UNCALLED[wiring](), lambda m, x: wiring(m, x, keep))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        for _ in range(2):
            loss_of(model).backward()
            optimizer.step()
    (stack,) = probe.run.layout.stacks
    assert stack.placement == ("post" if wiring is zipped else "pre")
    for metric, measure in (
        ("act_max", lambda x: x.abs().max().item()),
        ("act_grad_norm", lambda x: norm(x.grad)),
    ):
        found = probe.run.table(metric, stack.blocks).values.ravel().tolist()
        assert found == pytest.approx([measure(x) for x in streams])


def test_parallel_attention_and_ffn():
    class Parallel(Block):
        def forward(self, x):
            normed = self.ln_1(x)
            return self.attn(normed) + self.mlp(normed) + x

    layout = snapshot(Gpt(Parallel), loss_of).layout
    assert layout.stacks[0].placement == "pre"
    assert [layout.sites[name].role for name in ("h.0.attn", "h.0.mlp")] == ["attention", "ffn"]


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer(norm_first):
    model = nn.Transformer(WIDTH, 2, 2, 3, 32, 0.0, norm_first=norm_first, batch_first=True)
    source, target = torch.randn(2, 2, 5, WIDTH)
    layout = snapshot(model, lambda m: m(source, target)[..., 0].sum()).layout
    placement = "pre" if norm_first else "post"
    found = [(stack.name, len(stack.blocks), stack.placement) for stack in layout.stacks]
    assert found == [("encoder.layers", 2, placement), ("decoder.layers", 3, placement)]
    names = ("self_attn", "multihead_attn", "linear1.weight", "norm3.weight")
    roles = [layout.sites[f"decoder.layers.0.{name}"].role for name in names]
    assert roles == ["attention", "cross_attention", "ffn", "norm"]


def test_a_block_dropped_in_the_first_pass_is_missing_there_and_read_later():
    dropped = [1]
    model = Gpt(
        run_block=lambda block, x: x if any(block is model.h[i] for i in dropped) else block(x)
    )
    with Probe(model) as probe:
        for _ in range(2):
            loss_of(model).backward()
            probe.step()
            dropped.clear()
    assert "h.1" not in probe.run.table("act_rms").at(0)
    assert (
        value(probe.run, "act_rms", "h.1", 1) > 0 and value(probe.run, "act_rms", "h.1.mlp", 1) > 0
    )


def test_a_block_with_no_skip_path_is_unknown():
    class Plain(Block):
        def forward(self, x):
            return self.mlp(self.attn(self.ln_1(x)))

    assert snapshot(Gpt(Plain), loss_of).layout.stacks[0].placement == "unknown"


def test_blocks_overrides_discovery():
    model = Model({"low": Block(), "high": Block()}, lambda m, x: m.high(m.low(x)))
    assert snapshot(model, loss_of).layout.stacks == []
    run = snapshot(model, loss_of, blocks=[[model.low, model.high]])
    assert [(s.blocks, s.placement) for s in run.layout.stacks] == [(["low", "high"], "pre")]
    assert_matches(run, 0, expected_values(model, loss_of, run.layout))
