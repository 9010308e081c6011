"""Reading the gradient at the right moment. The cases are numbered as in docs/support.md."""

import gc
import math

import pytest
import torch
from models import Gpt, reasons_for, tokens, train, value
from torch import nn
from twin import assert_matches, expected_values

from normprobe import NormProbeWarning, Probe


def ones(count=4):
    return nn.ParameterDict({"p": nn.Parameter(torch.ones(count))})


def series(run, metric, site="(model)"):
    return run.table(metric).series(site)[1].tolist()


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_b1_b2_the_loss_scale_is_divided_out_once(given, fused, unscale):
    model = ones()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=1)
    with Probe(model, optimizer, scaler=scaler if given else None) as probe:
        for _ in range(3):
            scaler.scale(model["p"].sum()).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert series(probe.run, "grad_norm") == [2, 2, 2]
    assert series(probe.run, "loss_scale") == [1024, 2048, 4096]
    assert series(probe.run, "clip_factor") == [1, 1, 1]


def test_b1_of_two_scalers_the_one_that_steps_this_optimizer_counts():
    models = [ones(), ones()]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    scalers = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in (8.0, 512.0)]
    probes = [Probe(*pair) for pair in zip(models, optimizers, strict=True)]
    gc.freeze()
    sum(s.scale(m["p"].sum()) for s, m in zip(scalers, models, strict=True)).backward()
    gc.unfreeze()
    for scaler, optimizer, probe in zip(scalers, optimizers, probes, strict=True):
        scaler.step(optimizer)
        probe.close()
    assert [value(probe.run, "grad_norm") for probe in probes] == [2, 2]


def test_b1_a_scaler_is_found_without_an_optimizer():
    model, scaler = ones(), torch.amp.GradScaler("cpu")
    with Probe(model) as probe:
        scaler.scale(model["p"].sum()).backward()
        probe.step()
    assert value(probe.run, "grad_norm") == 2


def test_b1_an_unknown_scale_is_said_to_be_so():
    model = ones()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.cur_scale = 4096
    with Probe(model, optimizer) as probe:
        (model["p"].sum() * 4096).backward()
        optimizer.step()
    assert "grad_norm" not in probe.run.metrics
    assert "unknown factor" in reasons_for(probe.run, "(model)")
    assert value(probe.run, "param_norm") == 2


@pytest.mark.parametrize("fused", [False, True])
def test_b3_a_skipped_step_is_marked_and_leaks_nothing(fused):
    model = ones()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    with Probe(model, optimizer) as probe:
        for factor in (1, math.inf, 1):
            scaler.scale(model["p"].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert series(probe.run, "skipped") == [0, 1, 0]
    assert series(probe.run, "grad_norm") == [2, math.inf, 2]
    assert series(probe.run, "update_norm")[1] == 0


def test_b4_gradients_are_read_before_clipping_even_through_data():
    model = ones()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with Probe(model, optimizer) as probe:
        model["p"].sum().backward()
        model["p"].grad.data.mul_(0.25)
        optimizer.step()
    assert [value(probe.run, m) for m in ("grad_norm", "clip_factor", "update_norm")] == [
        2,
        0.25,
        0.5,
    ]


def test_b4_a_line_search_records_the_gradient_at_the_steps_weights():
    model, ids = Gpt(), tokens()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = model(ids, ids)[1]
        loss.backward()
        return loss

    with Probe(model, optimizer) as probe:
        optimizer.step(closure)
    assert probe.run.steps.tolist() == [0]
    assert_matches(probe.run, 0, expected_values(Gpt(), lambda m: m(ids, ids)[1], probe.run.layout))


def test_b5_accumulation_gives_the_norm_of_the_sum():
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer, every=2) as probe:
        for _ in range(24):
            for factor in (3, -1):
                (factor * model(torch.ones(4)).sum()).backward()
                with torch.no_grad():
                    model(torch.ones(4))
            optimizer.step()
            optimizer.zero_grad()
    assert series(probe.run, "grad_norm") == [8] * 24
    assert probe.run.table("param_norm").steps.tolist() == [*range(21), 22]


