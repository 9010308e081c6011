import json
import math
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normprobe import NormProbeError, load_run
from normprobe.record import METRICS, MODEL, Info, Layout, Recorder, Site, Stack, prepare_folder

RELEASED = Path(__file__).parent / "format-1"


def recorder(folder=None):
    sites = [
        Site("h.0.a", "parameter", "ffn", "h", 0, (2,)),
        Site("h.0.b", "parameter", "ffn", "h", 0, (1,)),
        Site("h.0.mlp", "module", "ffn", "h", 0),
    ]
    layout = Layout([Stack("h", ["h.0"], "pre")], {site.name: site for site in sites})
    return Recorder(layout, Info(command="", versions={}), folder)


def record_example(folder):
    """What `format-1` holds. That folder must never be written again."""
    writer = recorder(folder)
    for step in range(3):
        writer.add_step(step, {"grad_norm": {"h.0.a": 5, "h.0.b": 12}, "loss": {MODEL: step}})
    writer.restart_at(2)
    writer.add_step(2, {"act_rms": {"h.0": math.nan, "h.0.mlp": 1e-60}})
    writer.explain("h.0.b", "grad_norm", "frozen", 2)
    writer.close()


def test_a_run_of_format_1_opens_whole(tmp_path):
    record_example(tmp_path)
    stored, fresh = load_run(RELEASED), load_run(tmp_path)
    pd.testing.assert_frame_equal(stored.frame, fresh.frame)
    pd.testing.assert_frame_equal(stored.abandoned, fresh.abandoned)
    assert (stored.layout, stored.unmeasured) == (fresh.layout, fresh.unmeasured)
    assert stored.table("act_rms").at(2)["h.0.mlp"] == 1e-60
    assert stored.abandoned.query("metric == 'loss'").value.tolist() == [2]


def test_b26_pools_are_root_sums_of_squares_and_rms_goes_by_element_count():
    writer = recorder()
    writer.add_step(
        0, {"grad_norm": {"h.0.a": 5, "h.0.b": 12}, "grad_l1": {"h.0.a": 7, "h.0.b": 12}}
    )
    writer.add_step(1, {"grad_norm": {"h.0.a": 5}})
    run = writer.run()
    assert run.table("grad_norm").at(0) == {"h.0.a": 5, "h.0.b": 12, "h.0": 13, MODEL: 13}
    assert run.table("grad_l1").at(0)["h.0"] == 19
    assert run.table("grad_rms").series("h.0")[1] == pytest.approx([13 / 3**0.5, 5 / 2**0.5])


def test_a_pool_with_an_unread_member_has_no_value():
    writer = recorder()
    writer.add_step(0, {"param_norm": {"h.0.a": 5}}, unknown=[("param_norm", "h.0.b")])
    assert writer.run().table("param_norm").at(0) == {"h.0.a": 5}
    assert {entry.site for entry in writer.run().unmeasured} == {"h.0", MODEL}


def test_ratios_have_no_row_where_the_divisor_is_zero():
    writer = recorder()
    norms = {"param_norm": {"h.0.a": 0, "h.0.b": 4}, "update_norm": {"h.0.a": 3, "h.0.b": 4}}
    writer.add_step(0, norms | {"act_rms": {"h.0": 4, "h.0.mlp": 1}})
    assert writer.run().table("update_ratio").at(0) == {"h.0.b": 1, "h.0": 1.25, MODEL: 1.25}
    assert writer.run().table("branch_ratio").at(0) == {"h.0.mlp": 0.25}


def test_the_frame_and_its_parts():
    run = load_run(RELEASED)
    assert list(run.frame) == ["step", "site", "stack", "block", "role", "metric", "value"]
    assert not run.frame.duplicated(["step", "site", "metric"]).any()
    assert run.frame.query("site == '(model)'")[["stack", "block"]].isna().all(axis=None)
    part = run.frame.query("metric == 'grad_rms' and step == 1").reset_index(drop=True)
    for steps in (1, [1, 7], range(1, 2), slice(1, None)):
        pd.testing.assert_frame_equal(run.select(metric="grad_rms", steps=steps), part)
    assert run.select(metric="attn_entropy").empty
    with pytest.raises(NormProbeError, match=r"No metric 'grad'.*grad_norm"):
        run.select(metric="grad")


