"""Padding, and the detail tier, against the formulas written out."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Gpt, TorchEncoder, hugging_face, reasons_for, token_loss, tokens, value
from torch import nn
from twin import norm

from normprobe import Probe, snapshot
from normprobe.tensors import norms

IDS = tokens()
PER_TOKEN = [
    "act_rms", "act_max", "act_grad_norm", "act_median", "act_kurtosis", "block_cosine",
    "token_similarity", "attn_logit_max", "attn_entropy", "norm_in_rms", "norm_in_grad_norm",
]  # fmt: skip


def padded(count, left):
    pads = torch.zeros(len(IDS), count, dtype=torch.long)
    ids = torch.cat([pads, IDS] if left else [IDS, pads], 1)
    return ids, (ids != 0).long()


def padded_snapshot(model, count, left=False):
    ids, mask = padded(count, left)
    embedding = next(m for m in model.modules() if isinstance(m, nn.Embedding))
    embedding.weight.data[0] = 100

    def loss_fn(m):
        return F.cross_entropy(
            m(input_ids=ids, attention_mask=mask)["logits"][mask == 1], IDS.flatten()
        )

    return snapshot(model, loss_fn)


def assert_same(run, other, metrics=PER_TOKEN, but=()):
    for metric in metrics:
        expected = {s: v for s, v in other.table(metric).at(0).items() if s not in but}
        assert expected
        assert run.table(metric).at(0) == pytest.approx(expected, rel=1e-3, abs=1e-7), metric


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["sdpa", "eager", "batch-first", "tokens-first"])
def test_b29_padding_changes_nothing(kind, left):
    def build():
        if kind.endswith("first"):
            return TorchEncoder(batch_first=kind == "batch-first")
        return hugging_face("llama", attn_implementation=kind)

    run = padded_snapshot(build(), 24, left)
    assert_same(run, padded_snapshot(build(), 0))
    assert "padded positions are left out" in " ".join(run.info.notes)


def test_b29_tokens_first_with_a_batch_as_long_as_it_is_wide():
    ids = tokens(batch=6, length=6)
    mask = torch.ones_like(ids)
    mask[0, 2:] = 0

    def measure(batch_first):
        model = TorchEncoder(batch_first=batch_first)
        return snapshot(model, lambda m: token_loss(m(ids, mask)["logits"], ids))

    run = measure(False)
    assert_same(run, measure(True), but=("embed", "head"))
    assert "unclear" in reasons_for(run, "embed")


@pytest.mark.parametrize("true_means", ["padding", "real"])
def test_b29_either_polarity(true_means):
    class Masked(Gpt):
        def forward(self, ids, pad_mask):
            return token_loss(super().forward(ids)[0][:, :5], ids[:, :5])

    ids = IDS.clone()
    ids[1:, 5:] = 0
    model, outputs = Masked(), []
    model.h[2].register_forward_hook(lambda *call: outputs.append(call[2].detach()[ids != 0]))
    run = snapshot(model, lambda m: m(ids, ids == 0 if true_means == "padding" else ids != 0))
    assert value(run, "act_rms", "h.2") == pytest.approx(outputs[0].square().mean().sqrt().item())


def test_b29_the_encoders_mask_is_not_applied_to_a_decoder_of_the_same_length():
    model, outputs = hugging_face("t5"), []
    model.decoder.block[2].register_forward_hook(lambda *call: outputs.append(call[2][0].detach()))
    mask = torch.ones_like(IDS)
    mask[:, 2:] = 0
    run = snapshot(model, lambda m: m(IDS, mask, labels=IDS).loss)
    expected = outputs[0].square().mean().sqrt().item()
    assert value(run, "act_rms", "decoder.block.2") == pytest.approx(expected)


def test_b29_a_nan_at_a_pad_is_counted_but_kept_out():
    model, (ids, mask) = TorchEncoder(batch_first=True), padded(2, left=False)

    def spoil(module, args, output):
        return output.masked_fill(mask[..., None] == 0, math.nan)

    model.encoder.layers[2].norm2.register_forward_hook(spoil)
    run = snapshot(model, lambda m: m(ids, mask)["logits"][:, 0].sum())
    assert run.table("pad_nonfinite").at(0) == {"encoder.layers.2": 8}
    assert math.isfinite(value(run, "act_rms", "encoder.layers.2"))


def test_chunking_changes_nothing(monkeypatch):
    whole = padded_snapshot(hugging_face("llama"), 3)
    monkeypatch.setattr(norms, "_CPU_CHUNK", 100)
    assert_same(padded_snapshot(hugging_face("llama"), 3), whole)


def test_the_detail_tier_equals_its_formulas():
    model = Gpt().double()
    run = snapshot(model, lambda m: m(IDS, IDS)[1])
    block = model.h[0]
    x = model.wte(IDS)
    normed = block.ln_1(x)
    middle = x + block.attn(normed)
    y = middle + block.mlp(block.ln_2(middle))
    loss = token_loss(model.lm_head(model.ln_f(model.h[2](model.h[1](y)))), IDS)
    gradients = torch.autograd.grad(loss, [x, normed, block.attn.out.weight])
    q, k, _ = block.attn.qkv(normed).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    logits = (q @ k.mT / math.sqrt(WIDTH / 2)).masked_fill(torch.ones(6, 6).triu(1) > 0, -math.inf)
    weights = logits.softmax(-1)
    pairs = F.cosine_similarity(y[:, :, None], y[:, None], dim=-1)[:, ~torch.eye(6, dtype=bool)]
    rows = model.wte.weight.norm(dim=1)
    expected = {
        ("act_median", "h.0"): y.abs().bfloat16().median(),
        ("act_kurtosis", "h.0"): y.pow(4).mean() / y.square().mean() ** 2,
        ("block_cosine", "h.0"): F.cosine_similarity(x, y, dim=-1).mean(),
        ("token_similarity", "h.0"): pairs.mean(),
        ("attn_logit_max", "h.0.attn"): logits.max(),
        ("attn_entropy", "h.0.attn"): -torch.xlogy(weights, weights).sum(-1).mean(),
        ("norm_in_rms", "h.0.ln_1"): x.square().mean().sqrt(),
        ("norm_in_grad_norm", "h.0.ln_1"): gradients[0].norm(),
        ("norm_out_grad_norm", "h.0.ln_1"): gradients[1].norm(),
        ("grad_l1", "h.0.attn.out.weight"): gradients[2].abs().sum(),
        ("row_norm_min", "wte.weight"): rows.min(),
        ("row_norm_median", "wte.weight"): rows.median(),
        ("used_row_norm_min", "wte.weight"): rows[IDS].min(),
        ("branch_ratio", "h.0.attn"): (middle - x).norm() / y.norm(),
        ("param_rms", "wte.weight"): model.wte.weight.square().mean().sqrt(),
    }
    found = {key: value(run, *key) for key in expected}
    assert found == pytest.approx(
        {key: number.item() for key, number in expected.items()}, rel=1e-6
    )


@pytest.mark.parametrize("kind", ["llama", "t5", "bert", "gpt2", "mixtral"])
def test_entropy_under_fused_attention_equals_that_of_the_models_own_weights(kind):
    written_out = hugging_face(kind, attn_implementation="eager")
    output = written_out(IDS, labels=IDS, output_attentions=True)
    weights = output.cross_attentions if kind == "t5" else output.attentions
    expected = [-torch.xlogy(w, w).sum(-1).mean().item() for w in weights]
    for model in (written_out, hugging_face(kind)):
        run = snapshot(model, lambda m: m(IDS, labels=IDS).loss)
        role = "cross_attention" if kind == "t5" else "attention"
        found = [
            v
            for s, v in run.table("attn_entropy").at(0).items()
            if run.layout.sites[s].role == role
        ]
        assert found == pytest.approx(expected, rel=1e-4)


def test_entropy_in_torchs_own_attention():
    model = TorchEncoder(batch_first=True)
    x = model.embed(IDS)
    _, weights = model.encoder.layers[0].self_attn(x, x, x, average_attn_weights=False)
    run = snapshot(model, lambda m: token_loss(m(IDS)["logits"], IDS))
    expected = -torch.xlogy(weights, weights).sum(-1).mean().item()
    assert value(run, "attn_entropy", "encoder.layers.0.self_attn") == pytest.approx(expected)


def test_micro_batches_merge_to_the_whole_batch_at_a_later_detail_step():
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer, detail_every=1) as probe:
        for parts in ([IDS], IDS.split(3)):
            for part in parts:
                (model(part, part)[1] * len(part) / len(IDS)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for metric in (*PER_TOKEN, "used_row_norm_min", "grad_l1"):
        table = probe.run.table(metric)
        assert table.at(1) == pytest.approx(table.at(0), rel=1e-5), metric
    assert norm(model.wte.weight.detach()) == pytest.approx(
        value(probe.run, "param_norm", "wte.weight", 1)
    )
