"""Unusual parameters and extreme values. Numbered as in docs/support.md."""

import math

import peft
import pytest
import torch
from models import (
    WIDTH,
    Block,
    Gpt,
    checkpointed,
    feed_forward,
    hugging_face,
    reasons_for,
    tokens,
    train,
    value,
)
from torch import nn
from twin import assert_matches, expected_values, norm

from normprobe import Probe, snapshot
from normprobe.probe import updates
from normprobe.record import reasons

IDS = tokens()


def loss_of(model):
    return model(IDS, IDS)[1]


def test_b23_gradients_taken_away_in_backward_are_unavailable_not_zero():
    model = Gpt()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    model.placeholder = nn.Parameter(torch.empty(0))
    run = snapshot(model, loss_of)
    assert "grad_norm" not in run.metrics
    assert "taken away" in reasons_for(run, "wte.weight")
    assert "placeholder" in reasons_for(run, "placeholder")
    assert "(model)" not in run.table("param_norm").at(0)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_b24_values_near_the_ends_of_float32(scale):
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, 600, False), nn.Linear(600, WIDTH, False)

        def forward(self, x):
            return x + self.down(self.up(x))

    model = nn.Sequential(Linear(), Linear())
    inputs = torch.randn(4, 200, WIDTH, generator=torch.Generator().manual_seed(0)) * scale

    def loss_fn(m):
        return m(inputs.to(m[0].up.weight.dtype))[..., 0].mean()

    run = snapshot(model, loss_fn)
    assert_matches(run, 0, expected_values(model, loss_fn, run.layout), 1e-3)
    assert value(run, "act_rms", "1") == pytest.approx(scale, rel=0.5, abs=0)
    assert value(run, "act_kurtosis", "1") == pytest.approx(3, rel=0.2)


def test_b27_sparse_gradients():
    model = nn.Embedding(5, 4, sparse=True)
    with Probe(model) as probe:
        model(torch.tensor([1, 1, 2])).sum().backward()
        probe.step()
    assert value(probe.run, "grad_norm") == pytest.approx(20**0.5)
    assert value(probe.run, "grad_rms") == pytest.approx(1)
    assert not model.weight.grad.is_coalesced()


def test_b28_a_tied_tensor_counts_once():
    model = Gpt()
    model.lm_head.weight = model.wte.weight
    run = snapshot(model, loss_of)
    assert run.layout.sites["wte.weight"].aliases == ("lm_head.weight",)
    assert_matches(run, 0, expected_values(model, loss_of, run.layout))


