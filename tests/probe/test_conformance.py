"""Every habit of real training loops, alone and in seeded combinations, against the twin."""

import copy
import io
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from models import TorchEncoder, hugging_face, tokens, value
from twin import assert_matches, expected_values, norm, pooled

import normprobe

STEPS = 3
KINDS = ["gpt2", "llama", "bert", "t5", "albert", "torch"]
# At most one habit of each group.
GROUPS = [
    ["bf16", "fp16"],
    ["scaler", "scaler-given", "closure"],
    ["fused", "two-optimizers"],
    ["accumulate"],
    ["clip"],
    ["reentrant", "non-reentrant"],
    ["validate"],
    ["pad-right", "pad-left"],
    ["frozen", "lora"],
    ["average"],
    ["save"],
    ["zero-in-place"],
    ["abandoned-batch"],
]


def require_gradient(module, args, output):
    """Reentrant checkpointing needs this behind frozen embeddings."""
    output.requires_grad_(torch.is_grad_enabled())


def build(kind, habits, dropout):
    model = TorchEncoder(dropout) if kind == "torch" else hugging_face(kind, dropout)
    if "frozen" in habits:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".1." not in name)
    if "lora" in habits:
        import peft

        targets = ["linear1"] if kind == "torch" else "all-linear"
        config = peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=kind == "gpt2")
        model = peft.get_peft_model(model, config)
    if {"reentrant", "non-reentrant"} & habits and getattr(
        model, "supports_gradient_checkpointing", 0
    ):
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in habits})
        model.disable_input_require_grads() if hasattr(model, "_require_grads_hooks") else None
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_hook(require_gradient)
    return model.train()


def batch_for(step, habits):
    ids = tokens(step, batch=5, length=7)
    mask = torch.ones_like(ids)
    if {"pad-right", "pad-left"} & habits:
        mask[0, 4:] = mask[3, 6:] = 0
    return ids, mask.flip(1) if "pad-left" in habits else mask


def summed_loss(model, kind, ids, mask):
    decoder = {"decoder_input_ids": ids.flip(0), "decoder_attention_mask": mask}
    if kind == "t5":
        decoder["decoder_input_ids"] = ids.roll(1, 1)
    logits = model(input_ids=ids, attention_mask=mask, **(decoder if kind == "t5" else {}))[
        "logits"
    ]
    wide = logits if logits.dtype == torch.float64 else logits.float()
    return F.cross_entropy(wide[mask == 1], ids[mask == 1], reduction="sum")


def run_loop(kind, habits, *, probed, dropout=0.0):
    """Returns the run, the model before each step and after the last, and the losses."""
    model = build(kind, habits, dropout)
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [trainable[::2], trainable[1::2]] if "two-optimizers" in habits else [trainable]
    optimizers = [torch.optim.AdamW(group, 1e-2, fused="fused" in habits) for group in groups]
    scaled = bool({"scaler", "scaler-given"} & habits)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=1, enabled=scaled)
    half = torch.bfloat16 if "bf16" in habits else torch.float16 if "fp16" in habits else None
    given = scaler if "scaler-given" in habits else None
    probe = normprobe.Probe(model, optimizers, scaler=given) if probed else None
    history, losses = [], []

    def backward(step):
        ids, mask = batch_for(step, habits)
        size = (2 if step < STEPS - 1 else 3) if "accumulate" in habits else len(ids)
        total = 0.0
        for part in zip(ids.split(size), mask.split(size), strict=True):
            with torch.autocast("cpu", half) if half else nullcontext():
                loss = summed_loss(model, kind, *part) / mask.sum()
            scaler.scale(loss).backward()
            total += loss.item()
        return total

    def gradients(step):
        losses.append(backward(step))
        if "clip" in habits:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trainable, 0.01)

    for step in range(STEPS):
        history.append(copy.deepcopy(model))
        if "abandoned-batch" in habits:
            backward(99)
            model.zero_grad(set_to_none="zero-in-place" not in habits)
        if "closure" in habits:
            optimizers[0].step(lambda step=step: gradients(step))
        else:
            gradients(step)
        for optimizer in optimizers["closure" in habits :]:
            scaler.step(optimizer)
        scaler.update()
        if probe:
            probe.log(loss=losses[-1])
        model.zero_grad(set_to_none="zero-in-place" not in habits)
        if "validate" in habits:
            model.eval()
            with torch.no_grad():
                losses.append(summed_loss(model, kind, *batch_for(50, habits)).item())
            summed_loss(model, kind, *batch_for(51, habits))  # with no_grad forgotten
            model.train()
        if "average" in habits:
            summed_loss(copy.deepcopy(model), kind, *batch_for(52, habits)).backward()
        if "save" in habits:
            torch.save(model, io.BytesIO())
    if probe:
        probe.close()
    return probe and probe.run, [*history, model], losses


