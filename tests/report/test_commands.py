"""`normprobe report` and `normprobe export`."""

import csv
import json
import math
from pathlib import Path

import pandas as pd
import pytest
from processes import python
from report import planted

from normprobe import diagnose, load_run
from normprobe.record import MODEL, Info, Recorder

pytestmark = pytest.mark.usefixtures("quick_figures")


def stored(folder, steps=3, depths=None, **options):
    planted.training(steps, depths, **{"name": Path(folder).name, **options}).save(folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_terminal_has_the_depth_table_and_ends_with_the_verdict(normprobe):
    out = normprobe("report", stored("a", slope=4), "--out", "out").out
    run = load_run("out")
    assert run.frame.equals(load_run("a").frame)
    rows = [line.split() for line in out.splitlines() if "■" in line]
    gradients = run.select("grad_norm", 2).query("role == 'block'")["value"]
    assert [float(row[1]) for row in rows] == pytest.approx(list(gradients), rel=5e-3)
    assert [len(row[2]) for row in rows] == sorted({len(row[2]) for row in rows})
    *_, verdict = out.split("\n\n")
    assert verdict.startswith("1 warning: The gradient vanishes")
    assert verdict.endswith("Report: out/report.html\n")


def test_each_call_gets_a_new_folder_and_leaves_the_run_alone(normprobe):
    before = contents(stored("a", 1))
    pages = {strict_json(normprobe("report", "a", "--json").out)["report"] for _ in range(2)}
    assert len(pages) == 2 and all(Path(page).is_file() for page in pages)
    assert contents("a") == before


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ({}, []),
        ({"slope": 0.7}, ["note"]),
        ({"slope": 4}, ["note", "warning"]),
        ({"nan_from": 0}, ["note", "warning", "error"]),
    ],
)
def test_fail_on(normprobe, options, failing):
    stored("a", 1, **options)
    for level in ("note", "warning", "error"):
        normprobe("report", "a", "--out", "a", "--fail-on", level, code=int(level in failing))


def test_json_is_one_strict_object_even_with_nan_and_a_failing_gate(normprobe):
    stored("runs/10", nan_from=2), stored("runs/9")
    done = normprobe("report", "runs", "--json", "--fail-on", "error", "--out", "out", code=1)
    told = strict_json(done.out)
    assert [run["name"] for run in told["runs"]] == ["9", "10"]
    assert told["runs"][1]["last_loss"] == "nan"
    (finding,) = diagnose(load_run("out/10"))
    assert told["findings"] == [{"run": "10", **vars(finding)}]
    assert [(parting["run"], parting["step"]) for parting in told["partings"]] == [("10", 2)]


def test_runs_of_one_name_are_told_apart_by_their_paths(normprobe):
    told = normprobe("report", stored("x/run", 1), stored("y/run", 2), "--json", "--out", "out")
    assert [run["name"] for run in strict_json(told.out)["runs"]] == ["x/run", "y/run"]
    assert [len(load_run(f"out/{name}-run").steps) for name in "xy"] == [1, 2]


