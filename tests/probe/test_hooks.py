"""Hooks that must not crash, change the model or stay silent. Numbered as in docs/support.md."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from dataclasses import dataclass

import pytest
import torch
from models import (
    WIDTH,
    Block,
    Gpt,
    TorchEncoder,
    checkpointed,
    reasons_for,
    token_loss,
    tokens,
    train,
    value,
)
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from transformers.modeling_outputs import CausalLMOutput
from twin import assert_matches, expected_values

from normprobe import Probe, load_run, snapshot

IDS = tokens()


def loss_of(model):
    return model(IDS, IDS)[1]


def recorded(model, steps=2, loss_fn=loss_of):
    """The first step is watched and the second is not, and the weights stay the same."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        for _ in range(steps):
            loss_fn(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    return probe.run


def assert_like_plain_gpt(run, metrics=None):
    expected = expected_values(Gpt(), loss_of, run.layout)
    assert ("act_grad_norm", "h.1.mlp") in expected
    for step in run.steps:
        assert_matches(run, step, expected, metrics=metrics)


def test_b6_b7_outputs_changed_in_place_are_read_as_they_were():
    class InPlace(Block):
        def forward(self, x):
            out = self.attn(self.ln_1(x))  # a view, as any biased Linear gives in three dimensions
            out += x
            return self.mlp(self.ln_2(out)).mul_(2).div_(2).add_(out)

    assert_like_plain_gpt(recorded(Gpt(InPlace)))


@dataclass
class Result:
    hidden: torch.Tensor


PACKINGS = {
    "tuple": (lambda x: (x, None), lambda out: out[0]),
    "list": (lambda x: [x], lambda out: out[0]),
    "dict": (lambda x: {"weights": x[:, :2] * 9, "x": x}, lambda out: out["x"]),
    "dataclass": (Result, lambda out: out.hidden),
    "loss-first": (lambda x: CausalLMOutput(loss=x.sum(), logits=x), lambda out: out.logits),
    "ids-first": (lambda x: (IDS, x), lambda out: out[1]),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_b8_every_kind_of_output_gives_the_same_numbers(packing):
    pack, unpack = PACKINGS[packing]

    class Packing(Block):
        def forward(self, x):
            return pack(super().forward(x))

    assert_like_plain_gpt(recorded(Gpt(Packing, run_block=lambda block, x: unpack(block(x)))))


def test_b9_arguments_keep_their_identity():
    model, seen = TorchEncoder(), []
    attention = model.encoder.layers[0].self_attn
    with Probe(model):
        attention.register_forward_pre_hook(
            lambda _, args: seen.append(args[0] is args[1] is args[2])
        )
        model(IDS)
    assert seen == [True]


def test_b10_an_output_projection_that_is_never_called_is_reported():
    run = recorded(TorchEncoder(), loss_fn=lambda m: token_loss(m(IDS)["logits"], IDS))
    name = "encoder.layers.0.self_attn.out_proj.weight"
    assert value(run, "grad_norm", name) > 0
    assert run.layout.sites[name].role == "attention"
    assert value(run, "act_rms", "encoder.layers.0.self_attn") > 0


def test_b11_blocks_called_through_forward_are_still_read():
    assert_like_plain_gpt(recorded(Gpt(run_block=lambda block, x: block.forward(x))))


def test_b11_a_root_called_through_forward_loses_only_the_loss():
    run = recorded(Gpt(), loss_fn=lambda m: m.forward(IDS, IDS)[1])
    assert_like_plain_gpt(run, ["grad_norm", "act_rms", "act_grad_norm"])
    assert run.layout.stacks[0].placement == "pre"


def test_b11_modules_whose_hooks_never_fire_are_named():
    run = recorded(Gpt(), loss_fn=lambda m: sum(p.square().sum() for p in m.parameters()))
    assert run.table("grad_norm").steps.tolist() == [0, 1]
    assert "act_rms" not in run.metrics
    assert "not called" in reasons_for(run, "h.2")


def test_b12_validation_keeps_the_fast_path_and_its_exact_values():
    model = TorchEncoder(batch_first=True).eval()
    mask = torch.ones_like(IDS)
    mask[0, 3:] = 0
    with torch.no_grad():
        plain = model(IDS, mask)["logits"]
        with Probe(model):
            assert torch.equal(model(IDS, mask)["logits"], plain)


def test_b12_nested_tensors_give_the_real_tokens_rms():
    mask = torch.ones_like(IDS)
    mask[0, 3:] = 0

    def loss_fn(model):
        return token_loss(model(IDS, mask)["logits"], IDS)

    slow = snapshot(TorchEncoder(batch_first=True).eval(), loss_fn)
    frozen = TorchEncoder(batch_first=True).eval().requires_grad_(False)
    frozen.head.requires_grad_(True)
    nested = []
    frozen.encoder.layers[2].register_forward_hook(lambda *call: nested.append(call[2].is_nested))
    fast = recorded(frozen, loss_fn=loss_fn)
    assert nested[-1]
    site = "encoder.layers.2"
    assert value(fast, "act_rms", site, 1) == pytest.approx(value(slow, "act_rms", site), rel=1e-5)
    assert value(fast, "act_max", site, 1) == pytest.approx(value(slow, "act_max", site), rel=1e-5)


def selective(block, x):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("run_block", [checkpointed(True), checkpointed(False), selective])
def test_b13_recomputation_counts_once_in_every_tier(run_block):
    run, plain = recorded(Gpt(run_block=run_block)), recorded(Gpt())
    assert_like_plain_gpt(run)
    for metric in ("norm_out_grad_norm", "norm_in_grad_norm", "attn_entropy", "act_kurtosis"):
        assert run.table(metric).at(0) == pytest.approx(plain.table(metric).at(0), rel=1e-5)


@pytest.mark.parametrize("reentrant", [True, False])
def test_b13_blocks_checkpointed_by_a_plain_function(reentrant):
    def loss_fn(model):
        x = model.wte(IDS)
        x = checkpoint(nn.Sequential(*model.h), x, use_reentrant=reentrant)
        return token_loss(model.lm_head(model.ln_f(x)), IDS)

    assert_like_plain_gpt(
        recorded(Gpt(), loss_fn=loss_fn), ["act_rms", "act_grad_norm", "grad_norm"]
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_b14_real_reuse_is_kept_apart_from_recomputation(reentrant):
    def shared(run_block=None):
        model = Gpt(run_block=run_block)
        model.h = nn.ModuleList([model.h[0]] * 3)
        return model

    run = recorded(shared(checkpointed(reentrant)))
    assert run.layout.stacks[0].blocks == ["h.0#0", "h.0#1", "h.0#2"]
    for step in (0, 1):
        assert_matches(run, step, expected_values(shared(), loss_of, run.layout))


def test_b17_a_saved_model_loads_without_normprobe():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, batch_first=True), 2)
    keys, file = list(model.state_dict()), io.BytesIO()
    with Probe(model):
        model(torch.ones(1, 2, WIDTH)).sum().backward()
        torch.save(model, file)
        assert list(model.state_dict()) == keys
        assert b"normprobe" not in pickle.dumps(model)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not any(module._forward_hooks for module in loaded.modules())


def test_b18_a_deep_copy_records_nothing(tmp_path):
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer, out=tmp_path) as probe:
        average = copy.deepcopy(model)
        average.wte.weight.data *= 100
        for _ in range(2):
            loss_of(average).backward()
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_like_plain_gpt(probe.run)


