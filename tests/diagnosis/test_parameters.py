"""Parameters that start wrong, get no gradient, do not move, or run away."""

import math

import pytest
from diagnosis.synthetic import WIDTH, Sketch, alarms, blocks_up_to, drop, only, scale, summary

from normprobe import diagnose
from normprobe.diagnosis import review
from normprobe.record import MODEL, Site, reasons


def without_gradient(sketch, prefix, steps, when=lambda step: True, reason=reasons.NO_GRADIENT):
    first = next(step for step in range(steps) if when(step))
    sketch.explained += [
        (n, "grad_norm", reason, first) for n in sketch.rms if n.startswith(prefix)
    ]
    return sketch.run(steps, lambda step, v: when(step) and drop(v, "grad_norm", prefix))


@pytest.mark.parametrize("steps", [1, 5, 60])
def test_a_cut_stream_is_one_finding_at_the_cut(steps):
    run = without_gradient(Sketch(), blocks_up_to(2), steps)
    assert summary(only(run)) == ("disconnected", "warning", 2, 0)


def test_no_block_training_is_an_error():
    assert only(without_gradient(Sketch(), blocks_up_to(5), 5)).severity == "error"


def test_a_gradient_that_stops_is_dated():
    run = without_gradient(Sketch(), "h.4.mlp", 60, lambda step: step >= 33)
    assert summary(only(run)) == ("disconnected", "warning", 4, 33)


def test_frozen_dropped_and_unused_parts_are_quiet():
    frozen = without_gradient(Sketch(), "h.1.", 60, lambda step: step >= 6, reasons.FROZEN)
    dropped = without_gradient(Sketch(), "h.1.", 60, lambda step: step % 3 != 0)
    pooled = Sketch()
    pooled.add("pooler.dense.weight", "other", (WIDTH, WIDTH), 0.02)
    for run in (frozen, dropped, without_gradient(pooled, "pooler", 60)):
        assert diagnose(run) == []


def test_rounding_noise_is_no_gradient_except_on_the_key_bias():
    def faint(prefix):
        return Sketch().run(8, lambda step, values: scale(values, "grad_norm", prefix, 1e-8))

    assert only(faint("h.2.mlp")).site == "h.2.mlp.weight"
    assert diagnose(faint("h.2.attn.k.bias")) == []


@pytest.mark.parametrize(("steps", "zero_for", "found"), [(1, 1, 0), (9, 2, 0), (9, 9, 1)])
def test_a_zero_gate_excuses_a_zero_gradient_only_at_first(steps, zero_for, found):
    sketch = Sketch()
    for block in sketch.stack.blocks:
        sketch.add(f"{block}.lora_A.weight", "other", (4, WIDTH), 0.1)
        sketch.add(f"{block}.lora_B.weight", "other", (WIDTH, 4), 0.0)
    run = sketch.run(steps, lambda s, v: scale(v, "grad_norm", "h.2.lora_A", s >= zero_for))
    assert [finding.id for finding in diagnose(run)] == ["disconnected"] * found


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"in_optimizer": False}, "not in the optimizer"),
        ({"dtype": "bfloat16"}, "half precision"),
        ({}, "exactly 0"),
    ],
)
def test_a_block_that_does_not_move_is_one_finding_with_its_cause(fields, cause):
    sketch = Sketch()
    sketch.change("h.3.", **fields)
    finding = only(sketch.run(5, lambda step, values: scale(values, "update_norm", "h.3.", 0)))
    assert summary(finding) == ("not-updating", "warning", 3, 0)
    assert cause in finding.message


def test_a_parameter_moved_by_an_optimizer_out_of_sight_is_quiet():
    sketch = Sketch()
    sketch.change("h.3.", in_optimizer=False)
    assert diagnose(sketch.run(30)) == []


def test_updates_lost_at_the_end_of_a_schedule_are_quiet():
    def alter(step, values):
        if step > 100:
            scale(values, "lr", "", 1e-6)
            scale(values, "update_norm", "", 0)

    assert diagnose(Sketch().run(200, alter)) == []


def test_a_rate_of_zero_throughout_is_an_error():
    run = Sketch().run(6, lambda step, v: [scale(v, m, "", 0) for m in ("lr", "update_norm")])
    assert summary(only(run))[:2] == ("not-updating", "error")


@pytest.mark.parametrize("depth", [2, 3, 48])
@pytest.mark.parametrize("factor", [0, 0.05, 20, 1e20])
def test_a_tensor_far_from_its_peers(depth, factor):
    sketch = Sketch(depth)
    sketch.rms["h.1.mlp.weight"] *= factor
    finding = only(sketch.run())
    assert summary(finding) == ("bad-init", "warning", 1, 0)
    assert finding.site == "h.1.mlp.weight"


def test_weights_scaled_by_depth_and_trained_weights_are_quiet():
    scaled, trained = Sketch(48), Sketch(weights="trained")
    for block in range(48):
        scaled.rms[f"h.{block}.mlp.weight"] /= block + 1
    trained.rms["h.1.mlp.weight"] *= 20
    assert diagnose(scaled.run()) == diagnose(trained.run()) == []


