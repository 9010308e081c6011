"""Nothing is lost, and training goes on whatever befalls the probe."""

import copy
import errno
import math
import random
import time

import numpy as np
import pytest
import torch
from models import Gpt, reasons_for, tokens, train
from processes import start_python
from torch import nn

from normprobe import NormProbeError, NormProbeWarning, Probe, diagnose, load_run, snapshot
from normprobe.probe import activations, outlet
from normprobe.record import storage

IDS = tokens()


def fresh():
    model = Gpt(depth=2)
    return model, torch.optim.AdamW(model.parameters())


def test_a_killed_job_leaves_every_step_it_finished_and_a_free_folder(tmp_path):
    script = f"""
import time, torch, normprobe
from models import Gpt, train
model = Gpt(depth=2)
optimizer = torch.optim.AdamW(model.parameters())
normprobe.Probe(model, optimizer, out={str(tmp_path)!r})
train(model, optimizer, 7)
print("stuck", flush=True)
time.sleep(200)
"""
    with start_python("-c", script) as job:
        try:
            assert job.stdout.readline() == "stuck\n"
            with pytest.raises(NormProbeError, match="Another writer"):
                Probe(*fresh(), out=tmp_path)
            deadline = time.monotonic() + 60
            while len(load_run(tmp_path).steps) < 7 and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            job.kill()
    assert load_run(tmp_path).table("update_norm").steps.tolist() == list(range(7))
    assert outlet._HOLD_SECONDS + 2 * outlet._FLUSH_SECONDS < 5
    Probe(*fresh(), out=tmp_path).close()
    assert len(load_run(tmp_path).steps) == 7


@pytest.mark.parametrize("load", ["before-attaching", "after-attaching", "mid-run"])
def test_resuming_continues_at_the_right_step_and_keeps_what_it_replaces(tmp_path, load):
    model, optimizer = fresh()
    probe = Probe(model, optimizer, out=tmp_path)
    train(model, optimizer, 3)
    state = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 3)
    replaced = probe.run.select(steps=[3, 4, 5])
    if load != "mid-run":
        probe.close()
        model, optimizer = fresh()
        if load == "before-attaching":
            optimizer.load_state_dict(state)
        probe = Probe(model, optimizer, out=tmp_path)
    if load != "before-attaching":
        optimizer.load_state_dict(state)
    with probe:
        train(model, optimizer, 2)
    run = load_run(tmp_path)
    assert run.steps.tolist() == [0, 1, 2, 3, 4]
    assert run.abandoned.value.tolist() == replaced.value.tolist()