def test_a_gradient_penalty_adds_nothing_but_its_gradient():
    model, ids = Gpt(), tokens()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        loss = model(ids, ids)[1]
        torch.autograd.grad(loss * 100, model.wte.weight, retain_graph=True)
        loss.backward()
        optimizer.step()
    assert_matches(probe.run, 0, expected_values(model, lambda m: m(ids, ids)[1], probe.run.layout))


def test_two_backwards_through_one_pass_leave_activation_gradients_unmeasured():
    model, ids = Gpt(), tokens()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Probe(model, optimizer) as probe:
        loss = model(ids, ids)[1] / 2
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
    expected = expected_values(model, lambda m: m(ids, ids)[1], probe.run.layout)
    assert_matches(probe.run, 0, expected, metrics=["grad_norm", "act_rms"])
    assert "act_grad_norm" not in probe.run.metrics
    assert "more than once" in reasons_for(probe.run, "h.0")


def test_optimizers_that_take_turns_each_get_a_step():
    model, ids = Gpt(), tokens()
    first, *rest = model.parameters()
    optimizers = [torch.optim.SGD([first], 0.1), torch.optim.SGD(rest, 0.1)]
    with Probe(model, optimizers) as probe:
        for optimizer in optimizers * 2:
            model.zero_grad()
            model(ids, ids)[1].backward()
            optimizer.step()
    moved = series(probe.run, "update_norm", "wte.weight")
    assert [norm > 0 for norm in moved] == [True, False, True, False]


def test_a_step_that_calls_its_parents_step_is_one_step():
    class Wrapped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = Gpt()
    torch.optim.SGD(model.parameters(), 0.1)  # This puts hooks on the parent's step as well.
    optimizer = Wrapped(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        train(model, optimizer, 2)
    assert probe.run.steps.tolist() == [0, 1]


def test_a_loop_with_no_optimizer_object():
    model = ones()
    with Probe(model) as probe:
        for _ in range(2):
            model["p"].sum().backward()
            model["p"].data -= 0.25 * model["p"].grad
            model.zero_grad()
            probe.step()
    assert series(probe.run, "param_norm") == [2, 1.5]
    assert series(probe.run, "update_norm") == [0.5, 0.5]


def test_step_called_before_the_update_records_no_update_of_zero():
    model = ones()
    with Probe(model) as probe:
        model["p"].sum().backward()
        probe.step()
    assert "update_norm" not in probe.run.metrics
    assert "no weight had changed" in reasons_for(probe.run, "(model)")


@pytest.mark.parametrize("when", ["first", "before-backward", "before-step", "after-step"])
def test_logged_scalars_land_on_their_step_wherever_the_call_stands(when):
    model, ids = Gpt(), tokens()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        for step in range(3):
            probe.log(mark=step) if when == "first" else None
            loss = model(ids, ids)[1]
            probe.log(mark=step) if when == "before-backward" else None
            loss.backward()
            probe.log(mark=torch.tensor(step)) if when == "before-step" else None
            optimizer.step()
            assert len(probe.run.steps) == step + 1
            probe.log(mark=step) if when == "after-step" else None
    assert series(probe.run, "mark") == [0, 1, 2]
    assert probe.run.steps.tolist() == [0, 1, 2]


def test_the_models_loss_is_averaged_over_micro_batches_and_not_spoilt_in_place():
    model, losses = Gpt(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Probe(model, optimizer) as probe:
        for seed in range(2):
            loss = model(tokens(seed), tokens(seed))[1]
            losses.append(loss.item())
            loss /= 2
            loss.backward()
        optimizer.step()
    assert value(probe.run, "loss") == pytest.approx(sum(losses) / 2)


def test_the_first_nan_is_announced_once_with_its_place():
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(NormProbeWarning) as caught, Probe(model, optimizer) as probe:
        train(model, optimizer, 23)
        model.h[1].mlp[0].bias.data[0] = math.nan
        train(model, optimizer, 3)
    assert [str(w.message) for w in caught] == [
        "normprobe: First NaN or inf at step 23, in the weights of h.1.mlp.0.bias."
    ]
    assert math.isfinite(value(probe.run, "act_rms", "h.0", 23))
    assert math.isnan(value(probe.run, "act_rms", "h.1", 23))