def test_b20_no_activation_outlives_its_step():
    model, alive = Gpt(), []
    model.h[1].register_forward_hook(lambda *call: alive.append(weakref.ref(call[2])))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gc.disable()
    try:
        with Probe(model, optimizer):
            for step in range(30):
                train(model, optimizer, 1, step)
                loss_of(model)  # a forward with no backward
                assert all(reference() is None for reference in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_b20_an_error_in_the_middle_of_a_pass_leaves_no_mark(error):
    def fail_once(module, args):
        handle.remove()
        raise error

    model = Gpt()
    handle = model.h[1].mlp.register_forward_pre_hook(fail_once)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        with pytest.raises(error):
            loss_of(model)
        loss_of(model).backward()
        optimizer.step()
    assert not torch.overrides._get_current_function_mode_stack()
    assert_like_plain_gpt(probe.run)
    assert probe.run.layout.stacks[0].placement == "pre"


def test_b20_two_probes_each_record_once_and_leave_the_model_as_it_was():
    def state(model):
        tables = [{k: copy.copy(v) for k, v in vars(m).items()} for m in model.modules()]
        hooks = [dict(p._post_accumulate_grad_hooks or {}) for p in model.parameters()]
        return [
            {k: list(v) if isinstance(v, dict) else v for k, v in t.items()} for t in tables
        ], hooks

    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    before, scaler_step = state(model), torch.amp.GradScaler.step
    with Probe(model, optimizer) as first, Probe(model, optimizer) as second:
        loss_of(model).backward()
        snapshot(model, lambda m: 7 * loss_of(m))
        optimizer.step()
    assert_like_plain_gpt(first.run)
    assert_like_plain_gpt(second.run)
    assert state(model) == before
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert torch.amp.GradScaler.step is scaler_step


def test_a_probe_that_nobody_holds_or_closes_still_records(tmp_path):
    script = f"""
import gc, torch, normprobe
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
normprobe.Probe(model, optimizer, out={str(tmp_path)!r})
gc.collect()
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
    subprocess.run([sys.executable, "-c", script], check=True)

    assert load_run(tmp_path).steps.tolist() == [0, 1, 2]
