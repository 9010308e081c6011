import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference.equations import Equations, standardize

from normprobe import NormProbeError
from normprobe.reference import STACK_KINDS, VARIANTS, Config, Transformer, convert_pre_ln

DEPTH, WIDTH, HEADS, VOCABULARY = 4, 16, 2, 11


def config(stack="decoder", **changes):
    shape = {"depth": DEPTH, "width": WIDTH, "heads": HEADS, "vocabulary": VOCABULARY}
    return Config(stack=stack, **shape | changes)


def inputs(stack):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (3, 6), generator=generator)
    source = torch.randint(VOCABULARY, (3, 5), generator=generator)
    return tokens, source if stack == "encoder-decoder" else None


def shaken(model):
    """In float64, with no gain left at 1 and no bias or gate at 0 to hide a mistake."""
    generator = torch.Generator().manual_seed(2)
    for parameter in model.double().parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def equations_of(model):
    weights = model.state_dict(keep_vars=True)
    return Equations(model.variant.name, weights, model.config.stack, DEPTH, WIDTH, HEADS)


@pytest.mark.parametrize("stack", STACK_KINDS)
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_gradients_follow_the_equation(name, stack):
    model = shaken(Transformer(name, config(stack)))
    tolerance = 1e-9
    if name == "spectralnorm":
        for module in model.modules():
            if hasattr(module, "n_power_iterations"):
                module.n_power_iterations, tolerance = 300, 1e-2
    logits, expected = model(*inputs(stack)), equations_of(model).logits(*inputs(stack))
    torch.testing.assert_close(logits, expected, rtol=tolerance, atol=tolerance)
    if name != "spectralnorm":
        ours, theirs = (
            torch.autograd.grad(result.sin().sum(), list(model.parameters()))
            for result in (logits, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("pre", [False, True])
def test_blocks_equal_those_of_torch(pre):
    block = shaken(Transformer("pre-ln" if pre else "post-ln", config())).decoder.blocks[0]
    theirs = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=pre, dtype=torch.float64
    )
    attention, slot = block.attention.branch, "in_norm" if pre else "post_norm"
    query, key, value = attention.query, attention.key, attention.value
    theirs.self_attn.in_proj_weight.data = torch.cat([query.weight, key.weight, value.weight])
    theirs.self_attn.in_proj_bias.data = torch.cat([query.bias, 0 * query.bias, value.bias])
    theirs.self_attn.out_proj = attention.output
    theirs.linear1, theirs.linear2 = block.ffn.branch.up, block.ffn.branch.down
    theirs.norm1, theirs.norm2 = getattr(block.attention, slot), getattr(block.ffn, slot)
    x = torch.randn(2, 5, WIDTH, dtype=torch.float64)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    torch.testing.assert_close(block(x, None, []), theirs(x, mask))


SIZING = ("value", "output", "up", "down")
N = M = DEPTH


@pytest.mark.parametrize(
    ("name", "stack", "scaled", "encoder", "decoder"),
    [
        ("deepnorm", "encoder", SIZING, (8 * N) ** -0.25, None),
        ("deepnorm", "decoder", SIZING, None, (8 * M) ** -0.25),
        ("deepnorm", "encoder-decoder", SIZING, 0.87 * (N**4 * M) ** (-1 / 16), (12 * M) ** -0.25),
        ("sub-ln", "decoder", SIZING, None, math.log(2 * M) ** 0.5),
        (
            "sub-ln",
            "encoder-decoder",
            SIZING,
            (math.log(3 * M) * math.log(2 * N) / 3) ** 0.5,
            math.log(3 * M) ** 0.5,
        ),
        ("gpt2-init", "encoder-decoder", ("output", "down"), (2 * N) ** -0.5, (3 * M) ** -0.5),
        ("b2t-rescaled", "decoder", ("query", "key", *SIZING), None, M**-0.5),
        ("b2t", "decoder", (), None, None),
    ],
)
def test_initial_gains(name, stack, scaled, encoder, decoder):
    plain = Transformer("pre-ln", config(stack)).state_dict()
    for key, weight in Transformer(name, config(stack)).state_dict().items():
        if weight.ndim == 2:
            exempt = name == "sub-ln" and "cross_attention" in key
            gain = encoder if key.startswith("encoder") else decoder
            gain = gain if key.split(".")[-2] in scaled and not exempt else 1
            torch.testing.assert_close(weight, gain * plain[key])


@pytest.mark.parametrize(
    ("name", "depth", "parameter", "value"),
    [
        ("rezero", 2, "ffn.branch_scale.weight", 0),
        ("res-post-norm", 2, "ffn.out_norm.weight", 0),
        ("res-post-norm", 2, "attention.branch.log_scale", math.log(10)),
        ("layerscale", 18, "ffn.branch_scale.weight", 0.1),
        ("layerscale", 24, "ffn.branch_scale.weight", 1e-5),
        ("layerscale", 36, "ffn.branch_scale.weight", 1e-6),
        ("scalenorm", 2, "ffn.in_norm.weight", 4),
        ("dyt", 2, "ffn.in_norm.alpha", 0.5),
        ("dlcl", 2, "mix", 1 / 3),
        ("normformer", 2, "attention.branch.head_scale.weight", 1),
    ],
)
def test_starting_values(name, depth, parameter, value):
    found = Transformer(name, config(depth=depth)).decoder.blocks[1].get_parameter(parameter)
    assert found.flatten().tolist() == pytest.approx([value] * found.numel())


def test_cosine_attention_caps_its_scale():
    model = shaken(Transformer("res-post-norm", config()))
    model.decoder.blocks[0].attention.branch.log_scale.data.fill_(9)
    tokens = inputs("decoder")
    torch.testing.assert_close(model(*tokens), equations_of(model).logits(*tokens))


def test_admin_profiles_each_stack_as_it_goes():
    tokens, source = inputs("encoder-decoder")
    model = Transformer("admin", config("encoder-decoder"), sample=(tokens, source))
    equations, memory = equations_of(model), None
    for stack, given_tokens in (("encoder", source), ("decoder", tokens)):
        x, omega = equations.embed(given_tokens), torch.tensor(1.0)
        for index, block in enumerate(getattr(model, stack).blocks):
            for kind, sublayer in block.named_children():
                torch.testing.assert_close(sublayer.skip_scale.weight, omega.expand(WIDTH))
                branch = sublayer.branch(x, *[memory] * (kind == "cross_attention"))
                x, omega = (
                    standardize(omega * x + branch),
                    ((omega * x).var() + branch.var()).sqrt(),
                )
            assert omega > 1, index
        memory = x


def test_layer_drop_keeps_blocks_at_the_scheduled_rate_and_rescales_them():
    stack = Transformer("layer-drop", config()).decoder
    x, calls = torch.randn(1, 2, WIDTH), []
    for index, block in enumerate(stack.blocks):
        block.register_forward_pre_hook(lambda _, args, i=index: calls.append((i, args[3])))
    for _ in range(400):
        stack.passes = 1000
        stack(x)
    theta = 0.5 + 0.5 * math.exp(-1)
    for index in range(DEPTH):
        keeps = [keep for i, keep in calls if i == index]
        assert keeps[0] == pytest.approx(1 - index * (1 - theta) / DEPTH)
        assert len(keeps) / 400 == pytest.approx(keeps[0], abs=0.06)
    ffn = stack.blocks[0].ffn
    torch.testing.assert_close(ffn(x, keep=0.5), x + 2 * ffn.branch(ffn.in_norm(x)))
    calls.clear()
    stack.eval()(x)
    assert calls == [(index, 1.0) for index in range(DEPTH)]


@pytest.mark.parametrize("name", VARIANTS)
def test_the_table_knows_which_designs_see_the_future(name):
    tokens, _ = inputs("decoder")
    changed = torch.cat([tokens[:, :-1], (tokens[:, -1:] + 1) % VOCABULARY], 1)
    before, after = (shaken(Transformer(name, config()))(t)[:, :-1] for t in (tokens, changed))
    assert bool((before - after).abs().max() > 1e-9) == VARIANTS[name].leaks


@pytest.mark.parametrize("name", ["pre-ln", "admin", "spectralnorm", "layer-drop"])
def test_the_seed_alone_decides_and_the_global_rng_is_left_alone(name):
    state = torch.get_rng_state()
    first = Transformer(name, config(), seed=3)(*inputs("decoder"))
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, Transformer(name, config(), seed=3)(*inputs("decoder")))
    assert not torch.equal(first, Transformer(name, config(), seed=4)(*inputs("decoder")))


