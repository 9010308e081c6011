"""Every example runs as a user would run it."""

import pytest
from processes import TESTS, TWO_RANKS, python

from normprobe import load_run

EXAMPLES = TESTS.parent / "examples"
STEPS = {"training_loop": 60, "hf_trainer": 20, "lightning_trainer": 20, "fsdp2": 10}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path):
    done = python(*(TWO_RANKS if name == "fsdp2" else []), EXAMPLES / f"{name}.py", cwd=tmp_path)
    report = next(tmp_path.rglob("report.html"))
    assert any((report.parent / "figures").glob("*.png"))
    if name in STEPS:
        assert "NormProbeWarning" not in done.stderr
        run = load_run(report.parent)
        assert len(run.table("loss").steps) == len(run.table("act_rms").steps) == STEPS[name]
    if name == "check_init":
        lines = done.stdout.splitlines()
        (vanishing,) = [line for line in lines if "vanishing-gradients" in line]
        assert vanishing.startswith("Post-LN") and "decoder" in vanishing
        assert any(line.startswith("Pre-LN") and "gradient-mismatch" in line for line in lines)
