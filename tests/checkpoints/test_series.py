"""The order of a series, and what is measured between its checkpoints."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from checkpoints.specimens import assert_norms, gpt, llama, norm
from safetensors.torch import save_file

from normprobe import NormProbeError, diagnose, scan_checkpoints
from normprobe.record import MODEL


def save_named(folder, names, **contents):
    """Each file's one weight has its position in `names`, from 1, as its norm."""
    for position, name in enumerate(names, 1):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        extras = {key: values[position - 1] for key, values in contents.items()}
        torch.save(
            {"model": {"fc.weight": torch.tensor([float(position)])}} | extras, folder / name
        )
    return [folder / name for name in names]


def positions(run):
    steps, norms = run.table("param_norm").series(MODEL)
    return dict(zip(steps.tolist(), norms.tolist(), strict=True))


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["ckpt_1000.pt", "ckpt_20.pt", "ckpt_3.pt"], [1000, 20, 3]),
        (["gpt2_v3_900_loss1.9.pt", "gpt2_v3_1000_loss2.5.pt"], [900, 1000]),
        (["epoch=1-step=10.ckpt", "epoch=0-step=5.ckpt"], [10, 5]),
        (["stage1-step101000-tokens424B/w.pt", "stage1-step2000-tokens9B/w.pt"], [101000, 2000]),
        (["Step_10k.PT", "Step_500.PT"], [10000, 500]),
        (["checkpoint_2_1000.pt", "checkpoint_1_500.pt"], [1000, 500]),
    ],
)
def test_steps_from_names(tmp_path, names, steps):
    folder = tmp_path / "step77"
    files = save_named(folder, names)
    for source in (folder, files):
        run = scan_checkpoints(source)
        assert positions(run) == {step: at for at, step in enumerate(steps, 1)}
        assert run.steps.tolist() == sorted(steps)


def test_contents_outrank_names(tmp_path):
    save_named(
        tmp_path, ["step1.pt", "step2.pt", "best.pt"], global_step=[50, torch.tensor(10), 30]
    )
    assert positions(scan_checkpoints(tmp_path)) == {10: 2, 30: 3, 50: 1}


def test_no_step_at_all(tmp_path):
    files = save_named(tmp_path, ["before.pt", "after.pt"])
    run = scan_checkpoints(files)
    assert positions(run) == {0: 1, 1: 2}
    assert "in the order given" in run.info.notes[0]
    assert positions(scan_checkpoints(files, steps=[900, 100])) == {100: 2, 900: 1}
    with pytest.raises(NormProbeError, match="Cannot tell the step"):
        scan_checkpoints(tmp_path)
    with pytest.raises(NormProbeError, match="one step for each"):
        scan_checkpoints(files, steps=[1])


def test_a_checkpoint_without_a_step_is_never_placed_by_guess(tmp_path):
    files = save_named(tmp_path, ["ckpt_10.pt", "ckpt_2.pt", "best.pt"])
    run = scan_checkpoints(tmp_path)
    assert positions(run) == {2: 2, 10: 1}
    assert any("best.pt is left out" in note for note in run.info.notes)
    with pytest.raises(NormProbeError, match=r"best\.pt"):
        scan_checkpoints(files)


def test_two_runs_are_not_mixed(tmp_path):
    save_named(tmp_path / "a", ["one.pt", "two.pt"], step=[5, 5])
    with pytest.raises(NormProbeError, match="both at step 5, with different weights"):
        scan_checkpoints(tmp_path / "a")
    save_named(tmp_path / "b", ["ema_1.pt", "ema_2.pt", "raw_3.pt", "raw_4.pt"])
    with pytest.raises(NormProbeError, match="several series"):
        scan_checkpoints(tmp_path / "b")


@pytest.mark.parametrize("other", [{"depth": 4}, {"width": 8}])
def test_two_models_are_not_a_series(tmp_path, other):
    torch.save(gpt().state_dict(), tmp_path / "step1.pt")
    torch.save(gpt(**other).state_dict(), tmp_path / "step2.pt")
    with pytest.raises(NormProbeError, match="not checkpoints of one model"):
        scan_checkpoints(tmp_path)


