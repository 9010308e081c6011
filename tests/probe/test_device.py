"""The path that GPU tensors take: right values, no wait for the device, few calls and copies.

It runs on CPU tensors that deny being so, and on CUDA where there is one.
"""

import copy
import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from models import Gpt, hugging_face, tokens, train, value
from twin import assert_matches, expected_values

import normprobe
from normprobe.probe import tally

WAITS = ("item", "tolist", "__float__", "__int__", "__bool__", "__index__", "cpu", "numpy")
NO_KERNEL = {"view", "reshape", "detach", "unbind", "select", "slice", "flatten", "new_empty"}


@contextmanager
def pretended_device():
    """Yields the copies to the host. The probe may read a tensor's values in no other way."""
    copies = []

    def copy_to_host(flat, device):
        copies.append(flat.detach().numpy().copy())
        return copies[-1], SimpleNamespace(query=lambda: True, synchronize=lambda: None)

    def refusing(method):
        def read(tensor, *args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            # The watcher only passes the model's own calls on.
            ours = caller.startswith("normprobe") and not caller.endswith("watcher")
            assert not ours, f"{caller} waits for the device"
            return method(tensor, *args, **kwargs)

        return read

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        patch.setattr(tally, "copy_to_host", copy_to_host)
        for name in WAITS:
            patch.setattr(torch.Tensor, name, refusing(getattr(torch.Tensor, name)), raising=False)
        yield copies


@contextmanager
def cuda_without_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_every_tier_of_a_scaled_padded_accumulated_loop(kind):
    model, ids = hugging_face(kind), tokens()
    mask = (torch.arange(6) < torch.tensor([[6], [3], [6], [5]])).long()

    def loss(model, rows=slice(None)):
        logits = model(ids[rows], attention_mask=mask[rows]).logits
        return (logits.logsumexp(-1) * mask[rows]).sum() / mask.sum()

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, history = torch.amp.GradScaler("cpu"), []
    with pretended_device(), normprobe.Probe(model, optimizer, start_step=29) as probe:
        for _ in range(3):
            history.append(copy.deepcopy(model))
            for rows in (slice(2), slice(2, None)):
                scaler.scale(part := loss(model, rows)).backward()
                probe.log(loss=2 * part)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    run = probe.run

    def mask_of(site, x):
        return mask == 1 if x.shape[:2] == mask.shape else None

    detail, full, pulse = (expected_values(m, loss, run.layout, mask_of) for m in history)
    assert_matches(run, 29, detail)
    assert_matches(run, 30, full)
    assert_matches(run, 31, pulse, metrics=["grad_norm", "loss"])
    assert value(run, "clip_factor", step=30) == pytest.approx(1)
    assert len(run.table("attn_entropy").at(29)) == 3


def operations_in_a_step(depth, start_step):
    """The torch calls that the probe adds to a step, and its copies to the host."""

    def count(model, optimizer):
        train(model, optimizer, 1)
        with torch.profiler.profile() as profile:
            train(model, optimizer, 1)
        calls = [event for event in profile.events() if event.name.startswith("aten::")]
        outermost = (e for e in calls if not (e.cpu_parent and e.cpu_parent.name[:6] == "aten::"))
        return Counter(e.name[6:] for e in outermost if e.name[6:] not in NO_KERNEL)

    model = Gpt(depth=depth)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    bare = count(model, optimizer)
    with pretended_device() as copies, normprobe.Probe(model, optimizer, start_step=start_step):
        added = count(model, optimizer) - bare
    return added.total(), len(copies) / 2


@pytest.mark.parametrize(("start_step", "for_each_block"), [(20, 2), (1, 9)], ids=["pulse", "full"])
def test_calls_grow_with_activation_sites_alone_and_copies_not_at_all(start_step, for_each_block):
    (shallow, copies), (deep, deep_copies) = (operations_in_a_step(d, start_step) for d in (2, 6))
    assert deep - shallow == 4 * for_each_block
    assert shallow - 2 * for_each_block <= 24
    assert copies == deep_copies <= 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda():
    model, ids = Gpt().cuda(), tokens()
    on_gpu = ids.cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with normprobe.Probe(model, optimizer) as probe, cuda_without_waits():
        for _ in range(2):
            model(on_gpu, on_gpu)[1].backward()
            optimizer.step()
            optimizer.zero_grad()
    for step in range(2):
        expected = expected_values(Gpt(), lambda m: m(ids, ids)[1], probe.run.layout)
        assert_matches(probe.run, step, expected)
