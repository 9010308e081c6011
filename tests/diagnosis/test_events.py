"""Faults that happen at one step: non-finite values and spikes."""

import math

import pytest
from diagnosis.synthetic import Sketch, alarms, blocks_up_to, only, scale, summary
from hypothesis import given
from hypothesis import strategies as st

from normprobe import diagnose
from normprobe.record import MODEL


def dies_at(fatal, first):
    """`first` alters the fatal step. After it everything is NaN, as in a real run."""

    def alter(step, values):
        if step == fatal:
            first(values)
        if step > fatal:
            for metric in values.keys() - {"lr"}:
                scale(values, metric, "", math.nan)

    return alter


def forward_nan(values):
    for metric in ("act_rms", "act_max"):
        scale(values, metric, ("h.3", "h.4", "h.5"), math.nan)
    scale(values, "grad_norm", "", math.nan)
    scale(values, "loss", "", math.nan)


def backward_inf(values):
    scale(values, "grad_norm", blocks_up_to(3), math.inf)


def nan_weight(values):
    forward_nan(values)
    values["param_norm"] = {"h.3.mlp.weight": math.nan}


def nan_update(values):
    values["update_norm"] = {"h.3.mlp.weight": math.nan}


@pytest.mark.parametrize(
    ("first", "direction"),
    [
        (forward_nan, "forward"),
        (backward_inf, "backward"),
        (nan_weight, "weights"),
        (nan_update, "weights"),
    ],
)
def test_the_first_nan_is_one_finding_with_step_block_and_direction(first, direction):
    finding = only(Sketch().run(60, dies_at(37, first)))
    assert summary(finding) == ("nonfinite", "error", 3, 37)
    assert direction in finding.message


def test_a_nan_loss_from_finite_blocks_blames_no_block():
    def bad_loss(values):
        scale(values, "loss", "", math.nan)
        scale(values, "grad_norm", "", math.nan)

    finding = only(Sketch().run(9, dies_at(4, bad_loss)))
    assert summary(finding) == ("nonfinite", "error", None, 4)


def test_a_nan_that_the_run_survives_is_a_warning():
    run = Sketch().run(30, lambda step, values: step == 7 and backward_inf(values))
    assert summary(only(run)) == ("nonfinite", "warning", 3, 7)


def with_scaler(skips):
    def alter(step, values):
        values["skipped"] = {MODEL: float(step in skips)}
        values["loss_scale"] = {MODEL: 65536 / 2 ** sum(skip < step for skip in skips)}
        if step in skips:
            backward_inf(values)
            values.pop("update_norm", None)

    return alter


def test_routine_scaler_skips_are_quiet():
    assert diagnose(Sketch().run(60, with_scaler({0, 1, 2, 3, 31, 59}))) == []


def test_a_scaler_that_skips_for_ever_is_an_error():
    finding = only(Sketch().run(60, with_scaler(range(35, 60))))
    assert summary(finding) == ("nonfinite", "error", 3, 35)
    assert "25 steps in a row" in finding.message


def test_masked_logits_are_no_fault():
    def alter(step, values):
        values["act_rms"]["head"] = values["act_max"]["head"] = math.inf

    assert diagnose(Sketch().run(5, alter)) == []


@given(st.integers(0, 5), st.integers(3, 79))
def test_a_one_step_spike_is_placed_where_the_gradient_met_it(block, at):
    def alter(step, values):
        scale(values, "grad_norm", blocks_up_to(block), 100 if step == at else 1)

    assert summary(only(Sketch().run(80, alter))) == ("spike", "warning", block, at)


def test_a_spike_that_spreads_is_placed_where_it_began():
    def alter(step, values):
        scale(values, "grad_norm", {45: "h.2.", 46: "", 47: ""}.get(step, "nowhere"), 50)

    finding = only(Sketch().run(80, alter))
    assert summary(finding) == ("spike", "warning", 2, 45)
    assert "until step 47" in finding.message


def test_a_spike_that_began_in_the_forward_pass():
    def alter(step, values):
        if step == 45:
            scale(values, "grad_norm", "", 50)
            scale(values, "act_rms", ("h.4", "h.5"), 20)

    assert summary(only(Sketch().run(80, alter))) == ("spike", "warning", 4, 45)


