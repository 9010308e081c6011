"""Under torch.compile: the twin's numbers, no graph break, and no growing count of compilations."""

import pytest
import torch
from models import Gpt, checkpointed, hugging_face, reasons_for, tokens
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from twin import assert_matches, expected_values

from normprobe import Probe, snapshot

IDS = tokens()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def loss_of(model):
    return model(IDS, IDS)[1]


def stand_still(model, optimizer, steps, loss_fn=loss_of):
    for _ in range(steps):
        loss_fn(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def compiled(model, how, backend):
    options = {"backend": backend, "fullgraph": True}
    if how == "whole":
        return torch.compile(model, **options)
    for index, block in enumerate(model.h):
        if how == "blocks":
            model.h[index] = torch.compile(block, **options)
        else:
            block.compile(**options)
    return model


def assert_complete(run, reference, steps=(0, 1), loss_fn=loss_of, mask_of=lambda *_: None):
    expected = expected_values(reference, loss_fn, run.layout, mask_of)
    assert {"attention", "ffn"} <= {
        run.layout.sites[site].role for m, site in expected if m == "act_rms"
    }
    for step in steps:
        assert_matches(run, step, expected)


@pytest.mark.parametrize("how", ["whole", "blocks", "in-place"])
@pytest.mark.parametrize("attach", ["before", "after", "after-running"])
def test_b15_b16_values_and_a_bounded_number_of_compilations(how, attach):
    model, counter = Gpt(depth=9), CompileCounterWithBackend("aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    probe = Probe(model, optimizer, detail_every=5) if attach == "before" else None
    model = compiled(model, how, counter)
    if attach == "after-running":
        stand_still(model, optimizer, 1)
    with probe or Probe(model, optimizer, detail_every=5) as probe:
        stand_still(model, optimizer, 23)
    assert counter.frame_count == 1 + (attach == "after-running")
    assert probe.run.layout.stacks[0].placement == "pre"
    assert_complete(probe.run, Gpt(depth=9), (0, 1, 20))
    assert probe.run.table("act_rms").at(22).keys() == set(probe.run.layout.stacks[0].blocks)
    assert "compiled" in reasons_for(probe.run, "(model)")


@pytest.mark.parametrize("how", ["whole", "in-place"])
def test_inductor(how):
    model = Gpt(depth=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model = compiled(model, how, "inductor")
    with Probe(model, optimizer) as probe:
        stand_still(model, optimizer, 2)
    assert_complete(probe.run, Gpt(depth=2))


def test_an_unprobed_instance_of_the_class_neither_hides_nor_adds_values():
    other, model = compiled(Gpt(seed=1), "whole", "aot_eager"), Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loss_of(other).backward()
    model = compiled(model, "whole", "aot_eager")
    with Probe(model, optimizer) as probe:
        for _ in range(2):
            stand_still(model, optimizer, 1)
            loss_of(other).backward()
            with torch.no_grad():
                loss_of(model)
    assert_complete(probe.run, Gpt())


@pytest.mark.parametrize(
    ("how", "reentrant"), [("whole", False), ("in-place", False), ("in-place", True)]
)
def test_with_checkpointing(how, reentrant):
    model = Gpt(run_block=checkpointed(reentrant))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model = compiled(model, how, "aot_eager")
    with Probe(model, optimizer) as probe:
        stand_still(model, optimizer, 2)
    assert_complete(probe.run, Gpt())


def test_a_shared_block_keeps_a_site_for_each_call():
    def shared():
        model = Gpt()
        model.h = nn.ModuleList([model.h[0]] * 3)
        return model

    model = shared()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        stand_still(compiled(model, "whole", "aot_eager"), optimizer, 2)
    assert probe.run.layout.stacks[0].blocks == ["h.0#0", "h.0#1", "h.0#2"]
    assert_complete(probe.run, shared())


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_hugging_face_with_padding_and_changing_lengths(kind):
    model, counter = hugging_face(kind), CompileCounterWithBackend("aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    fast = torch.compile(model, backend=counter, fullgraph=True)
    batches = []
    with Probe(fast, optimizer) as probe:
        for length in (6, 7, 8, 9):
            ids = tokens(length=length)
            mask = torch.ones_like(ids)
            mask[1, 3:] = 0
            batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.clone()})
            stand_still(fast, optimizer, 1, lambda m: m(**batches[-1]).loss)
    assert counter.frame_count == 2  # once for the first length, and once for any
    assert probe.run.layout.stacks[0].placement == {"llama": "pre", "bert": "post"}[kind]
    for step, batch in enumerate(batches):
        assert_complete(
            probe.run,
            hugging_face(kind),
            [step],
            lambda m, batch=batch: m(**batch).loss,
            lambda *_, batch=batch: batch["attention_mask"] == 1,
        )


def test_a_compiled_training_step_with_graph_breaks():
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    @torch.compile(backend="aot_eager")
    def step():
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    with Probe(model, optimizer) as probe:
        for _ in range(3):
            step()
    assert_complete(probe.run, Gpt(), (0, 2))


def test_a_snapshot_of_a_compiled_model_has_every_tier():
    run = snapshot(compiled(Gpt(), "whole", "aot_eager"), loss_of)
    assert_complete(run, Gpt(), [0])
    assert "attn_entropy" in run.metrics
