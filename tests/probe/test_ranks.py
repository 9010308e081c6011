"""Two real ranks under torchrun give the values of one process on the whole batch."""

import json

import pytest
import torch
from models import Gpt, reasons_for, tokens, value
from probe.rank_scenarios import CLIP, RATE, STEPS
from processes import TESTS, TWO_RANKS, python
from twin import assert_matches, expected_values

from normprobe import load_run, snapshot

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    scenarios = TESTS / "probe" / "rank_scenarios.py"
    assert "NormProbeWarning" not in python(*TWO_RANKS, scenarios, folder).stderr
    return folder


def loss_on(ids):
    return lambda model: model(ids, ids)[1]


@pytest.mark.parametrize(
    "name",
    ["ddp", "ddp-reentrant", "fsdp2", "fsdp2-checkpointed", "fsdp2-compiled", "tensor-parallel"],
)
def test_b21_the_single_process_values(folder, name):
    run, model = load_run(folder / name), Gpt()
    assert run.steps.tolist() == list(range(STEPS))
    assert run.layout.stacks[0].placement == "pre"
    if "compiled" not in name:
        alone = snapshot(model, loss_on(tokens(0, batch=8)))
        for metric in (
            "grad_l1",
            "act_median",
            "act_kurtosis",
            "attn_entropy",
            "norm_out_grad_norm",
        ):
            assert run.table(metric).at(0) == pytest.approx(alone.table(metric).at(0), rel=1e-4)
    for step in range(STEPS):
        loss_fn = loss_on(tokens(step, batch=8))
        expected = expected_values(model, loss_fn, run.layout)
        assert ("act_grad_norm", "h.1.mlp") in expected
        assert_matches(run, step, expected)
        norm = expected["grad_norm", "(model)"]
        factor = 1 if name == "tensor-parallel" else CLIP / norm
        assert value(run, "clip_factor", step=step) == pytest.approx(factor, rel=1e-4)
        assert value(run, "update_norm", step=step) == pytest.approx(RATE * factor * norm, rel=1e-3)
        model.zero_grad()
        (loss_fn(model) * factor).backward()
        torch.optim.SGD(model.parameters(), RATE).step()


def test_b21_ddp_is_read_after_the_average(folder):
    assert value(load_run(folder / "opposite"), "grad_norm") == 0


def test_b21_rank_0_alone_records_what_it_can_know_and_says_so(folder):
    run = load_run(folder / "ddp-alone")
    whole = expected_values(Gpt(), loss_on(tokens(0, batch=8)), run.layout)
    share = expected_values(Gpt(), loss_on(tokens(0, batch=8)[:4]), run.layout)
    assert_matches(run, 0, whole, metrics=["grad_norm"])
    assert_matches(run, 0, share, metrics=["act_rms"])
    assert "rank 0 of 2 alone" in " ".join(run.info.notes)


def test_b21_a_shard_is_never_given_as_the_whole(folder):
    run = load_run(folder / "fsdp2-alone")
    assert {"grad_norm", "param_norm", "update_norm", "clip_factor"}.isdisjoint(run.metrics)
    assert "sharded" in reasons_for(run, "wte.weight")
    assert "act_rms" in run.metrics


def test_gradients_that_differ_between_ranks_are_not_measured(folder):
    run = load_run(folder / "unsynchronized")
    assert "(model)" not in run.table("grad_norm").at(0)
    assert "differs between ranks" in reasons_for(run, "wte.weight")


def test_a_pipeline_stage_is_not_taken_for_the_model(folder):
    run = load_run(folder / "stages")
    assert "(model)" not in run.table("param_norm").at(0)
    assert "other parts of the model" in reasons_for(run, "(model)")


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-original"])
def test_b22_fsdp1_is_said_to_be_unsupported(folder, name):
    run = load_run(folder / name)
    assert {"grad_norm", "param_norm"}.isdisjoint(run.metrics)
    assert any("FSDP1" in entry.reason for entry in run.unmeasured)
    assert value(run, "loss") == pytest.approx(loss_on(tokens(0, batch=8))(Gpt()).item())


def test_the_trainer_on_two_ranks_logs_what_the_probe_records(folder):
    run = load_run(folder / "trainer")
    logs = json.loads((folder / "trainer/trainer/trainer_state.json").read_text())["log_history"]
    for step in (0, 1):
        for metric in ("loss", "grad_norm"):
            assert value(run, metric, step=step) == pytest.approx(logs[step][metric], rel=1e-4)
