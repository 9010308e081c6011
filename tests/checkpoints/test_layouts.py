"""Each way of saving a model, written by the library that saves it so, against float64 norms."""

import argparse
import collections
import copy
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.specimens import assert_norms, gpt, llama, norm, stepped
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

from normprobe import scan_checkpoints
from normprobe.checkpoints import stored
from normprobe.record import MODEL

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Makes these small tensors take several reads, as real ones do."""
    monkeypatch.setattr(stored, "_SLAB", 100)


@pytest.mark.parametrize("shard_size", ["1GB", "3KB"])
def test_safetensors_folder(tmp_path, shard_size):
    model = llama()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    save_file({"stale.weight": torch.ones(3)}, tmp_path / "model-00001-of-00099.safetensors")
    run = scan_checkpoints(tmp_path)
    assert_norms(run, model.named_parameters())
    assert [(s.name, len(s.blocks)) for s in run.layout.stacks] == [("model.layers", 3)]
    block = math.hypot(*map(norm, model.model.layers[1].parameters()))
    assert run.table("param_norm").at(0)["model.layers.1"] == pytest.approx(block, rel=1e-6)


@pytest.mark.parametrize("keep_index", [True, False])
def test_shards_named_one_by_one_are_one_checkpoint(tmp_path, keep_index):
    model = llama()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    if not keep_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    shards = sorted(tmp_path.glob("*.safetensors"))
    for source in (shards, shards[1], tmp_path):
        run = scan_checkpoints(source)
        assert len(run.steps) == 1
        assert_norms(run, model.named_parameters())


def test_sharded_bin(tmp_path):
    from huggingface_hub import save_torch_state_dict

    model = llama()
    save_torch_state_dict(
        model.state_dict(), tmp_path, max_shard_size=4000, safe_serialization=False
    )
    assert len(list(tmp_path.glob("*.bin"))) > 2
    assert_norms(scan_checkpoints(tmp_path), model.named_parameters())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("whole_module", [True, False])
def test_torch_save(tmp_path, zipped, protocol, whole_module):
    model = gpt()
    torch.save(
        model if whole_module else model.state_dict(),
        tmp_path / "pytorch_model.bin",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    assert_norms(scan_checkpoints(tmp_path), model.named_parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    assert_norms(scan_checkpoints(tmp_path / "scripted.pt"), model.named_parameters())


def test_a_tied_tensor_counts_once_however_it_was_saved(tmp_path):
    model = gpt()
    torch.save(model.state_dict(), tmp_path / "shared.bin")
    torch.save({n: t.clone() for n, t in model.state_dict().items()}, tmp_path / "copied.bin")
    save_model(model, str(tmp_path / "one-key.safetensors"))
    runs = {path.stem: scan_checkpoints(path) for path in tmp_path.iterdir()}
    for run in runs.values():
        total = math.hypot(*map(norm, model.parameters()))
        assert run.table("param_norm").at(0)[MODEL] == pytest.approx(total, rel=1e-6)
    for name in ("shared", "copied"):
        assert runs[name].layout.sites["wte.weight"].aliases == ("lm_head.weight",)


def test_buffers_are_not_weights(tmp_path):
    model = gpt()
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
        "h.0.attn.rotary_emb.inv_freq": torch.rand(4),
        "position_ids": torch.arange(8).expand(2, -1),
        "bn.running_var": torch.ones(4),
    }
    torch.save(model.state_dict() | buffers, tmp_path / "old.bin")
    run = scan_checkpoints(tmp_path / "old.bin")
    assert_norms(run, model.named_parameters())
    assert "buffers: 5" in run.info.notes[0]


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    omegaconf = pytest.importorskip("omegaconf")

    class Module(lightning.LightningModule):
        def __init__(self, folder, arguments, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = gpt()

        def training_step(self, batch):
            return self.net(batch, batch)[1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module(tmp_path, argparse.Namespace(steps=9), omegaconf.OmegaConf.create({"a": 1}))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        every_n_train_steps=4, save_top_k=-1, save_last=True
    )
    lightning.Trainer(
        default_root_dir=tmp_path,
        max_steps=12,
        callbacks=[saving],
        logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
        enable_progress_bar=False,
        accelerator="cpu",
    ).fit(module, torch.utils.data.DataLoader(torch.randint(50, (6, 8))))
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [4, 8, 12]
    assert_norms(run, module.named_parameters(), step=12)
    assert any("last.ckpt is left out" in note for note in run.info.notes)


def test_nanogpt_beside_its_token_files(tmp_path):
    model = gpt()
    contents = {
        "optimizer": stepped(model).state_dict(),
        "model": {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()},
        "model_args": {"n_layer": 3},
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.5),
        "config": {"max_iters": 5000, "steps": 7},
    }
    torch.save(contents, tmp_path / "ckpt.pt")
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "train.bin")
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [2000]
    assert_norms(run, model.named_parameters())


def test_fairseq(tmp_path):
    """Written by hand, since fairseq does not install on a current Python."""
    model = gpt()
    extras = {"version": torch.tensor([3.0]), "embed_positions._float_tensor": torch.ones(1)}
    contents = {
        "args": None,
        "cfg": {"model": argparse.Namespace(arch="transformer_lm")},
        "last_optimizer_state": stepped(model).state_dict(),
        "model": model.state_dict() | extras,
        "criterion": None,
        "optimizer_history": [{"num_updates": 100}, {"num_updates": 750}],
        "task_state": {"counts": collections.defaultdict(list), "weights": np.ones(3)},
        "extra_state": {"train_iterator": {"epoch": 2}, "val_loss": np.float64(3.2)},
    }
    torch.save(contents, tmp_path / "checkpoint_last.pt")
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [750]
    assert_norms(run, model.named_parameters())


def test_timm_reads_the_trained_copy_and_says_so(tmp_path):
    """Laid out as timm's CheckpointSaver does. timm needs a torchvision that matches torch."""
    model = gpt()
    for epoch in range(3):
        contents = {
            "epoch": epoch,
            "arch": "gpt",
            "optimizer": stepped(model).state_dict(),
            "state_dict": model.state_dict(),
            "version": 2,
            "args": argparse.Namespace(model="gpt"),
            "state_dict_ema": gpt(seed=1).state_dict(),
        }
        for name in (f"checkpoint-{epoch}", "last", "model_best"):
            torch.save(contents, tmp_path / f"{name}.pth.tar")
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [0, 1, 2]
    assert_norms(run, model.named_parameters(), step=2)
    notes = " ".join(run.info.notes)
    assert "from `state_dict`, not `state_dict_ema`" in notes
    assert "counts epochs" in notes