@pytest.mark.parametrize(
    ("init", "attention", "ffn"),
    [
        ("theory", 1, 0.5),
        ("xavier", 1, 0.32),
        ("fairseq", 0.5, 1 / 18),
        ("small", 0.16, 0.32),
        ("gpt", (0.0004 * 128) ** 2, 2 * (0.0004 * 128) ** 2),
        ("gpt-scaled", (0.0004 * 768) ** 2, 2 * (0.0004 * 768) ** 2),
    ],
)
def test_presets_give_the_derived_branch_sizes(init, attention, ffn):
    block = Transformer("pre-ln", config(depth=1, width=128, init=init)).decoder.blocks[0]

    def gain(layer):
        return layer.weight.detach().square().mean().item() * layer.in_features

    a, f = block.attention.branch, block.ffn.branch
    assert gain(a.value) * gain(a.output) == pytest.approx(attention, rel=0.05)
    assert gain(f.up) * gain(f.down) / 2 == pytest.approx(ffn, rel=0.05)


@given(
    stack=st.sampled_from(STACK_KINDS),
    target=st.sampled_from(["rmsnorm", "pre-crmsnorm"]),
    init=st.sampled_from(["xavier", "fairseq", "gpt"]),
    tied=st.booleans(),
    width=st.sampled_from([4, 6, 16]),
)
def test_conversion_keeps_the_logits(stack, target, init, tied, width):
    model = shaken(Transformer("pre-ln", config(stack, init=init, tied=tied, width=width, depth=2)))
    converted = convert_pre_ln(model, target)
    assert converted.variant.name == target
    torch.testing.assert_close(converted(*inputs(stack)), model(*inputs(stack)), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Transformer("preln"), "Did you mean pre-ln"),
        (lambda: Config(width=30), "multiple of the 4 heads"),
        (lambda: Config(depth=0), "depth must be at least 1"),
        (lambda: Config(init="he"), "No init 'he'"),
        (lambda: Config(stack="gpt"), "No stack 'gpt'"),
        (lambda: Transformer("weightnorm", config(init="theory")), "starts Q and K at 0"),
        (lambda: Transformer("pre-ln", config())(*inputs("encoder-decoder")), "takes `source`"),
        (lambda: Transformer("pre-ln", config(context=4))(*inputs("decoder")), "context of 4"),
        (lambda: convert_pre_ln(Transformer("post-ln", config()), "rmsnorm"), "Only pre-ln"),
    ],
)
def test_bad_requests_name_their_cause(build, message):
    with pytest.raises(NormProbeError, match=message):
        build()
