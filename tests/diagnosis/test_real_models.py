"""The rules on what the probe measures in real models."""

import math

import pytest
import torch
from torch import nn

import normprobe
from normprobe.diagnosis import divergence, reaches, review

VOCABULARY = 100


class Translator(nn.Module):
    def __init__(self, depth, width, norm_first):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.core = nn.Transformer(
            width, 4, depth, depth, 4 * width, 0.0, batch_first=True, norm_first=norm_first
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.head(self.core(self.embed(source), self.embed(target), tgt_mask=mask))


def token_loss(model):
    # Tokens follow Zipf's law, as they do in text.
    ids = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), 8 * 33, True).view(8, 33)
    return nn.functional.cross_entropy(model(ids[:, :16], ids[:, 16:-1]).mT, ids[:, 17:])


def found(run):
    return [(finding.id, finding.stack) for finding in normprobe.diagnose(run)]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("seed", range(3))
def test_a_deep_torch_transformer_vanishes_in_the_post_ln_decoder_only(seed):
    torch.manual_seed(seed)
    post = normprobe.snapshot(Translator(18, 64, norm_first=False), token_loss)
    pre = normprobe.snapshot(Translator(18, 64, norm_first=True), token_loss)
    assert found(post) == [("vanishing-gradients", "core.decoder.layers")]
    assert "DeepNorm" in normprobe.diagnose(post)[0].advice
    assert {id for id, _ in found(pre)} == {"gradient-mismatch"}


def train(steps, prepare=lambda model, now: None):
    torch.manual_seed(0)
    model, now = Translator(3, 16, norm_first=False), {}
    optimizer = torch.optim.AdamW(prepare(model, now) or model.parameters(), lr=1e-3)
    with normprobe.Probe(model, optimizer) as probe:
        for now["step"] in range(steps):
            loss = token_loss(model)
            probe.log(loss=loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return [
        (finding.id, finding.stack, finding.block, finding.step)
        for finding in normprobe.diagnose(probe.run)
        if finding.severity != "note"
    ]


def test_healthy_training_raises_nothing():
    assert train(45) == []


@pytest.mark.filterwarnings("ignore:.*First NaN")
@pytest.mark.parametrize(("factor", "id"), [(math.nan, "nonfinite"), (300, "spike")])
def test_one_bad_step_between_full_steps_is_found(factor, id):
    def prepare(model, now):
        def hook(module, inputs, output):
            output.register_hook(lambda gradient: gradient * (factor if now["step"] == 23 else 1))

        model.core.decoder.layers[1].register_forward_hook(hook)

    assert train(28, prepare) == [(id, "core.decoder.layers", 1, 23)]


def test_a_detached_stream():
    def prepare(model, now):
        model.core.encoder.layers[1].register_forward_hook(lambda m, i, output: output.detach())

    assert train(5, prepare) == [("disconnected", "core.encoder.layers", 1, 0)]


def test_a_block_left_out_of_the_optimizer():
    def prepare(model, now):
        return [p for name, p in model.named_parameters() if "decoder.layers.2" not in name]

    assert train(5, prepare) == [("not-updating", "core.decoder.layers", 2, 0)]


def tiny_stack(depth):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, norm_first=True) for _ in range(depth)]
    return nn.Sequential(nn.Linear(8, 8), *layers)


@pytest.mark.filterwarnings("ignore:.*First NaN")
@pytest.mark.parametrize("steps", [0, 1, 25])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("poisoned", [False, True])
def test_odd_runs_are_reviewed(steps, depth, poisoned):
    torch.manual_seed(0)
    model = tiny_stack(depth)
    for parameter in model.parameters() if poisoned else []:
        nn.init.constant_(parameter, math.nan)
    optimizer = torch.optim.AdamW(model.parameters())
    with normprobe.Probe(model, optimizer) as probe:
        for _ in range(steps):
            model(torch.randn(6, 4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    raised = [f.id for f in normprobe.diagnose(probe.run) if f.severity != "note"]
    assert raised == (["nonfinite"] if poisoned and steps else [])
    assert divergence(probe.run, probe.run) is None


@pytest.mark.parametrize(("fill", "expected"), [(None, []), (math.nan, ["nonfinite"])])
def test_weights_alone_are_reviewed(tmp_path, fill, expected):
    weights = tiny_stack(3).state_dict()
    if fill is not None:
        weights = {name: torch.full_like(tensor, fill) for name, tensor in weights.items()}
    torch.save(weights, tmp_path / "model.pt")
    result = review(normprobe.scan_checkpoints([tmp_path / "model.pt"]))
    assert [finding.id for finding in result.findings] == expected
    assert {"vanishing-gradients", "spike"} <= {check.id for check in result.unchecked}


def test_a_padding_row_and_cloned_layers_raise_nothing():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(20, 16, padding_idx=0), nn.TransformerEncoder(layer, 3), nn.Linear(16, 20)
    )
    ids = torch.arange(20).repeat(4, 1)
    run = normprobe.snapshot(model, lambda m: nn.functional.cross_entropy(m(ids).mT, ids))
    assert not reaches(normprobe.diagnose(run), "warning")
    assert "dead-rows" in {check.id for check in review(run).passed}