def test_deepspeed_stage_two(tmp_path):
    """Written by hand, after DeepSpeed's zero_to_fp32.py."""
    model = gpt().bfloat16()
    (folder := tmp_path / "global_step40").mkdir()
    shapes = [{name: parameter.shape for name, parameter in model.named_parameters()}]
    contents = {"module": model.state_dict(), "param_shapes": shapes, "global_steps": 40}
    torch.save(contents, folder / "mp_rank_00_model_states.pt")
    for rank in range(2):
        torch.save({"x": torch.ones(9)}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [40]
    assert_norms(run, model.named_parameters())


def test_wrapper_prefixes_stack_and_appear_mid_name(tmp_path):
    model = gpt()
    wrapped = {
        "module._orig_mod." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): tensor
        for name, tensor in model.state_dict().items()
    }
    torch.save({"model_state_dict": wrapped, "step": np.int64(7)}, tmp_path / "wrapped.pt")
    run = scan_checkpoints(tmp_path / "wrapped.pt")
    assert run.steps.tolist() == [7]
    assert_norms(run, model.named_parameters())


def test_parts_saved_side_by_side_are_one_model(tmp_path):
    parts = nn.ModuleDict({"encoder": nn.Linear(3, 4), "decoder": nn.Linear(4, 5)})
    contents = {"opt": stepped(parts).state_dict(), "loss": torch.tensor(2.0)}
    contents |= {name: part.state_dict() for name, part in parts.items()}
    torch.save(contents | {"ema": copy.deepcopy(parts).state_dict()}, tmp_path / "parts.pt")
    assert_norms(scan_checkpoints(tmp_path / "parts.pt"), parts.named_parameters())


def test_distributed_checkpoint_of_one_process(tmp_path):
    model = gpt()
    state = {"optimizer": stepped(model).state_dict(), "model": model.state_dict(), "step": 30}
    dcp.save(state, checkpoint_id=tmp_path)
    run = scan_checkpoints(tmp_path)
    assert run.steps.tolist() == [30]
    assert_norms(run, model.named_parameters())


