"""Files that cannot be read get a message naming the cause, and no file's code is run."""

import json
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.specimens import assert_norms, gpt, llama, stepped
from safetensors.torch import save_file

from normprobe import NormProbeError, scan_checkpoints
from normprobe.checkpoints.scan import scan_series
from normprobe.checkpoints.series import open_series

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVERS = {
    "safetensors": save_file,
    "zip": torch.save,
    "legacy": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
}


class MakesFolder:
    """Unpickling it leaves a folder behind, which shows that its code ran."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def refused(source, *words):
    with pytest.raises(NormProbeError) as caught:
        scan_checkpoints(source)
    for word in words:
        assert word in str(caught.value)


def weights():
    return {name: parameter.detach() for name, parameter in gpt(depth=2).named_parameters()}


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_pickled_code_is_not_run_and_does_not_block_the_weights(tmp_path, kind):
    SAVERS[kind]({"model": weights(), "hook": MakesFolder(tmp_path / "ran")}, tmp_path / "a.pt")
    assert_norms(scan_checkpoints(tmp_path / "a.pt"), weights())
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "a.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_code_in_a_distributed_checkpoint_is_not_run(tmp_path):
    folder = tmp_path / "saved"
    dcp.save({"model": weights(), "hook": MakesFolder(tmp_path / "ran")}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = MakesFolder(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_norms(scan_checkpoints(folder), weights())
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    refused(folder, ".metadata", "damaged")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("kept", [0.002, 0.03, 0.5, 0.9999])
def test_truncated(tmp_path, kind, kept):
    SAVERS[kind](weights(), path := tmp_path / "model.ckpt")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    refused(tmp_path, "model.ckpt", "truncated")


@pytest.mark.parametrize("kind", SAVERS)
def test_damage_anywhere_gives_a_run_or_a_message(tmp_path, kind):
    SAVERS[kind](weights(), path := tmp_path / "model.ckpt")
    sound, chance, messages = path.read_bytes(), random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(sound)
        damaged[chance.randrange(-1500, 2500)] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            scan_checkpoints(path)
        except NormProbeError:
            messages += 1
    assert messages > 10


def test_missing_and_mixed_shards(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="8KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    refused(tmp_path, second.name, "different saves")
    second.unlink()
    refused(tmp_path, "missing the shard", second.name)
    (tmp_path / "model.safetensors.index.json").unlink()
    refused(tmp_path, "missing the shard", second.name)


def test_an_index_stays_in_its_folder(tmp_path):
    index = {"weight_map": {"a.weight": "../elsewhere.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, "outside its folder")


def test_unfinished_distributed_checkpoint(tmp_path):
    dcp.save(weights(), checkpoint_id=tmp_path)
    shard = tmp_path / "__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-100])
    refused(tmp_path, shard.name, "truncated")
    (tmp_path / ".metadata").rename(tmp_path / ".metadata.tmp")
    refused(tmp_path, "did not finish")


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"", "is empty"),
        (b"just some text, and more of it", "not a checkpoint"),
        (pickle.dumps({"a": 1}), "plain pickle"),
    ],
)
def test_something_else_under_a_checkpoints_name(tmp_path, contents, words):
    (tmp_path / "model.safetensors").write_bytes(contents)
    refused(tmp_path, "model.safetensors", words)


def test_gguf(tmp_path):
    writer = pytest.importorskip("gguf").GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("token_embd.weight", np.ones((4, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    refused(tmp_path, "GGUF", "converted from")


def test_zero_three_placeholders(tmp_path):
    hollow = {name: torch.empty(0) for name in weights()}
    for rank in range(2):
        torch.save({"module": hollow}, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    refused(tmp_path, "ZeRO-3", "zero_to_fp32.py")


def test_empty_adapter_and_optimizer_alone(tmp_path):
    save_file({}, tmp_path / "adapter_model.safetensors")
    refused(tmp_path, "holds no weights")
    torch.save(stepped(gpt()).state_dict(), tmp_path / "adam.pt")
    refused(tmp_path / "adam.pt", "only an optimizer's")


@pytest.mark.parametrize(
    "packed",
    [
        {"fc.qweight": torch.ones(2, 8, dtype=torch.int32), "fc.scales": torch.ones(1, 8)},
        {"fc.weight": torch.ones(32, 1, dtype=torch.uint8), "fc.weight.absmax": torch.ones(1)},
        {"fc.weight": torch.ones(16, 1).bfloat16(), "fc.weight.absmax": torch.ones(1)},
        {"fc.weight": torch.ones(8, 8, dtype=torch.int8)},
        {"fc.weight": torch.ones(8, 4, dtype=torch.uint8), "fc.weight_scale": torch.ones(8, 1)},
        {"experts.down_proj_blocks": torch.ones(2, 8, 16, dtype=torch.uint8)},
    ],
    ids=["gptq", "bitsandbytes", "packed-in-bf16", "no-scale", "fp4", "mxfp4"],
)
def test_packed_weights(tmp_path, packed):
    save_file({"norm.weight": torch.ones(8), **packed}, tmp_path / "model.safetensors")
    refused(tmp_path, "packed quantized", "dequantize")


def test_tensors_without_plain_values(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        odd = {
            "quantized": torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8),
            "meta": torch.empty(4, device="meta"),
            "sparse": torch.eye(4).to_sparse(),
        }
        for kind, tensor in odd.items():
            torch.save({"a.weight": torch.ones(2), "b.weight": tensor}, tmp_path / "odd.pt")
            refused(tmp_path / "odd.pt", "b.weight", kind)


def test_parts_of_a_split_model_are_no_series(tmp_path):
    for rank in range(2):
        torch.save(weights(), tmp_path / f"consolidated.0{rank}.pth")
    refused(tmp_path, "one rank's part")


def test_names_that_collide_without_their_wrappers(tmp_path):
    torch.save({"a.weight": torch.ones(2), "_orig_mod.a.weight": torch.ones(2)}, tmp_path / "a.pt")
    refused(tmp_path, "two tensors named a.weight")


def test_a_file_that_training_saves_over(tmp_path):
    torch.save(weights(), tmp_path / "ckpt.pt")
    series = open_series([tmp_path])
    torch.save({"model": weights()}, tmp_path / "ckpt.pt")
    with pytest.raises(NormProbeError, match="changed while it was read"):
        scan_series(series, "", None)


def test_nothing_to_read(tmp_path):
    refused(tmp_path, "holds no checkpoint")
    refused(tmp_path / "absent", "does not exist")
    refused("absent.safetensors", "does not exist")
    refused("absent/config.json", "does not exist")
    refused([], "No checkpoint")
    refused("", "is empty")
    refused("https://example.org/lab/tiny", "is a URL")