def test_a_run_that_is_being_written_can_be_reported_beside_itself(normprobe, tmp_path):
    recorder = Recorder(planted.layout_of({"layers": 2}), Info(), tmp_path / "live")
    for step in range(2):
        recorder.add_step(step, {"loss": {MODEL: 3.0}})
        recorder.flush()
        told = strict_json(normprobe("report", "live", "--out", "live", "--json").out)
        assert told["runs"][0]["last_step"] == step
    recorder.close()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("report missing", "missing does not exist"),
        ("report a missing", "missing does not exist"),
        ("report empty", "holds no normprobe run"),
        ("report damaged", "damaged or is not a normprobe run"),
        ("report a --out runs/b", "already holds a run"),
        ("report a runs/b --out runs/b", "already holds a run"),
        ("report runs/b --out runs", "already holds a run"),
        ("report study --out study", "already holds a run"),
        ("report a --out mine.csv/inside", "Cannot write to"),
        ("export missing new.csv", "missing does not exist"),
        ("export runs new.csv", "Its subfolders hold runs"),
        ("export a new.xlsx", ".csv or .parquet"),
        ("export a mine.csv", "--overwrite"),
        ("export a mine.csv/new.csv", "Cannot write to"),
        ("export a mine.csv --overwrite --metric los", "No metric 'los'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_touched(normprobe, line, cause):
    for folder in ("a", "runs/b", "runs/c", "damaged", "study/arm"):
        stored(folder, 1, {"layers": 1})
    Path("empty").mkdir()
    for path in ("damaged/run.json", "mine.csv", "study/results.json"):
        Path(path).write_text("{")
    before = contents(".")
    done = normprobe(*line.split(), code=2)
    assert done.out == "" and done.err.count("\n") == 1 and cause in done.err
    assert contents(".") == before


def test_overwrite_replaces_the_earlier_run_and_never_a_source(normprobe):
    normprobe("report", stored("a", 2), "--out", stored("out", 1), "--overwrite")
    assert len(load_run("out").steps) == 2
    before = contents(stored("out/a", 1))
    normprobe("report", "a", "out/a", "--out", "out", "--overwrite")
    assert contents("out/a") == before and not Path("out/run.json").exists()
    assert sorted(len(load_run(path).steps) for path in Path("out").glob("*/run.json")) == [1, 2]


def test_names_stay_text_in_the_terminal(normprobe, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]:smile:\x1b[2J\x1b]0;x\x07[/x]"
    stored("a", 1, {name: 4}, slope=4, name=name, notes=[name]), stored("b", 1)
    for runs in (["a"], ["a", "b"]):
        out = normprobe("report", *runs).out
        assert "[bold]:smile:\\x1b[2J\\x1b]0;x\\x07[/x]" in out
        assert "\x1b[1m" in out and "\x1b[2J" not in out and "\x07" not in out


def test_report_imports_neither_torch_nor_pyplot(tmp_path):
    planted.training(1, {"layers": 2}).save(tmp_path)
    command = ["-X", "importtime", "-m", "normprobe_cli", "report", tmp_path, "--out", tmp_path]
    imported = {line.split("|")[-1].strip() for line in python(*command).stderr.splitlines()}
    assert "normprobe.report.png" in imported
    assert not imported & {"torch", "matplotlib.pyplot"}


@pytest.mark.parametrize("name", ["rows.csv", "new/ROWS.PARQUET"])
def test_export_writes_the_frame_in_stretches(normprobe, monkeypatch, name):
    monkeypatch.setattr("normprobe.report.export._ROWS_AT_ONCE", 3_000)
    frame = load_run(stored("a", 24, nan_from=21)).frame
    told = strict_json(normprobe("export", "a", name, "--json").out)
    assert told == {"file": name, "rows": len(frame)}
    rows = pd.read_csv(name) if "csv" in name else pd.read_parquet(name)
    pd.testing.assert_frame_equal(rows.astype(frame.dtypes), frame, rtol=1e-14, atol=0)


def test_export_tells_nan_from_no_value_and_can_pick_metrics(normprobe):
    normprobe("export", stored("a", nan_from=2), "rows.csv", "--metric", "loss", "--metric", "lr")
    with Path("rows.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["metric"] for row in rows] == ["loss", "lr"] * 3
    assert math.isnan(float(rows[-2]["value"])) and rows[-2]["block"] == ""


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", '=a,"b"\nc'])
def test_a_name_is_no_formula_in_csv_and_is_unchanged_in_parquet(normprobe, name):
    recorder = Recorder(planted.layout_of({name: 1}), Info())
    recorder.add_step(0, {"act_rms": {f"{name}.0": 1.0}, name: {MODEL: -2.0}})
    recorder.run().save("a")
    normprobe("export", "a", "rows.csv"), normprobe("export", "a", "rows.parquet")
    with Path("rows.csv").open(newline="") as file:
        assert sorted(csv.reader(file))[:2] == [
            ["0", f"'{name}.0", f"'{name}", "0", "block", "act_rms", "1"],
            ["0", MODEL, "", "", "model", f"'{name}", "-2"],
        ]
    assert name in set(pd.read_parquet("rows.parquet")["stack"])