def test_distributed_checkpoint_of_two_ranks(tmp_path):
    script = Path(__file__).with_name("save_on_two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, rank]) for rank in "01"]
    assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    run = scan_checkpoints([tmp_path / "sharded", tmp_path / "whole.pt"])
    assert_norms(run, torch.load(tmp_path / "whole.pt"))
    assert run.table("distance").at(1)[MODEL] == 0


@pytest.mark.parametrize("rslora", [False, True])
def test_peft_adapter(tmp_path, rslora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4,
        lora_alpha=12,
        target_modules=["q_proj", "down_proj", "embed_tokens"],
        rank_pattern={"down_proj": 2},
        alpha_pattern={"layers.1.self_attn.q_proj": 5},
        use_rslora=rslora,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(llama(), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    run = scan_checkpoints(tmp_path)
    assert_norms(run, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    added = {
        name: norm(module.get_delta_weight("default"))
        for name, module in model.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    measured = run.table("adapter_norm").at(0)
    by_module = {n.partition(".lora_")[0]: value for n, value in measured.items() if "lora_" in n}
    assert by_module == pytest.approx(added, rel=1e-6)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_float_types(tmp_path, save, dtype):
    weights = {n: p.detach().to(getattr(torch, dtype)) for n, p in gpt().named_parameters()}
    save(weights, tmp_path / "weights.ckpt")
    run = scan_checkpoints(tmp_path)
    assert_norms(run, weights)
    assert run.layout.sites["wte.weight"].dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "name", "grid", "block"),
    [
        (torch.float8_e4m3fn, "weight_scale", (), (192, 200)),
        (torch.float8_e4m3fn, "weight_scale_inv", (2, 2), (128, 128)),
        (torch.int8, "weight_scale", (192, 1), (1, 200)),
        (torch.int8, "weight_scale", (192, 4), (1, 50)),
        (torch.int8, "SCB", (192,), (1, 200)),
    ],
)
def test_eight_bit_weights_are_scaled(tmp_path, dtype, name, grid, block):
    torch.manual_seed(0)
    values, scales = (20 * torch.randn(192, 200)).to(dtype), torch.rand(grid)
    tensors = {"fc.weight": values, f"fc.{name}": scales, "fc.input_scale": torch.tensor(3.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    spread = torch.kron(scales.reshape(*grid, *[1] * (2 - len(grid))), torch.ones(block))
    expected = values.double() * spread[:192, :200] / (127 if name == "SCB" else 1)
    assert_norms(scan_checkpoints(tmp_path), {"fc.weight": expected})


def test_extreme_and_nonfinite_values(tmp_path):
    weights = {"a.weight": torch.full((300,), 1e20), "b.weight": torch.full((300,), 1e-30)}
    save_file(weights, tmp_path / "extreme.safetensors")
    assert_norms(scan_checkpoints(tmp_path / "extreme.safetensors"), weights)
    weights["a.weight"][[0, -1]] = torch.tensor([math.inf, math.nan])
    save_file(weights, tmp_path / "broken.safetensors")
    norms = scan_checkpoints(tmp_path / "broken.safetensors").table("param_norm").at(0)
    assert math.isnan(norms["a.weight"])
    assert norms["b.weight"] > 0


def test_embedding_rows_without_the_padding_row(tmp_path):
    model = llama(pad_token_id=3)
    model.save_pretrained(tmp_path)
    rows = np.delete(model.model.embed_tokens.weight.detach().double().norm(dim=1).numpy(), 3)
    run = scan_checkpoints(tmp_path)
    for metric, expected in (("row_norm_min", rows.min()), ("row_norm_median", np.median(rows))):
        assert run.table(metric).at(0) == pytest.approx({"model.embed_tokens.weight": expected})


def test_names_with_spaces_accents_and_capitals(tmp_path):
    model, folder = llama(), tmp_path / "Mon Modèle [v2] é"
    for step in (20, 100):
        model.save_pretrained(folder / f"CHECKPOINT-{step}")
        for file in list((folder / f"CHECKPOINT-{step}").iterdir()):
            file.rename(file.with_name(file.name.upper()))
    (folder / "._checkpoint.pt").write_bytes(b"a macOS companion")
    config = folder / "CHECKPOINT-20" / "CONFIG.JSON"
    config.write_text(json.dumps(json.loads(config.read_text())), encoding="utf-8-sig")
    run = scan_checkpoints(str(folder))
    assert (run.steps.tolist(), run.info.name, run.info.model) == ([20, 100], folder.name, "llama")
    assert_norms(run, model.named_parameters())


@given(st.data(), st.lists(st.integers(1, 12), max_size=3), st.booleans())
def test_any_view_reads_back_as_torch_loads_it(tmp_path_factory, data, shape, zipped):
    from normprobe.checkpoints.formats import read_entries

    view = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
    view = view.permute(data.draw(st.permutations(range(len(shape)))))
    for axis, size in enumerate(view.shape):
        start, step = data.draw(st.integers(0, size - 1)), data.draw(st.integers(1, 3))
        view = view[(slice(None),) * axis + (slice(start, None, step),)]
    path = tmp_path_factory.mktemp("view") / "view.pt"
    torch.save(
        {"other": torch.ones(3).half(), "view": view}, path, _use_new_zipfile_serialization=zipped
    )
    tensor = read_entries(path)["view",]
    read = torch.cat([tensor.rows(*rows) for rows in stored.slabs(tensor.shape)])
    assert torch.equal(read.reshape(view.shape), view)