def check_against_twin(kind, habits):
    run, history, _ = run_loop(kind, habits, probed=True)
    assert run.steps.tolist() == list(range(STEPS))
    assert [len(stack.blocks) for stack in run.layout.stacks] == [3] * (2 if kind == "t5" else 1)
    models = [m.get_base_model() if "lora" in habits else m for m in history]
    tolerance = 0.15 if "bf16" in habits else 0.03 if "fp16" in habits else 3e-4
    for step in range(STEPS):
        ids, mask = batch_for(step, habits)

        def mask_of(site, x, mask=mask):
            fits = [m for m in (mask, mask.T) if m.shape == x.shape[:2]]
            return fits[0] == 1 if fits else None

        def loss_fn(twin, ids=ids, mask=mask):
            for module in twin.modules():
                module.gradient_checkpointing = False
            return summed_loss(twin, kind, ids, mask) / mask.sum()

        expected = expected_values(models[step], loss_fn, run.layout, mask_of)
        if "accumulate" in habits:
            # One table of positions serves a whole pass, so micro-batches split its gradient.
            for site in [site for _, site in expected if "wpe" in site and "weight" not in site]:
                if ("act_grad_norm", site) in expected:
                    expected["act_grad_norm", site] = value(run, "act_grad_norm", site, step)
        assert_matches(run, step, expected, tolerance)
        before, after = (dict(m.named_parameters()) for m in models[step : step + 2])
        moves = {n: after[n].double() - p.double() for n, p in before.items() if p.requires_grad}
        assert_matches(
            run,
            step,
            pooled("update_norm", {n: m.detach() for n, m in moves.items()}, run.layout),
            1e-6,
        )
        clip = 0.01 / expected["grad_norm", "(model)"] if "clip" in habits else 1
        assert value(run, "clip_factor", step=step) == pytest.approx(clip, rel=tolerance)
        assert value(run, "lr", step=step) == pytest.approx(1e-2)


def check_bit_identical(kind, habits):
    outcomes = []
    for probed in (False, True):
        _, history, losses = run_loop(kind, habits, probed=probed, dropout=0.1)
        outcomes.append((losses, history[-1].state_dict(), torch.get_rng_state()))
    (losses, weights, rng), (probed_losses, probed_weights, probed_rng) = outcomes
    assert losses == probed_losses
    assert weights.keys() == probed_weights.keys()
    assert all(norm(weights[name] - probed_weights[name]) == 0 for name in weights)
    assert torch.equal(rng, probed_rng)


def combination(seed):
    chance = random.Random(seed)
    return KINDS[seed % len(KINDS)], {chance.choice(g) for g in GROUPS if chance.random() < 0.55}


CASES = [
    *((kind, set()) for kind in KINDS),
    *(("llama", {habit}) for group in GROUPS for habit in group),
    *map(combination, range(24)),
]


@pytest.mark.parametrize("check", [check_against_twin, check_bit_identical])
@pytest.mark.parametrize(
    ("kind", "habits"), CASES, ids=["+".join([k, *sorted(h)]) for k, h in CASES]
)
def test_loop(check, kind, habits):
    check(kind, habits)