def test_bad_batches_are_one_finding_and_blame_no_block():
    run = Sketch().run(200, lambda s, v: scale(v, "grad_norm", "", 40 if s % 50 == 43 else 1))
    assert summary(only(run)) == ("spike", "warning", None, 43)
    assert "93, 143 and 193" in only(run).message


def test_an_update_spike():
    run = Sketch().run(90, lambda s, v: scale(v, "update_norm", "h.1.", 50 if s == 60 else 1))
    assert summary(only(run)) == ("spike", "warning", 1, 60)
    assert only(run).metric == "update_norm"


def test_an_opening_bump_is_quiet():
    run = Sketch().run(60, lambda s, v: scale(v, "grad_norm", "", 15 if 8 < s < 13 else 1))
    assert diagnose(run) == []


def test_a_hard_batch_at_a_low_loss_is_only_a_note():
    def alter(step, values):
        for metric in ("loss", "grad_norm"):
            scale(values, metric, "", 3 if step == 250 else 0.98**step)

    assert summary(only(Sketch().run(300, alter))) == ("spike", "note", None, 250)


@pytest.mark.parametrize(("harm", "severity"), [(1, "note"), (1.5, "warning")])
def test_a_lesser_spike_is_a_warning_if_the_loss_stays_up(harm, severity):
    def alter(step, values):
        scale(values, "grad_norm", "", 1 if step < 10 else 2 if step == 250 else 0.1)
        scale(values, "loss", "", harm if step > 250 else 1)

    assert summary(only(Sketch().run(300, alter))) == ("spike", severity, None, 250)


def test_an_update_spike_between_two_samples_shows_in_the_weights():
    def alter(step, values):
        scale(values, "param_norm", "h.1.mlp", 10 if step > 53 else 1)
        scale(values, "act_rms", ("h.1", "h.2", "h.3", "h.4", "h.5"), 2 if step > 53 else 1)

    assert summary(only(Sketch().run(90, alter))) == ("spike", "warning", 1, 53)


def test_a_schedule_that_restarts_is_quiet():
    def alter(step, values):
        for metric in ("lr", "update_norm"):
            scale(values, metric, "", (1 - step % 400 / 400) ** 3)

    assert alarms(Sketch().run(900, alter)) == []


@pytest.mark.parametrize("power", [1, 2])
def test_updates_that_rise_through_a_long_warm_up_are_no_spike(power):
    def alter(step, values):
        for metric in ("lr", "update_norm"):
            scale(values, metric, "", ((step + 1) / 2000) ** power)

    assert alarms(Sketch().run(450, alter)) == []


def noisy(at, prefix, size):
    """Every seventh batch is hard, from the start, and step `at` jumps by `size`."""

    def alter(step, values):
        scale(values, "grad_norm", "", 8 if step % 7 == 2 else 1)
        scale(values, "grad_norm", prefix, size if step == at else 1)

    return alter


@pytest.mark.parametrize(
    ("prefix", "size", "expected"),
    [("", 40, ("note", None)), ("", 200, ("warning", None)), ("h.2.", 50, ("warning", 2))],
)
def test_among_hard_batches_a_spike_must_be_large_or_confined(prefix, size, expected):
    finding = only(Sketch().run(80, noisy(59, prefix, size)))
    assert summary(finding) == ("spike", *expected, 59)


@pytest.mark.parametrize(("factor", "id"), [(math.inf, "nonfinite"), (100, "spike")])
@pytest.mark.parametrize(
    ("name", "role", "block"), [("input.weight", "other", 1), ("embed_norm.weight", "norm", 5)]
)
def test_an_input_layer_that_is_defined_last_is_not_blamed(factor, id, name, role, block):
    sketch = Sketch()
    sketch.add(name, role, (64,), 1.0)
    reached = (name, *blocks_up_to(block))
    run = sketch.run(60, lambda s, v: scale(v, "grad_norm", reached, factor if s == 45 else 1))
    assert summary(only(run)) == (id, "warning", block, 45)


def test_a_jump_of_the_loss_blames_no_block_where_the_head_is_tied():
    def alter(step, values):
        del values["grad_norm"]["head.weight"]
        for metric in ("loss", "grad_norm"):
            scale(values, metric, "", 100 if step == 45 else 1)

    assert summary(only(Sketch().run(80, alter))) == ("spike", "warning", None, 45)
