import pytest
from diagnosis.synthetic import Sketch, alarms, only, scale, summary

from normprobe import diagnose

FROM_BLOCK_2 = ("h.2", "h.3", "h.4", "h.5")


def peaks(size):
    return lambda step, values: scale(values, "act_max", FROM_BLOCK_2, size / 5)


@pytest.mark.parametrize(("dtype", "severity"), [("float32", "note"), ("float16", "warning")])
def test_a_trained_model_near_the_fp16_limit_needs_action_only_in_fp16(dtype, severity):
    sketch = Sketch(weights="trained")
    sketch.change("", dtype=dtype)
    headroom, massive = diagnose(sketch.run(1, peaks(40_000)))
    assert summary(headroom) == ("fp16-headroom", severity, 2, 0)
    assert massive.id == "massive-activations"


def test_massive_activations_are_a_note():
    assert summary(only(Sketch().run(1, peaks(3000)))) == ("massive-activations", "note", 2, 0)
    assert diagnose(Sketch().run(1, peaks(300))) == []


def growing(law, steps):
    return Sketch().run(steps, lambda s, values: scale(values, "act_rms", FROM_BLOCK_2, law(s)))


def test_a_stream_that_takes_off():
    finding = only(growing(lambda step: 1.05 ** max(step - 200, 0), 300))
    assert summary(finding)[:3] == ("activation-growth", "warning", 2)
    assert 200 < finding.step < 225


def test_a_stream_that_explodes_in_a_short_run():
    assert summary(only(growing(lambda s: 3.0**s, 10)))[:3] == ("activation-growth", "warning", 2)


@pytest.mark.parametrize("law", [lambda s: 1 + min(s, 20) * 2, lambda s: (1 + s) ** 0.7])
def test_early_and_slow_growth_are_quiet(law):
    assert diagnose(growing(law, 600)) == []


def attention(logits, entropy):
    def alter(step, values):
        if step % 200 == 0:
            values["attn_logit_max"]["h.1.attn"] = logits[step // 200]
            values["attn_entropy"]["h.1.attn"] = entropy[step // 200]

    return alter


@pytest.mark.parametrize(
    ("logits", "entropy"), [([5, 60, 4000], [2, 2, 1]), ([5, 60, 200], [2, 1, 0.1])]
)
def test_growing_logits_or_collapsing_entropy(logits, entropy):
    finding = only(Sketch().run(401, attention(logits, entropy)))
    assert summary(finding) == ("attention-logit-growth", "warning", 1, 400)
    assert "QK-norm" in finding.advice


def test_large_logits_that_came_with_the_weights_are_a_note():
    run = Sketch(weights="trained").run(201, attention([9000, 9500], [1, 1]))
    assert summary(only(run)) == ("attention-logit-growth", "note", 1, 0)


def test_weights_show_logit_growth_between_detail_steps_unless_qk_norm_bounds_it():
    def alter(step, values):
        scale(values, "param_norm", "h.1.attn", 1 + 2 * step)

    assert summary(only(Sketch().run(60, alter)))[:3] == ("attention-logit-growth", "warning", 1)
    bounded = Sketch()
    bounded.add("h.1.q_norm.weight", "norm", (8,), 1.0)
    assert alarms(bounded.run(60, alter)) == []