@given(st.lists(st.tuples(st.none() | st.integers(0, 6), st.floats(), st.booleans()), max_size=12))
def test_any_history_of_steps_rewinds_and_restarts_reads_back(history):
    with tempfile.TemporaryDirectory() as name:
        folder, kept, replaced, step = Path(name), {}, 0, 0
        writer = recorder(folder)
        for rewind, number, reopen in history:
            if reopen:
                writer.close()
                writer = recorder(folder)
            if rewind is not None:
                writer.restart_at(step := rewind)
                replaced += sum(earlier >= step for earlier in kept)
                kept = {earlier: value for earlier, value in kept.items() if earlier < step}
            writer.add_step(step, {"loss": {MODEL: number}})
            kept[step], step = number, step + 1
        writer.run().save(folder / "copy")
        writer.close()
        for run in (load_run(folder), load_run(folder / "copy")):
            found = dict(zip(*run.table("loss").series(MODEL), strict=True))
            assert found == pytest.approx(kept, rel=1e-7, abs=0, nan_ok=True)
            assert len(run.abandoned) == replaced


def test_a_file_cut_at_any_byte_opens_with_whole_steps(tmp_path):
    writer = recorder(tmp_path)
    for step in range(3):
        writer.add_step(step, {"loss": {MODEL: step}, "lr": {MODEL: 1}})
        writer.flush()
    writer.close()
    (path,) = tmp_path.glob("steps/*.arrows")
    whole, counts = path.read_bytes(), []
    for length in [*range(0, len(whole), 7), len(whole)]:
        path.write_bytes(whole[:length])
        run = load_run(tmp_path)
        assert run.table("loss").steps.tolist() == run.table("lr").steps.tolist()
        counts.append(len(run.steps))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


def test_what_is_not_a_run_gets_a_clear_error(tmp_path):
    with pytest.raises(NormProbeError, match="does not exist"):
        load_run(tmp_path / "none")
    record_example(tmp_path / "base")
    with pytest.raises(NormProbeError, match=r"subfolders hold runs.*base"):
        load_run(tmp_path)
    manifest = tmp_path / "base" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(NormProbeError, match="Upgrade normprobe"):
        load_run(tmp_path / "base")
    manifest.write_text("{")
    with pytest.raises(NormProbeError, match="damaged"):
        load_run(tmp_path / "base")


def test_nothing_is_overwritten_unasked(tmp_path):
    record_example(tmp_path)
    with pytest.raises(NormProbeError, match="already holds a run"):
        recorder().run().save(tmp_path)
    with pytest.raises(NormProbeError, match="already holds a run"):
        prepare_folder(tmp_path, overwrite=False, stem="")
    with pytest.raises(NormProbeError, match="Cannot write"):
        prepare_folder(tmp_path / "run.json" / "below", overwrite=False, stem="")
    assert len(load_run(tmp_path).steps) == 3


def test_the_docs_list_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    assert [name for name in METRICS if f"| `{name}` |" not in page] == []


def test_the_stored_command_holds_no_secret(monkeypatch):
    harmless = "--max-tokens 9 --tokenizer gpt2 lr=3"
    secrets = f"--hub_token s3 --api-key=s3 wandb.key=s3 https://me:s3@host/x hf_{'s3' * 17}"
    monkeypatch.setattr("sys.argv", f"/home/me/train.py {harmless} {secrets}".split())
    hidden = "--hub_token HIDDEN --api-key=HIDDEN wandb.key=HIDDEN https://HIDDEN@host/x HIDDEN"
    assert Info().command == f"train.py {harmless} {hidden}"
