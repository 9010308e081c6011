"""Models and loops that are less common, and easy to get silently wrong."""

import copy
import warnings

import pytest
import torch
from models import WIDTH, Block, Gpt, checkpointed, reasons_for, token_loss, tokens, train, value
from torch import nn
from twin import assert_matches, expected_values, norm

from normprobe import NormProbeWarning, Probe, diagnose, snapshot

IDS = tokens()


def loss_of(model):
    return model(IDS, IDS)[1]


def assert_blocks_like_plain_gpt(run, step):
    expected = expected_values(Gpt(), loss_of, snapshot(Gpt(), loss_of).layout)
    for metric in ("act_rms", "act_max", "act_grad_norm"):
        for block in ("h.0", "h.1", "h.2"):
            assert value(run, metric, block, step) == pytest.approx(expected[metric, block], 1e-4)


def standing_still(model, forward=None):
    """Two steps that change nothing: the one that discovers the model, and an ordinary one."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        for _ in range(2):
            loss_of(model if forward is None else forward).backward()
            optimizer.step()
            optimizer.zero_grad()
    return probe.run


class DeferredAdd(Block):
    def forward(self, branch, skip):
        skip = branch if skip is None else branch + skip
        skip = skip + self.attn(self.ln_1(skip))
        return self.mlp(self.ln_2(skip)), skip


class DeferringGpt(Gpt):
    def forward(self, ids, targets):
        branch, skip = self.wte(ids), None
        for block in self.h:
            branch, skip = block(branch, skip)
        logits = self.lm_head(self.ln_f(branch + skip))
        return logits, token_loss(logits, targets)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stream_handed_on_in_two_terms_is_their_sum(compiled):
    model = DeferringGpt(DeferredAdd)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else None
    run = standing_still(model, forward)
    assert run.layout.stacks[0].placement == "pre"
    for step in range(2):
        assert_blocks_like_plain_gpt(run, step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_memory_returned_ahead_of_the_stream_is_passed_over(reentrant):
    class Remembering(Block):
        def forward(self, x):
            return x.detach(), super().forward(x)

    call = checkpointed(True) if reentrant else lambda block, x: block(x)
    run = standing_still(Gpt(Remembering, run_block=lambda block, x: call(block, x)[1]))
    for step in range(2):
        assert_blocks_like_plain_gpt(run, step)


def test_two_streams_that_each_have_a_skip_path_are_not_added():
    class Coupled(Block):
        def forward(self, first, second):
            first = first + self.attn(self.ln_1(second))
            return first, second + self.mlp(self.ln_2(first))

    model = Gpt(Coupled, run_block=lambda block, x: torch.mul(*block(x, 2 * x)))
    run = snapshot(model, loss_of)
    assert_matches(run, 0, expected_values(model, loss_of, run.layout))


def test_a_block_that_passes_its_input_on_in_the_first_pass():
    class Skipping(Block):
        skips = False

        def forward(self, x):
            return x if self.skips else super().forward(x)

    model = Gpt(Skipping)
    model.h[1].skips = True
    run = snapshot(model, loss_of)
    assert run.layout.stacks[0].placement == "pre"
    assert value(run, "act_rms", "h.1") == value(run, "act_rms", "h.0")


def test_calls_beyond_the_first_pass_are_said_to_be_unmeasured():
    counts = iter([2, 3])

    def looped(block, x):
        for _ in range(next(counts)):
            x = block(x)
        return x

    assert "made fewer" in reasons_for(standing_still(Gpt(depth=1, run_block=looped)), "(model)")


@pytest.mark.parametrize("true_means", ["real", "padding"])
@pytest.mark.parametrize("lengths", [[6, 3, 2, 2], [5, 3, 2, 2], [5, 3, 2, 0], [6, 6, 6, 6]])
def test_b29_the_tokens_tell_a_masks_polarity(true_means, lengths):
    class Masked(Gpt):
        def forward(self, ids, padding_mask):
            return super().forward(ids, ids)[1]

    model, outputs = Masked(), []
    real = torch.arange(6) < torch.tensor(lengths)[:, None]
    model.h[2].register_forward_hook(lambda *call: outputs.append(call[2].detach()[real]))
    run = snapshot(model, lambda m: m(IDS * real, real if true_means == "real" else ~real))
    assert value(run, "act_rms", "h.2") == pytest.approx(outputs[0].square().mean().sqrt().item())


def test_a_causal_mask_as_large_as_the_batch_is_no_padding():
    class Masked(Gpt):
        def forward(self, ids, attention_mask):
            return super().forward(ids, ids)[1]

    ids = tokens(batch=6)
    run = snapshot(Masked(), lambda m: m(ids, torch.ones(6, 6, dtype=torch.bool).tril()))
    assert_matches(run, 0, expected_values(Gpt(), lambda m: m(ids, ids)[1], run.layout))


def test_a_scalar_returned_without_labels_is_not_the_loss():
    class Auxiliary(Gpt):
        def forward(self, ids, targets=None):
            return super().forward(ids)[0], self.wte.weight.square().mean()

    model = Auxiliary()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        token_loss(model(IDS)[0], IDS).backward()
        optimizer.step()
    assert "loss" not in probe.run.metrics


def test_optimizers_that_step_inside_backward():
    model = Gpt()
    optimizers = {parameter: torch.optim.AdamW([parameter]) for parameter in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with Probe(model, list(optimizers.values())) as probe:
        loss_of(model).backward()
        after = copy.deepcopy(model)
        loss_of(model).backward()
    for step, weights in enumerate([Gpt(), after]):
        assert_matches(probe.run, step, expected_values(weights, loss_of, probe.run.layout))


def test_optimizers_that_take_turns_get_a_step_each_and_resume(tmp_path):
    model = nn.ModuleDict({"maker": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    optimizers = [torch.optim.Adam(part.parameters()) for part in model.values()]
    for rounds in (3, 1):
        with Probe(model, optimizers, out=tmp_path) as probe:
            for optimizer in optimizers * rounds:
                optimizer.zero_grad()
                model.critic(model.maker(torch.ones(2))).sum().backward()
                optimizer.step()
    run = probe.run
    assert run.steps.tolist() == list(range(8)) and run.abandoned.empty
    assert run.table("grad_norm").series("maker.bias")[0].tolist() == [0, 2, 4, 6]
    critic = torch.cat([parameter.grad.flatten() for parameter in model.critic.parameters()])
    assert value(run, "grad_norm", step=7) == pytest.approx(norm(critic))
    assert not diagnose(run)


def test_the_loss_of_a_discarded_batch_goes_with_it_and_names_choose_no_rule():
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        for logged in (100.0, 3.0):
            optimizer.zero_grad()
            loss = loss_of(model)
            probe.log(loss=logged, **{"top_max": logged, "size": 2, "size/n": 5})
            loss.backward()
        optimizer.step()
    found = [value(probe.run, name) for name in ("loss", "top_max", "size", "size/n")]
    assert found == [3, 51.5, 2, 5]


def test_a_forgotten_optimizer_is_pointed_out():
    model = Gpt()
    with pytest.warns(NormProbeWarning, match="no step was seen"), Probe(model) as probe:
        train(model, torch.optim.SGD(model.parameters(), 0.1), 3)
    assert "probe.step()" in reasons_for(probe.run, "(model)")


def test_torchscript_gets_the_same_weights_without_hooks():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2)))
    with Probe(model), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        scripted = torch.jit.script(model)
    assert next(scripted.parameters()).data_ptr() == next(model.parameters()).data_ptr()
    assert torch.equal(scripted(torch.ones(2)), model(torch.ones(2)))


def test_a_snapshot_leaves_caches_resized_buffers_and_other_tensors_as_they_were():
    class Caching(Block):
        def __init__(self):
            super().__init__()
            self.length, self.table, self.seen = (
                0,
                nn.Buffer(torch.ones(0)),
                nn.Buffer(torch.ones(1)),
            )

        def forward(self, x):
            if self.length != x.shape[1]:
                self.length, self.table = x.shape[1], torch.ones(x.shape[1], WIDTH)
            self.seen.resize_(3).zero_()
            return super().forward(x * self.table)

    model = Gpt(Caching)
    snapshot(model.h, lambda _: loss_of(model))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (model.h[0].length, model.h[0].seen.tolist()) == (0, [1])
    assert loss_of(model) == loss_of(Gpt())


def test_a_lazy_layer_is_read_from_the_pass_that_shapes_it():
    model = Gpt()
    model.lm_head = nn.LazyLinear(40)
    run = snapshot(model, loss_of)
    assert_matches(run, 0, expected_values(model, loss_of, run.layout))
