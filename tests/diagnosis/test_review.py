import math
import subprocess
import sys
from pathlib import Path

import pytest
from diagnosis.synthetic import Sketch, scale
from hypothesis import given
from hypothesis import strategies as st

from normprobe import NormProbeError, diagnose, load_run
from normprobe.diagnosis import divergence, reaches, review
from normprobe.diagnosis.rules import RULES
from normprobe.record.derived import NUMERATORS


@pytest.mark.parametrize("steps", [1, 2, 5, 21, 60, 450])
def test_a_healthy_run_is_quiet_and_every_rule_is_accounted_for(steps):
    result = review(Sketch().run(steps))
    assert result.findings == []
    assert sorted(check.id for check in result.passed + result.unchecked) == sorted(RULES)
    assert result.verdict.startswith(f"Nothing to act on in {len(result.passed)} checks")


def test_one_step_cannot_pass_checks_of_time():
    unchecked = {check.id for check in review(Sketch().run(1)).unchecked}
    assert {"spike", "not-updating", "activation-growth", "runaway-norm"} <= unchecked


def test_an_empty_run_passes_nothing():
    result = review(Sketch().run(0))
    assert result.passed == result.findings == []
    assert result.verdict.startswith("Nothing could be checked")


def test_worst_comes_first_and_an_effect_is_a_note():
    def alter(step, values):
        growth = 1.1 ** max(step - 40, 0)
        scale(values, "param_norm", "h.2.mlp", growth)
        scale(values, "act_rms", ("h.2", "h.3", "h.4", "h.5"), growth)
        scale(values, "grad_norm", "", math.nan if step == 99 else 1)

    result = review(Sketch().run(100, alter))
    assert [(finding.id, finding.severity) for finding in result.findings[:3]] == [
        ("nonfinite", "error"),
        ("runaway-norm", "warning"),
        ("activation-growth", "note"),
    ]
    assert "step 99" in result.verdict
    assert "follows from runaway-norm" in str(result.findings[2])
    assert [reaches(result.findings[1:], level) for level in ("error", "warning", "note")] == [
        False,
        True,
        True,
    ]


EDITS = st.tuples(
    st.sampled_from(sorted(Sketch().run(1).metrics - NUMERATORS.keys())),
    st.sampled_from(["", "h.", "h.0", "h.2", "head"]),
    st.sampled_from([None, 0, 1e-200, 1e-6, 1e6, 1e200, math.inf, math.nan]),
    st.integers(0, 30),
    st.integers(1, 60),
)


@given(st.integers(0, 50), st.lists(EDITS, max_size=5))
def test_any_mix_of_gaps_zeros_and_nans_is_reviewed_and_compared(steps, edits):
    def alter(step, values):
        for metric, prefix, factor, start, length in edits:
            if start <= step < start + length:
                if factor is None:
                    values.pop(metric, None)
                else:
                    scale(values, metric, prefix, factor)

    run = Sketch(3).run(steps, alter)
    for finding in diagnose(run):
        assert finding.step in run.steps
        assert finding.site is None or finding.site in run.layout.sites
    assert divergence(run, run) is None
    divergence(run, Sketch(5).run(20))


def test_bad_arguments_are_refused():
    with pytest.raises(NormProbeError, match="load_run"):
        diagnose("runs/base")
    with pytest.raises(NormProbeError, match="error, warning, note"):
        reaches([], "fatal")


def test_the_docs_explain_every_finding():
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text(encoding="utf-8")
    assert [id for id in RULES if f"### {id}\n" not in page] == []


def test_importing_needs_no_heavy_library():
    check = "import sys, normprobe.diagnosis; assert not {'torch', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_runs_that_differ_only_by_noise_do_not_part():
    assert divergence(Sketch().run(100, seed=1), Sketch(12).run(80, seed=2)) is None


@pytest.mark.parametrize(
    ("metric", "factor"), [("act_rms", 10), ("grad_norm", 0.05), ("act_rms", math.nan)]
)
@pytest.mark.parametrize(("depth", "prefix"), [(6, "h.3"), (11, "h.6")])
def test_where_runs_part_even_at_different_depths(metric, factor, depth, prefix):
    other = Sketch(depth).run(90, lambda s, v: scale(v, metric, prefix, factor if s >= 47 else 1))
    parting = divergence(Sketch().run(100, seed=1), other)
    assert (parting.stack, parting.block, parting.step, parting.metric) == ("h", 3, 47, metric)


def test_the_guide_quotes_what_its_stored_runs_give():
    root = Path(__file__).parents[2]
    guide = (root / "docs/diverging-run.md").read_text(encoding="utf-8").replace("\n> ", " ")
    broken, fixed = (
        diagnose(load_run(root / "reports/diverging-run" / name)) for name in ("post-ln", "pre-ln")
    )
    assert [finding.id for finding in broken] == ["vanishing-gradients", "spike"]
    assert [f for f in broken if f.message.split(". ")[0] not in guide] == []
    assert not reaches(fixed, "warning")