def test_resuming_allows_for_steps_that_the_scaler_skipped(tmp_path):
    model, optimizer = fresh()
    scaler = torch.amp.GradScaler("cpu")
    for factors in ([float("inf"), 1, float("inf"), 1], [1]):
        with Probe(model, optimizer, out=tmp_path):
            for factor in factors:
                scaler.scale(model(IDS, IDS)[1] * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert load_run(tmp_path).steps.tolist() == [0, 1, 2, 3, 4]
    assert load_run(tmp_path).abandoned.empty


def test_start_step_wins_and_closing_adds_no_step():
    model, optimizer = fresh()
    with Probe(model, optimizer, start_step=100) as probe:
        train(model, optimizer, 2)
        model(IDS, IDS)[1].backward()
    probe.close()
    assert probe.run.steps.tolist() == [100, 101]


@pytest.mark.parametrize("depth", [1, 3])
def test_another_models_folder_is_refused_and_left_alone(tmp_path, depth):
    model, optimizer = fresh()
    with Probe(model, optimizer, out=tmp_path):
        train(model, optimizer, 1)
    other = Gpt(depth=depth)
    with pytest.raises(NormProbeError, match="another model"):
        Probe(other, out=tmp_path)
    assert not any(module._forward_hooks for module in other.modules())
    assert len(load_run(tmp_path).layout.stacks[0].blocks) == 2


def test_a_full_disk_warns_once_and_loses_nothing_when_room_returns(tmp_path, monkeypatch):
    def full(rows):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(outlet, "_FLUSH_SECONDS", 600)
    model, optimizer = fresh()
    with (
        pytest.warns(NormProbeWarning, match="No space") as caught,
        Probe(model, optimizer, out=tmp_path) as probe,
    ):
        train(model, optimizer, 2)
        assert len(probe.run.steps) == 2
        with monkeypatch.context() as patch:
            patch.setattr(storage, "_batch", full)
            for steps in (3, 4):
                train(model, optimizer, 1)
                assert len(probe.run.steps) == steps
    assert len(caught) == 1
    assert load_run(tmp_path).steps.tolist() == [0, 1, 2, 3]


def test_a_fault_inside_the_probe_warns_once_and_spares_the_rest(monkeypatch):
    (model, optimizer), (plain, plain_optimizer) = fresh(), fresh()
    train(plain, plain_optimizer, 4)
    with (
        pytest.warns(NormProbeWarning, match="ZeroDivision") as caught,
        Probe(model, optimizer) as probe,
    ):
        train(model, optimizer, 1)
        with monkeypatch.context() as patch:
            patch.setattr(activations, "scale_statistics", lambda *_: 1 / 0)
            train(model, optimizer, 2, first=1)
        train(model, optimizer, 1, first=3)
    assert len(caught) == 1
    assert torch.equal(model.wte.weight, plain.wte.weight)
    assert probe.run.table("act_rms").steps.tolist() == [0, 3]
    assert probe.run.table("grad_norm").steps.tolist() == [0, 1, 2, 3]
    assert "fault" in reasons_for(probe.run, "h.0")


def test_sinks_get_each_steps_scalars_and_a_broken_one_stops_nothing():
    (model, optimizer), seen = fresh(), []
    sinks = [lambda _: 1 / 0, seen.append]
    with (
        pytest.warns(NormProbeWarning, match="sink"),
        Probe(model, optimizer, sinks=sinks) as probe,
    ):
        for step in range(2):
            train(model, optimizer, 1)
            probe.log(accuracy=step)
    assert [(scalars["step"], scalars["accuracy"]) for scalars in seen] == [(0, 0), (1, 1)]
    assert seen[1]["grad_norm/h.1"] == pytest.approx(probe.run.table("grad_norm").at(1)["h.1"])


def test_a_snapshot_leaves_everything_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[0].weight.grad = gradient = torch.ones(4, 4)
    state = copy.deepcopy(model.state_dict())
    seeds = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()

    def loss_fn(m):
        loss = m(torch.randn(8, 4) * random.random() * np.random.rand()).square().mean()
        m.eval()
        return loss

    with torch.no_grad():
        run = snapshot(model, loss_fn)
    assert run.layout.stacks == [] and run.table("grad_norm").at(0)["3.weight"] > 0
    assert model.training and model[0].weight.grad is gradient and model[3].weight.grad is None
    assert gradient.sum() == 16
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert torch.equal(seeds[0], torch.get_rng_state()) and seeds[1] == random.getstate()
    assert (seeds[2] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: Probe(m.state_dict()), "must be a torch.nn.Module"),
        (lambda m: Probe(nn.ReLU()), "no parameters"),
        (lambda m: Probe(m, "adam"), "must be a torch.optim.Optimizer"),
        (lambda m: Probe(m, every=0), "every must be"),
        (lambda m: Probe(m, start_step=-1), "start_step must be"),
        (lambda m: Probe(m, scaler=1024), "get_scale"),
        (lambda m: Probe(m, sinks=print), "list of callables"),
        (lambda m: Probe(m, blocks=list(m.h)), "list of non-empty lists"),
        (lambda m: Probe(m, blocks=[[nn.Linear(1, 1)]]), "not a submodule"),
        (lambda m: Probe(m, out=__file__), "Cannot write"),
        (lambda m: snapshot(m, m(IDS, IDS)[1]), "must be a function"),
        (lambda m: snapshot(m, lambda m: m(IDS)[0]), r"got shape \[4, 6, 40\]"),
        (lambda m: snapshot(m, lambda m: m(IDS, IDS)[1].detach()), "no gradient"),
    ],
)
def test_bad_input_names_the_cause_and_attaches_nothing(attempt, message):
    model = Gpt()
    with pytest.raises(NormProbeError, match=message):
        attempt(model)
    assert not any(module._forward_hooks for module in model.modules())


def test_log_refuses_what_it_cannot_record():
    with Probe(Gpt()) as probe:
        with pytest.raises(NormProbeError, match="one number"):
            probe.log(loss=torch.ones(2))
        with pytest.raises(NormProbeError, match="another name"):
            probe.log(grad_norm=1.0)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("factor", [1.0, math.nan])
def test_an_unfinished_step_is_kept_only_if_it_holds_a_nan(backward, factor, recwarn):
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters())
    with Probe(model, optimizer, start_step=30) as probe:
        train(model, optimizer, 3)
        model.h[1].mlp.register_forward_hook(lambda module, args, output: output * factor)
        loss = model(tokens(), tokens())[1]
        if backward:
            loss.backward()
    found = [(f.step, f.block) for f in diagnose(probe.run) if f.id == "nonfinite"]
    assert (found, probe.run.steps[-1]) == (([], 32) if factor == 1 else ([(33, 1)], 33))
    assert sum("First NaN" in str(warning.message) for warning in recwarn) == len(found)
