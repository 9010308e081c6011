"""`normprobe reproduce` and `normprobe variants`, as a user calls them."""

import json

import pytest
import torch
from PIL import Image

from normprobe import NormProbeError, load_run
from normprobe.record import MODEL
from normprobe.record.storage import MANIFEST
from normprobe.reference import STACK_KINDS, VARIANTS, Config
from normprobe.studies import HEADLINE, Recipe, all_studies, compare_variants, jobs, reproduce
from normprobe_cli.app import main

QUICK = ["norm-kinds"]


@pytest.fixture
def normprobe(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr("sys.argv", ["normprobe", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def jobs_run(monkeypatch):
    done, run = [], jobs.Job.run
    monkeypatch.setattr(jobs.Job, "run", lambda job: done.append(job.arm) or run(job))
    return done


def cut_off_at(cut_stage, count):
    def on_progress(stage, done, total):
        if (stage, done) == (cut_stage, count):
            raise KeyboardInterrupt

    return on_progress


def values(done):
    return [[check.values.tolist() for check in result.checks] for result in done.results]


def test_reproduce_runs_the_headline_studies_and_keeps_its_results(normprobe, tmp_path):
    line = "reproduce --scale toy --workers 1 --json --out out"
    code, out, _ = normprobe(line)
    stored = (tmp_path / "out/results.json").read_text()
    assert code == 0
    assert json.loads(out) == json.loads(stored)
    assert [study["id"] for study in json.loads(out)["studies"]] == list(HEADLINE)
    assert len(load_run("out/post-ln-vanishing/post-ln-in-training").steps) > 1
    assert "(figures/findings.png)" in (tmp_path / "out/README.md").read_text()
    assert (tmp_path / "out/figures/findings.png").is_file()
    code, out, err = normprobe(line)
    assert (code, out) == (2, "")
    assert "--overwrite" in err
    assert (tmp_path / "out/results.json").read_text() == stored


@pytest.mark.parametrize("named", [True, False])
def test_an_interrupted_reproduction_resumes(named, tmp_path, monkeypatch, jobs_run):
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "out" if named else None
    with pytest.raises(KeyboardInterrupt):
        reproduce(QUICK, out, scale="toy", on_progress=cut_off_at("norm-kinds", 2))
    assert len(jobs_run) == 2
    first = reproduce(QUICK, out, scale="toy")
    assert jobs_run == list(all_studies()["norm-kinds"].arms)
    if not named:
        assert reproduce(QUICK, scale="toy").folder != first.folder


def test_an_interruption_while_drawing_resumes_too(tmp_path):
    ids = [*QUICK, "gpt2-init"]
    with pytest.raises(KeyboardInterrupt):
        reproduce(ids, tmp_path, scale="toy", on_progress=cut_off_at("drawing", 1))
    assert len(reproduce(ids, tmp_path, scale="toy").results) == 2


def test_overwrite_measures_again_unless_told_to_reuse(tmp_path, jobs_run):
    first = reproduce(QUICK, tmp_path, scale="toy")
    (tmp_path / "notes.txt").write_text("mine")
    arms = len(jobs_run)
    assert values(reproduce(QUICK, tmp_path, scale="toy", overwrite=True, reuse=True)) == values(
        first
    )
    assert len(jobs_run) == arms
    with pytest.raises(KeyboardInterrupt):
        reproduce(QUICK, tmp_path, scale="toy", overwrite=True, on_progress=cut_off_at(*QUICK, 1))
    assert json.loads((tmp_path / "results.json").read_text()) == first.to_json()
    with pytest.raises(NormProbeError, match="--overwrite"):
        reproduce(QUICK, tmp_path, scale="toy")
    reproduce(QUICK, tmp_path, scale="toy", overwrite=True)
    assert len(jobs_run) == 2 * arms
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_workers_give_the_same_numbers_and_the_global_rng_is_left_alone(tmp_path):
    state = torch.get_rng_state()
    alone = reproduce(QUICK, tmp_path / "alone", scale="toy")
    assert torch.equal(state, torch.get_rng_state())
    assert values(reproduce(QUICK, tmp_path / "pool", scale="toy", workers=2)) == values(alone)


def test_a_second_reproduction_cannot_share_the_folder(tmp_path):
    def intrude(stage, done, total):
        reproduce(QUICK, tmp_path, scale="toy")

    with pytest.raises(NormProbeError, match="Another"):
        reproduce(QUICK, tmp_path, scale="toy", on_progress=intrude)


def test_another_report_in_the_folder_is_linked_and_left_alone(normprobe, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in other.rglob("*") if path.is_file()}

    normprobe("variants rezero --depth 1 --width 8 --out o/mine")
    other = (tmp_path / "o/mine").rename(tmp_path / "o/my [run]")
    before = contents()
    reproduce(QUICK, other.parent, scale="toy", overwrite=True)
    assert contents() == before
    for index in ("README.md", "report.html"):
        assert "my%20%5Brun%5D/report.html" in (other.parent / index).read_text()


def test_figures_are_small_and_those_of_the_user_stay_as_they_are(tmp_path):
    figures = tmp_path / "figures"
    figures.mkdir()
    Image.new("RGB", (4, 4), "red").save(figures / "photo.png")
    (figures / "broken.png").write_text("mine")
    before = {path: path.read_bytes() for path in figures.iterdir()}
    for _ in range(2):
        reproduce(QUICK, tmp_path, scale="toy", overwrite=True, reuse=True)
    assert {path: path.read_bytes() for path in before} == before
    (ours,) = set(figures.iterdir()) - set(before)
    with Image.open(ours) as image:
        assert (ours.name, image.mode) == ("norm-kinds.png", "P")
        assert image.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_a_readme_of_the_users_is_never_replaced(normprobe, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    code, _, err = normprobe("reproduce --out . --overwrite")
    assert code == 2
    assert "README.md" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reproduce warmup", "Did you mean warm-up"),
        ("reproduce b2t --all", "not both"),
        ("reproduce --device abacus", "abacus"),
        ("variants pre-ln", "--depth"),
        ("variants pre-ln postln --depth 2", "Did you mean post-ln"),
        ("variants pre-ln --depth 0", "at least 1"),
        ("variants pre-ln --depth 5000", "at most 1,000"),
        ("variants pre-ln --depth 900 --width 65536", "GB of memory"),
        ("variants pre-ln --depth 2 --heads 3", "multiple"),
        ("variants pre-ln --depth 2 --init he", "No init"),
        ("variants pre-ln --depth 2 --steps 1 --lr nan", "learning rate"),
        ("variants pre-ln --depth 2 --lr 0.01", "Give --steps"),
        ("variants pre-ln --depth 2 --text absent.txt", "absent.txt"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(line, message, normprobe, tmp_path):
    code, out, err = normprobe(line)
    assert (code, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_the_commands_list_what_they_know(normprobe):
    rows = json.loads(normprobe("variants --json")[1])["variants"]
    assert [row["name"] for row in rows] == list(VARIANTS)
    assert "leaks future tokens" in normprobe("variants")[1]
    assert set(all_studies()) <= set(normprobe("reproduce --list")[1].splitlines())


@pytest.mark.parametrize(("stack", "leaks"), [("decoder-only", True), ("encoder", False)])
def test_variants_reports_each_run_and_says_which_leaks(stack, leaks, normprobe, tmp_path):
    code, out, _ = normprobe(
        f"variants pre-ln batchnorm --depth 3 --width 9 --stack {stack} --out o"
    )
    assert code == 0
    assert load_run("o/batchnorm").info.name == "batchnorm"
    for text in (out, (tmp_path / "o/report.html").read_text()):
        assert ("batchnorm leaks future tokens" in text) == leaks


def test_overwrite_leaves_no_run_of_the_earlier_comparison(normprobe, tmp_path):
    def stored():
        return sorted(path.parent.name for path in tmp_path.rglob(MANIFEST))

    shape = "--depth 1 --width 8 --out o --overwrite"
    normprobe(f"variants rezero {shape}")
    load_run("o").save("o/mine")
    normprobe(f"variants Pre-LN pre-ln DyT {shape}")
    assert stored() == ["dyt", "mine", "pre-ln"]
    normprobe(f"variants admin {shape}")
    assert stored() == ["mine", "o"]


def test_variants_finds_the_vanishing_decoder(normprobe):
    shape = "--depth 18 --width 32 --stack encoder-decoder --fail-on warning --json"
    code, out, _ = normprobe(f"variants post-ln {shape} --out post")
    assert code == 1
    assert "vanishing-gradients" in json.dumps(json.loads(out))
    assert len(load_run("post").layout.stacks) == 2


PLACEMENTS = {"res-post-norm": "branch-output", "peri-ln": "sandwich", "rezero": "none"}
PLACEMENTS |= dict.fromkeys(["normformer", "mix-ln"], "mixed")
PLACEMENTS |= dict.fromkeys(
    ["post-ln", "deepnorm", "admin", "b2t", "b2t-rescaled", "residual", "dlcl"], "post"
)


@pytest.mark.parametrize("stack", STACK_KINDS)
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_trains_and_is_probed_with_the_right_structure(name, stack):
    (run,) = compare_variants([name], Config(stack, 2, 16, 2), Recipe(12, 3e-2))
    losses = run.table("loss").series(MODEL)[1]
    assert losses[-3:].mean() < losses[0] - 0.5
    found = [(s.name, len(s.blocks), s.placement) for s in run.layout.stacks]
    assert found == [(f"{s}.blocks", 2, PLACEMENTS.get(name, "pre")) for s in stack.split("-")]
    last = run.layout.stacks[-1].name
    roles = [s.role for s in run.layout.of_kind("module") if (s.stack, s.block) == (last, 1)]
    crossing = ["cross_attention"] * (stack == "encoder-decoder")
    assert [role for role in roles if role != "norm"] == ["attention", *crossing, "ffn"]