def test_distances_across_formats_and_types(tmp_path):
    models = [gpt(0), gpt(1).bfloat16(), gpt(2).half()]
    weights = [{name: p.detach() for name, p in model.named_parameters()} for model in models]
    torch.save(models[0].state_dict(), tmp_path / "step0.pt")
    save_file(weights[1], tmp_path / "middle.safetensors", metadata={"step": "10"})
    torch.save(models[2].state_dict(), tmp_path / "step30.pt")
    run = scan_checkpoints(tmp_path)
    assert run.info.weights == "initial"
    assert run.table("distance").steps.tolist() == [10, 30]
    for metric, step, now, before in [
        ("distance", 10, 1, 0),
        ("distance", 30, 2, 1),
        ("skip_distance", 30, 2, 0),
    ]:
        moved = {n: norm(weights[now][n].double() - t.double()) for n, t in weights[before].items()}
        moved[MODEL] = math.hypot(*moved.values())
        measured = run.table(metric).at(step)
        assert {name: measured[name] for name in moved} == pytest.approx(moved, rel=1e-6)


def test_a_duplicate_checkpoint_is_found(tmp_path):
    for step, seed in enumerate([0, 1, 1, 2]):
        torch.save(gpt(seed).state_dict(), tmp_path / f"step{100 * step}.pt")
    assert [f.step for f in diagnose(scan_checkpoints(tmp_path)) if f.id == "broken-series"] == [
        200
    ]


def test_runs_in_neighbouring_folders_are_joined_only_when_named(tmp_path):
    folders = [tmp_path / f"version_{n}/checkpoints" for n in range(2)]
    for folder, step in zip(folders, (100, 200), strict=True):
        folder.mkdir(parents=True)
        torch.save(gpt(step).state_dict(), folder / f"epoch=3-step={step}.ckpt")
    with pytest.raises(NormProbeError, match="such as version_0/checkpoints and version_1"):
        scan_checkpoints(tmp_path)
    assert scan_checkpoints(folders).steps.tolist() == [100, 200]


def test_trainer_folders(trained):
    folder, model = trained
    run = scan_checkpoints(folder)
    assert run.steps.tolist() == [4, 8, 12]
    assert_norms(run, model.named_parameters(), step=12)
    log = json.loads((folder / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    logged = {entry["step"]: entry for entry in log}
    for metric, key in (("loss", "loss"), ("lr", "learning_rate")):
        expected = [logged[step][key] for step in (3, 6, 12)]
        assert run.table(metric).series(MODEL)[1] == pytest.approx(expected, rel=1e-6)
    assert scan_checkpoints(folder / "checkpoint-8").steps.tolist() == [8]
    assert len(scan_checkpoints(folder / "model.safetensors").steps) == 1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository with Pythia's revisions, served from folders."""
    import huggingface_hub

    models = {f"step{step}": llama(step) for step in (0, 1000, 512)}
    for revision, model in models.items():
        model.save_pretrained(tmp_path / revision, max_shard_size="8KB")

    def download(repository, file, revision):
        assert repository == "lab/tiny-70m"
        if not (tmp_path / revision / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(tmp_path / revision / file)

    refs = SimpleNamespace(branches=[SimpleNamespace(name=n) for n in ["main", *models]], tags=[])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", lambda repository: refs)
    return models


@pytest.mark.parametrize(
    "sources",
    [
        "lab/tiny-70m@step*",
        "lab/tiny-70m@step1000,step0,step512",
        [f"lab/tiny-70m@step{step}" for step in (512, 0, 1000)],
    ],
)
def test_hub_revisions(hub, sources):
    run = scan_checkpoints(sources)
    assert (run.steps.tolist(), run.info.name) == ([0, 512, 1000], "lab/tiny-70m")
    assert_norms(run, hub["step512"].named_parameters(), step=512)


def test_a_hub_owner_that_is_also_a_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab").mkdir()
    with pytest.raises(NormProbeError, match="write lab/tiny-70m@main"):
        scan_checkpoints("lab/tiny-70m")
    assert scan_checkpoints("lab/tiny-70m@step512").steps.tolist() == [512]


def test_hub_revisions_that_do_not_exist(hub):
    with pytest.raises(NormProbeError, match="No revision"):
        scan_checkpoints("lab/tiny-70m@stage*")
    with pytest.raises(NormProbeError, match="has no safetensors"):
        scan_checkpoints("lab/tiny-70m@step7")
