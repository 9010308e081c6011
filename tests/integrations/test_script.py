"""`normprobe run` on scripts that know nothing of it."""

import json
import signal
import sys

import pytest
from models import Gpt, tokens
from processes import TWO_RANKS, python
from twin import assert_matches, expected_values

from normprobe import NormProbeError, NormProbeWarning, load_run
from normprobe.integrations.script import run_script

RUN = ["-m", "normprobe_cli", "run"]
SCRIPT = """
import copy, os, signal, sys, torch
from models import Gpt, tokens, train
decoy = torch.nn.Linear(2, 2)
decoy_optimizer = torch.optim.SGD(decoy.parameters(), 0.1)
model = copy.deepcopy(Gpt())
teacher = Gpt(depth=5)
optimizer = torch.optim.AdamW(model.parameters())
train(model, optimizer, 3)
print("arguments", sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def restored_interpreter(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path[:])


def write_script(folder, ending="", body=SCRIPT):
    path = folder / "train it.py"
    path.write_text(body + ending)
    return path


def assert_first_step(run):
    ids = tokens(0)
    assert_matches(run, 0, expected_values(Gpt(), lambda m: m(ids, ids)[1], run.layout))


@pytest.mark.parametrize(
    ("ending", "code", "steps"),
    [
        ("", 0, 3),
        ("sys.exit(7)", 7, 3),
        ("sys.exit('out of luck')", 1, 3),
        ("1 / 0", 1, 3),
        ("raise KeyboardInterrupt", 130, 3),
        ("signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, 3),
        ("train(model, torch.optim.SGD(model.parameters(), 0.1), 2)", 0, 5),
    ],
)
def test_the_run_and_the_exit_code_survive_any_ending(tmp_path, ending, code, steps):
    script = write_script(tmp_path, ending)
    found, run = run_script(script, [], tmp_path / "out", replace=False, every=10)
    assert (found, run.steps.tolist()) == (code, list(range(steps)))
    assert_first_step(load_run(tmp_path / "out"))


def test_the_command_reports_after_a_crash_and_replaces_a_run_only_when_told(tmp_path):
    script, out = write_script(tmp_path, "1 / 0"), tmp_path / "out"
    done = python(*RUN, "--out", out, "--json", script, "--out", "theirs", "-h", code=1)
    assert json.loads(done.stdout)
    assert "arguments ['--out', 'theirs', '-h']" in done.stderr
    assert "ZeroDivisionError" in done.stderr and "runpy" not in done.stderr
    assert (out / "report.html").exists()
    assert "already holds a run" in python(*RUN, "--out", out, script, code=2).stderr
    run_script(script, [], out, replace=False, every=10)
    assert not load_run(out).abandoned.empty
    run_script(script, [], out, replace=True, every=10)
    assert load_run(out).abandoned.empty


def test_another_models_run_is_refused_at_the_first_step_and_kept(tmp_path):
    out = tmp_path / "out"
    run_script(write_script(tmp_path), [], out, replace=False, every=10)
    other = write_script(tmp_path, body=SCRIPT.replace("deepcopy(Gpt())", "deepcopy(Gpt(depth=2))"))
    with pytest.raises(NormProbeError, match="another model"):
        run_script(other, [], out, replace=False, every=10)
    assert load_run(out).steps.tolist() == [0, 1, 2]


def test_a_larger_model_takes_over_and_the_first_ones_run_is_kept(tmp_path):
    ending = """
optimizer = torch.optim.AdamW(teacher.lm_head.parameters())
optimizer.add_param_group({"params": teacher.h.parameters()})
train(teacher, optimizer, 2)
torch.optim.SGD(Gpt().parameters(), 0.1)
"""
    out = tmp_path / "out"
    with pytest.warns(NormProbeWarning, match="not probed"):
        run_script(write_script(tmp_path, ending), [], out, replace=False, every=10)
    runs = [load_run(out), load_run(out / "earlier-1")]
    assert [(len(r.layout.stacks[0].blocks), len(r.steps)) for r in runs] == [(5, 2), (3, 3)]


def test_the_script_sees_what_python_would_show_it(tmp_path):
    ending = """
import atexit, pickle
class Own: pass
os.mkdir("elsewhere"), os.chdir("elsewhere"), os.system("echo noise")
assert os.path.exists(__file__)
atexit.register(lambda: open("saved", "wb").write(pickle.dumps(Own())))
"""
    done = python(*RUN, "--out", "out", "--json", write_script(tmp_path, ending).name, cwd=tmp_path)
    assert json.loads(done.stdout)["report"] == str(tmp_path / "out" / "report.html")
    assert b"Own" in (tmp_path / "elsewhere" / "saved").read_bytes()


def test_a_script_that_is_missing_or_trains_nothing(tmp_path):
    with pytest.raises(NormProbeError, match="does not exist"):
        run_script(tmp_path / "none.py", [], tmp_path, replace=False, every=10)
    assert run_script(write_script(tmp_path, body=""), [], tmp_path, replace=False, every=10) == (
        0,
        None,
    )


def test_under_torchrun(tmp_path):
    body = """
import torch, torch.distributed as dist
from models import Gpt, tokens
model = Gpt()
optimizer = torch.optim.AdamW(model.parameters())
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(2):
    ids = tokens(step).chunk(2)[dist.get_rank()]
    model(ids, ids)[1].backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""
    python(*TWO_RANKS, *RUN, write_script(tmp_path, body=body), cwd=tmp_path)
    (folder,) = (tmp_path / "normprobe-out").iterdir()
    assert (folder / "report.html").exists()
    assert load_run(folder).steps.tolist() == [0, 1]
    assert_first_step(load_run(folder))