def test_b30_series_start_and_stop_with_freezing():
    model = Gpt()
    model.h[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Probe(model, optimizer) as probe:
        train(model, optimizer, 3)
        model.h[0].requires_grad_(True)
        train(model, optimizer, 3)
        model.h[1].requires_grad_(False)
        train(model, optimizer, 2)
    gradients = probe.run.table("grad_norm")
    assert gradients.series("h.0")[0].tolist() == [3, 4, 5, 6, 7]
    assert gradients.series("h.1")[0].tolist() == [0, 1, 2, 3, 4, 5]
    frozen = {e.site: e.step for e in probe.run.unmeasured if e.reason == reasons.FROZEN}
    assert (frozen["h.0.ln_1.weight"], frozen["h.1.ln_1.weight"]) == (0, 6)


def test_b30_embeddings_resized_after_attaching():
    model = hugging_face("llama")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    name, sizes = "model.embed_tokens.weight", []
    with Probe(model, optimizer) as probe:
        for rows in (40, 90):
            weight = model.resize_token_embeddings(rows, mean_resizing=False).weight
            sizes.append(norm(weight.detach()) / math.sqrt(weight.numel()))
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
            model.zero_grad()
    assert probe.run.table("param_rms").series(name)[1] == pytest.approx(sizes)
    assert probe.run.table("act_rms").series("lm_head")[0].tolist() == [0, 1]


def test_b31_healthy_and_broken_lora_zeros_are_told_apart():
    config = peft.LoraConfig(r=2, target_modules=["qkv"], modules_to_save=["lm_head"])
    name = "h.0.attn.qkv.lora_A.default.weight"
    healthy = snapshot(peft.get_peft_model(Gpt(), config), loss_of)
    assert value(healthy, "grad_norm", name) == 0
    assert value(healthy, "grad_norm", name.replace("_A", "_B")) > 0
    with pytest.warns(UserWarning, match="requires_grad"):
        broken = snapshot(peft.get_peft_model(Gpt(run_block=checkpointed(True)), config), loss_of)
    assert reasons_for(broken, name) == reasons.NO_GRADIENT


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Module()
        self.mlp.experts = nn.ModuleList(feed_forward() for _ in range(4))
        self.mlp.forward = self.mix

    def mix(self, x):
        first, second, starved, _ = self.mlp.experts
        return first(x) + second(x) + starved(x[:0]).sum()


def test_b32_experts_with_no_tokens():
    run = snapshot(Gpt(Experts), loss_of)
    assert [len(stack.blocks) for stack in run.layout.stacks] == [3]
    assert value(run, "grad_norm", "h.0.mlp.experts.2.0.weight") == 0
    assert reasons_for(run, "h.0.mlp.experts.3.0.weight") == reasons.NO_GRADIENT
    assert run.layout.sites["h.0.mlp.experts.3.0.weight"].role == "ffn"
    assert run.frame.value.notna().all()


def test_b32_stacked_experts_are_read_one_by_one():
    model, ids = hugging_face("mixtral"), IDS[:1, :2]
    run = snapshot(model, lambda m: m(ids, labels=ids).loss)
    model(ids, labels=ids).loss.backward()
    name = "model.layers.2.mlp.experts.down_proj"
    expected = [norm(gradient) for gradient in model.get_parameter(name).grad]
    assert expected.count(0) == 2
    assert [value(run, "expert_grad_norm", f"{name}[{i}]") for i in range(4)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_b33_quantized_storage_is_not_taken_for_weights(dtype):
    model = Gpt()
    model.h[0].packed = nn.Parameter(torch.ones(4, 4).to(dtype), requires_grad=False)
    run = snapshot(model, loss_of)
    assert "quantized" in reasons_for(run, "h.0.packed")
    assert {"h.0.packed", "h.0", "(model)"}.isdisjoint(run.table("param_norm").at(0))
    assert value(run, "grad_norm", "h.0") > 0


def test_b34_a_meta_layer_has_data_once_it_is_materialized():
    model = Gpt()
    model.spare = nn.Linear(2, 2, device="meta")
    optimizer = torch.optim.SGD(model.h.parameters(), 0.01)
    with Probe(model, optimizer) as probe:
        train(model, optimizer, 1)
        nn.init.ones_(model.spare.to_empty(device="cpu").weight)
        nn.init.zeros_(model.spare.bias)
        train(model, optimizer, 1)
    steps, norms = probe.run.table("param_norm").series("spare.weight")
    assert (steps.tolist(), norms.tolist()) == ([1], [2])
    assert "holds no data" in reasons_for(probe.run, "spare.weight")
    assert probe.run.layout.sites["wte.weight"].in_optimizer is False
    assert value(probe.run, "update_norm", "wte.weight") == 0


def test_b35_the_default_schedule():
    model = Gpt(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Probe(model, optimizer, detail_every=25) as probe:
        train(model, optimizer, 42)
    steps = {m: probe.run.table(m).steps.tolist() for m in ("act_max", "update_norm", "grad_l1")}
    assert steps == {
        "act_max": [*range(42)],
        "update_norm": [*range(21), 25, 30, 40],
        "grad_l1": [0, 25],
    }
    assert list(probe.run.table("act_max").at(41)) == ["h.0"]


def test_updates_of_bfloat16_weights_are_exact():
    model = Gpt().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    before = model.lm_head.weight.double().detach()
    with Probe(model, optimizer) as probe:
        train(model, optimizer, 1)
    moved = norm(model.lm_head.weight.detach().double() - before)
    assert value(probe.run, "update_norm", "lm_head.weight") == pytest.approx(moved, rel=1e-6)


def test_a_model_too_large_to_copy_gets_a_labelled_estimate(monkeypatch):
    monkeypatch.setattr(updates, "EXACT_BYTES", 1000)
    monkeypatch.setattr(updates, "SAMPLE_ELEMENTS", 20000)
    torch.manual_seed(0)
    model = nn.Linear(512, 512)
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model.weight.detach().clone()
    with Probe(model, optimizer) as probe:
        model(torch.randn(64, 512)).square().mean().backward()
        optimizer.step()
    exact, estimate = (
        norm(model.weight.detach() - before),
        value(probe.run, "update_norm", "weight"),
    )
    assert probe.run.info.update_norm_estimated
    assert 1e-6 < abs(estimate / exact - 1) < 0.05


def test_gpt2s_embedding_is_within_a_millionth():
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("the model hub cannot be reached")
    run = snapshot(model, lambda m: m(IDS, labels=IDS).loss)
    exact = norm(model.transformer.wte.weight.detach())
    assert value(run, "param_norm", "transformer.wte.weight") == pytest.approx(exact, rel=1e-6)