@pytest.mark.parametrize(
    ("logits", "loss", "gain", "found"),
    [
        (8, 60, 1, True),
        (8, None, 1, True),
        (0.5, 4000, 1, False),  # A loss that is summed over tokens.
        (100, 4.6, 1, False),  # An offset that softmax ignores.
        (100, None, 0.7, False),  # Trained weights, told by their gains.
    ],
)
def test_large_first_logits(logits, loss, gain, found):
    def alter(step, values):
        values["act_rms"]["head"] = logits
        values["loss"] = {MODEL: loss} if loss else {}
        scale(values, "param_norm", "h.", gain)

    assert [finding.id for finding in diagnose(Sketch().run(1, alter))] == ["bad-init"] * found


def test_an_accelerating_head():
    run = Sketch().run(500, lambda s, v: scale(v, "param_norm", "head", 1.02 ** max(s - 350, 0)))
    (finding,) = alarms(run)
    assert (finding.id, finding.site) == ("runaway-norm", "head.weight")
    assert 350 <= finding.step <= 400


@pytest.mark.parametrize("law", [lambda s: 1 + s, lambda s: 1 + 9 * s**0.5])
def test_growth_that_does_not_accelerate_is_quiet(law):
    assert diagnose(Sketch().run(500, lambda s, v: scale(v, "param_norm", "head", law(s)))) == []


def test_acceleration_that_warm_up_explains_is_quiet():
    def alter(step, values):
        scale(values, "lr", "", (step + 1) / 500)
        scale(values, "param_norm", "head", 1 + (step / 100) ** 2)

    assert diagnose(Sketch().run(500, alter)) == []


def test_a_dead_row_matters_only_if_the_data_uses_it():
    def zeroed(*metrics):
        return Sketch().run(1, lambda step, v: [scale(v, m, "", 1e-6) for m in metrics])

    assert diagnose(zeroed("row_norm_min")) == []
    finding = only(zeroed("row_norm_min", "used_row_norm_min"))
    assert (finding.id, finding.severity, finding.site) == ("dead-rows", "warning", "embed.weight")


@pytest.mark.parametrize(("idle", "found"), [(lambda s: s == 29, 0), (lambda s: True, 1)])
def test_idle_experts_stacked_or_as_modules(idle, found):
    modules, stacked = Sketch(), Sketch()
    slices = [f"h.2.experts.up[{index}]" for index in range(3)]
    for index, name in enumerate(slices):
        modules.add(f"h.2.experts.{index}.weight", "ffn", (8, 8), 0.02)
        stacked.sites[name] = Site(name, "expert", "ffn", "h", 2)

    def alter(step, values):
        values["expert_grad_norm"] = dict(zip(slices, [1, 1 - idle(step), 1], strict=True))

    for run in (without_gradient(modules, "h.2.experts.1", 30, idle), stacked.run(30, alter)):
        assert [summary(f) for f in diagnose(run)] == [("dead-rows", "warning", 2, 0)] * found


def series(positions, block_positions=None):
    """Checkpoints at these distances along a line. Block 4 may follow a course of its own."""
    sketch = Sketch(kind="checkpoints")

    def alter(step, values):
        for metric in values.keys() - {"param_norm"}:
            del values[metric]
        index = step // 100
        for metric, back in (("distance", 1), ("skip_distance", 2)):
            for name in sketch.rms if index >= back else ():
                own = block_positions if name.startswith("h.4.") and block_positions else positions
                values.setdefault(metric, {})[name] = abs(own[index] - own[index - back])

    return sketch.run(range(0, 100 * len(positions), 100), alter)


@pytest.mark.parametrize(
    ("positions", "block_positions", "block", "step"),
    [
        ([0, 1, 1, 3, 4], None, None, 200),
        ([0, 1, 9, 3, 4], None, None, 200),
        ([0, 1, 2, 3, 4], [0, 1, 2, 2, 4], 4, 300),
        ([0, 1, 2, 3, 4], [0, 30, 2, 3, 4], 4, 100),
    ],
)
def test_repeated_and_misplaced_checkpoints(positions, block_positions, block, step):
    run = series(positions, block_positions)
    assert summary(only(run)) == ("broken-series", "warning", block, step)


def test_a_sound_series_passes_only_what_weights_can_show():
    result = review(series([math.sqrt(index) for index in range(6)], [0, 1, 2, 2, 2, 2]))
    assert result.findings == []
    assert {check.id for check in result.passed} == {
        "nonfinite",
        "broken-series",
        "bad-init",
        "not-updating",
        "attention-logit-growth",
        "runaway-norm",
    }


def test_a_runaway_in_the_last_steps_of_a_long_run():
    steps = [*range(0, 99_000, 100), *range(99_000, 100_000, 10)]
    run = Sketch(2).run(
        steps, lambda s, v: scale(v, "param_norm", "head", 1.01 ** max(s - 99_700, 0))
    )
    (finding,) = alarms(run)
    assert (finding.id, finding.site) == ("runaway-norm", "head.weight")
    assert finding.step > 99_700


@pytest.mark.parametrize(("until", "expected"), [(400, ["runaway-norm"]), (330, [])])
def test_a_norm_that_has_levelled_off_is_no_runaway(until, expected):
    def alter(step, values):
        scale(values, "param_norm", "h.1.mlp", 1 + 9 * (min(step, until) / 330) ** 3)

    assert [finding.id for finding in alarms(Sketch(2).run(400, alter))] == expected
