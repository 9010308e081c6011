import math

import numpy as np
import pytest
from diagnosis.synthetic import Sketch, alarms, drop, only, scale, summary
from hypothesis import given
from hypothesis import strategies as st

from normprobe import NormProbeError, diagnose
from normprobe.diagnosis import depth_profile, review


def tilt(ratio, depth=6, when=lambda step: True):
    def alter(step, values):
        for block in range(depth * when(step)):
            scale(values, "grad_norm", f"h.{block}.", ratio ** (1 - block / (depth - 1)))

    return alter


@pytest.mark.parametrize("depth", [2, 6, 96])
@pytest.mark.parametrize(
    ("ratio", "id", "severity"),
    [
        (1 / 50, "vanishing-gradients", "warning"),
        (200, "exploding-gradients", "warning"),
        (4, "gradient-mismatch", "note"),
    ],
)
def test_the_ratio_decides_at_any_depth(depth, ratio, id, severity):
    finding = only(Sketch(depth).run(1, tilt(ratio, depth)))
    assert summary(finding) == (id, severity, None, 0)
    assert finding.stack == "h"


@given(st.floats(-25, 25))
def test_the_overall_scale_of_the_gradient_is_irrelevant(exponent):
    def alter(step, values):
        tilt(1e-3)(step, values)
        scale(values, "grad_norm", "", 10**exponent)

    assert only(Sketch().run(1, alter)).id == "vanishing-gradients"


@pytest.mark.parametrize("onset", [3, 27, 30, 41])
def test_a_collapse_is_dated(onset):
    assert only(Sketch().run(60, tilt(1e-4, when=lambda step: step >= onset))).step == onset


def test_a_passing_tilt_is_quiet():
    run = Sketch().run(100, lambda s, values: tilt(1 + 200 * 0.85**s)(s, values))
    assert diagnose(run) == []


def test_one_odd_block_is_no_trend():
    run = Sketch(24).run(1, lambda step, values: scale(values, "grad_norm", "h.0.", 150))
    assert alarms(run) == []


def test_advice_fits_the_placement():
    advice = {p: only(Sketch(placement=p).run(1, tilt(1e-3))).advice for p in ("post", "none")}
    assert all(word in advice["post"] for word in ("warm-up", "DeepNorm", "Pre-LN"))
    assert "Nothing normalizes" in advice["none"]


def test_profile_equals_a_direct_fit_and_leaves_out_frozen_blocks():
    def alter(step, values):
        tilt(0.01)(step, values)
        drop(values, "grad_norm", ("h.0.", "h.3."))

    profile = depth_profile(Sketch().run(1, alter), "h", 0)
    known = [1, 2, 4, 5]
    assert np.flatnonzero(np.isfinite(profile.values)).tolist() == known
    assert profile.ratio == pytest.approx(profile.values[1] / profile.values[5])
    assert profile.slope == pytest.approx(np.polyfit(known, np.log10(profile.values[known]), 1)[0])


def test_blocks_without_gradients_of_their_own_are_judged_by_the_stream():
    def alter(step, values):
        drop(values, "grad_norm", "h.")
        values["act_grad_norm"] = {f"h.{block}": math.exp(block) for block in range(6)}

    assert only(Sketch().run(1, alter)).metric == "act_grad_norm"


def test_missing_gradients_are_unchecked_and_never_vanishing():
    sketch = Sketch()
    sketch.explained = [(name, "grad_norm", "held by another library") for name in sketch.rms]
    run = sketch.run(30, lambda step, values: values.pop("grad_norm"))
    result = review(run)
    assert result.findings == []
    assert {"vanishing-gradients", "disconnected", "spike"} <= {c.id for c in result.unchecked}
    assert depth_profile(run, "h", 0) is None


def test_an_unknown_stack_is_refused():
    with pytest.raises(NormProbeError, match="This run has: h"):
        depth_profile(Sketch().run(), "decoder", 0)


@pytest.mark.parametrize(
    ("placement", "ratio", "onset", "steps", "severity"),
    [
        ("post", 1 / 50, 20, 60, "note"),
        ("post", 1 / 50, 20, 130, "warning"),
        ("post", 1 / 50, 0, 60, "warning"),
        ("post", 1 / 500, 20, 60, "warning"),
        ("pre", 1 / 50, 20, 60, "warning"),
    ],
)
def test_a_mild_recent_dip_of_post_ln_is_a_note(placement, ratio, onset, steps, severity):
    run = Sketch(placement=placement).run(steps, tilt(ratio, when=lambda step: step >= onset))
    assert summary(only(run)) == ("vanishing-gradients", severity, None, onset)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [([17, 14, 12, 10], 1), ([63, 26, 23, 38], 0), ([90, 26, 23, 38], 1), ([13, 12, 11, 10], 0)],
)
def test_a_small_mismatch_counts_only_as_a_steady_trend(profile, expected):
    def alter(step, values):
        for name in values["grad_norm"]:
            values["grad_norm"][name] = profile[int(name[2])] if name.startswith("h.") else 10

    assert [f.id for f in diagnose(Sketch(4).run(1, alter))] == ["gradient-mismatch"] * expected
