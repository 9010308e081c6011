"""One checkpoint: its tensors, still on disk, and what lies beside them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from normprobe.checkpoints.contents import STEP_KEYS, find_count, pick_weights
from normprobe.checkpoints.formats import DISTRIBUTED_INDEX, naming_faults, read_entries, shard_path
from normprobe.checkpoints.quantized import Scaled, dequantize
from normprobe.checkpoints.stored import Entries, NoWeightsError, Stored
from normprobe.errors import NormProbeError

#: The files that stand for a whole model folder, in order of preference.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)(?P<suffix>\.\w+)", re.I)
# A state dict does not mark its buffers, so the common ones are known by name.
_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|(original_)?inv_freq|masked_bias|version|_float_tensor|tril|pe"
    r"|(causal_|attn_|attention_)?mask|freqs(_cis|_cos|_sin)?|(cos|sin)_cached|final_logits_bias"
    r"|relative_coords_table|_extra_state|weight_format)$"
)
# Trainer puts these folders inside checkpoint-N, which holds the step and the config.
_INNER_FOLDER = re.compile(r"pytorch_model_fsdp_\d+|global_step\d+", re.I)


@dataclass
class Checkpoint:
    #: The path or hub id, as it is shown.
    name: str
    #: Where its config, tokenizer and Trainer state are, if it has any.
    folder: Path
    #: Weights and buffers. A tied tensor is here under each of its names.
    tensors: dict[str, Stored]
    step: int | None = None
    epoch: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    adapter: dict[str, Any] = field(default_factory=dict)
    #: By metric, the step and the value that the Trainer logged last.
    logged: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: The repository and the revision, if it came from the hub.
    hub: tuple[str, str | None] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def weights(self) -> dict[str, Stored]:
        return {name: t for name, t in self.tensors.items() if not is_buffer(name, t)}


def open_checkpoint(path: Path) -> Checkpoint:
    """Open one weights file, or the index of several."""
    entries = _read_parts(path)
    folder = path.parent.parent if _INNER_FOLDER.fullmatch(path.parent.name) else path.parent
    beside = files_in(folder)
    stands_for_folder = path.name.lower() in (*MODEL_FILES, DISTRIBUTED_INDEX)
    # A trainer_state.json beside `step-10.pt` and `step-20.pt` describes neither.
    state = read_json(beside.get("trainer_state.json")) if stands_for_folder else {}
    config = read_json(beside.get("config.json"))
    tensors, notes = pick_weights(entries, path)
    _require_values(tensors, path)
    stored_step = state.get("global_step")
    checkpoint = Checkpoint(
        name=str(folder if stands_for_folder else path),
        folder=folder,
        tensors=dequantize(tensors, config, path),
        step=stored_step if isinstance(stored_step, int) else find_count(entries, STEP_KEYS),
        epoch=find_count(entries, ["epoch"]),
        config=config,
        adapter=read_json(beside.get("adapter_config.json")) if _is_adapter(path) else {},
        logged=_last_logged(state),
        notes=notes,
    )
    if not checkpoint.weights:
        raise NoWeightsError(f"{path} holds no weights: none of its tensors is floating-point.")
    if any(isinstance(tensor, Scaled) for tensor in checkpoint.tensors.values()):
        notes.append("The 8-bit weights were multiplied by their stored scales.")
    return checkpoint


def is_buffer(name: str, tensor: Stored) -> bool:
    if isinstance(tensor, Scaled):
        return False
    causal_mask = name.endswith(".bias") and len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)
    return (
        not tensor.dtype.is_floating_point
        or 0 in tensor.shape
        or (causal_mask and tensor.shape[2] == tensor.shape[3])
        or bool(_BUFFER.search(name))
    )


def files_in(folder: Path) -> dict[str, Path]:
    """A folder's files and subfolders by lower-case name, without macOS's `._` companions."""
    with naming_faults(folder):
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("._"))
    return {path.name.lower(): path for path in paths}


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with naming_faults(path):
        return dict(json.loads(path.read_bytes()).items())


def _last_logged(state: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Each checkpoint repeats the whole log, so keeping it would take quadratic memory."""
    return {
        metric: (entry["step"], entry[key])
        for entry in state.get("log_history") or []
        for metric, key in (("loss", "loss"), ("lr", "learning_rate"))
        if _is_number(entry, key) and _is_number(entry, "step")
    }


def _is_number(entry: Any, key: str) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get(key), int | float)


def _is_adapter(path: Path) -> bool:
    return path.name.lower().startswith("adapter_model")


def _read_parts(path: Path) -> Entries:
    if path.name.lower().endswith(".index.json"):
        return _read_indexed(path)
    if not (shard := SHARD.fullmatch(path.name)) or path.suffix.lower() == ".gguf":
        return read_entries(path)
    stem, count, suffix = shard.groups()
    entries: Entries = {}
    for number in range(1, int(count) + 1):
        name = f"{stem}-{number:0{len(count)}}-of-{count}{suffix}"
        entries.update(read_entries(shard_path(path, name)))
    return entries


def _read_indexed(index: Path) -> Entries:
    with naming_faults(index):
        homes = read_json(index)["weight_map"]
        paths = {name: shard_path(index, name) for name in dict.fromkeys(homes.values())}
    shards = {name: read_entries(path) for name, path in paths.items()}
    for name, home in homes.items():
        if (name,) not in shards[home]:
            raise NormProbeError(
                f"{paths[home]} lacks {name}, which {index.name} places in it. The shards come "
                "from different saves."
            )
    return {(name,): shards[home][name,] for name, home in homes.items()}


def _require_values(tensors: dict[str, Stored], path: Path) -> None:
    """Hollow files are refused, since their norms would read as 0."""
    for name, tensor in tensors.items():
        if tensor.shape == (0,) and name.endswith(("weight", "bias")):
            raise NormProbeError(
                f"{path} holds empty placeholders in place of weights ({name}), as DeepSpeed "
                "ZeRO-3 writes them. Gather the weights with the `zero_to_fp32.py` that "
                "DeepSpeed saves beside them."
            )
        if name.endswith("flat_param") and 0 not in tensor.shape:
            raise NormProbeError(
                f"{path} holds FSDP's flattened parameters ({name}), which have lost their names. "
                "Save a full or a sharded state dict."
            )
