"""`--model file.py:build`, and the command line."""

import json
import math
import sys

import pytest
import torch
from checkpoints.specimens import assert_norms, gpt, norm

from normprobe import NormProbeError, diagnose, load_run
from normprobe.checkpoints import Request, inspect_model
from normprobe.record import MODEL
from normprobe_cli.app import main

CODE = """
import torch
from torch import nn
from checkpoints.specimens import Gpt
from neighbour import WIDTH

def model():
    print("building")
    return Gpt(width=WIDTH)

def with_loss():
    ids = torch.arange(20).view(2, 10)
    return Gpt(), lambda model: model(ids, ids)[1]

def stock():
    return nn.Transformer(64, 4, 18, 18, 256, dropout=0)

def layers(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, **options), 2)

def sequence_first():
    return nn.Sequential(nn.Embedding(30, WIDTH), layers(), nn.Linear(WIDTH, 30))

class Vision(nn.Module):
    img_size = 16

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, 4, 4)
        self.encoder, self.head = layers(batch_first=True), nn.Linear(WIDTH, 7)

    def forward(self, images):
        return self.head(self.encoder(self.patches(images).flatten(2).mT).mean(1))

def odd():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 6))

def number():
    return 3

def faulty():
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("trains for a week")
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour.py").write_text("WIDTH = 16")
    (tmp_path / "my model.py").write_text(CODE)
    return tmp_path / "my model.py"


def inspect(code, function, *sources):
    return inspect_model(Request([str(source) for source in sources], model=f"{code}:{function}"))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    ("function", "data"),
    [
        ("model", "Next-token loss on 4 × 24 synthetic token ids"),
        ("sequence_first", "Next-token loss on 24 × 24"),
        ("Vision", "random labels on 4 synthetic 16 × 16 images"),
        ("stock", "Squared error against noise"),
    ],
)
def test_a_batch_is_made_for_a_bare_model(code, function, data):
    run = inspect(code, function)
    assert data in run.info.data
    assert (run.table("grad_norm", run.layout.stacks[-1].blocks).values > 0).all()
    if function == "stock":
        assert [f.stack for f in diagnose(run) if f.id == "vanishing-gradients"] == [
            "decoder.layers"
        ]


def test_checkpoints_load_into_it(code, tmp_path):
    models = {10: gpt(1), 200: gpt(2)}
    for step, model in models.items():
        weights = {f"net._orig_mod.{name}": p.detach() for name, p in model.named_parameters()}
        torch.save({"state_dict": weights, "global_step": step}, tmp_path / f"{step}.ckpt")
    run, ids = inspect(code, "with_loss", tmp_path), torch.arange(20).view(2, 10)
    for step, model in models.items():
        assert_norms(run, model.named_parameters(), step)
        model.double()(ids, ids)[1].backward()
        total = math.hypot(*(norm(p.grad) for p in model.parameters()))
        assert run.table("grad_norm").at(step)[MODEL] == pytest.approx(total, rel=1e-4)
    moved = norm(models[200].wpe.weight - models[10].wpe.weight)
    assert run.table("distance").at(200)["wpe.weight"] == pytest.approx(moved, rel=1e-6)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (gpt(depth=2).state_dict(), "lacks h.2"),
        (gpt(depth=4).state_dict(), "has no h.3"),
        (gpt(width=8).state_dict(), "differ in the shape"),
        (gpt().state_dict() | {"lm_head.weight": torch.ones(50, 16)}, "the model ties"),
    ],
)
def test_weights_that_do_not_match(code, tmp_path, weights, words):
    torch.save(weights, tmp_path / "other.pt")
    with pytest.raises(NormProbeError, match=words):
        inspect(code, "model", tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("absent", "no function named absent"),
        ("number", "returned int"),
        ("faulty", r"failed at line \d+ with ZeroDivisionError"),
        ("odd", r"failed on its batch.*\(model, loss_fn\)"),
    ],
)
def test_faults_in_the_code(code, function, words):
    with pytest.raises(NormProbeError, match=words):
        inspect(code, function)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["normprobe", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr()

    return run


def test_the_command_writes_a_run_and_a_report(command, code, tmp_path):
    for step in (1, 2):
        torch.save(gpt(step).state_dict(), tmp_path / f"{'ab'[step - 1]}.pt")
    files, out = sorted(tmp_path.glob("*.pt")), tmp_path / "out"
    arguments = [*files, "--model", f"{code}:model", "--steps", "50, 7", "--out", out, "--json"]
    status, printed = command(*arguments)
    assert status == 0
    assert isinstance(json.loads(printed.out), dict)
    assert load_run(out).steps.tolist() == [7, 50]
    report = (out / "report.html").read_bytes()

    status, printed = command(files[0], "--out", out)
    assert (status, "already holds a run" in printed.err) == (2, True)
    status, printed = command(tmp_path / "absent.pt", "--out", out, "--overwrite")
    assert (status, "does not exist" in printed.err) == (2, True)
    assert (out / "report.html").read_bytes() == report
    assert command(files[0], "--out", out, "--overwrite")[0] == 0
    assert load_run(out).steps.tolist() == [0]


def test_steps_must_be_whole_numbers(command, tmp_path):
    status, printed = command("a.pt", "--steps", "1e3", "--out", tmp_path)
    assert (status, "whole numbers" in printed.err) == (2, True)
