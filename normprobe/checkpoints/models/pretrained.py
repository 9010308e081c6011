"""Builds a transformers model from its config.json, and fills it from normprobe's own reader.

transformers never opens a weights file here, so every format loads and no pickle is run. It
still renames and merges tensors, since their names on disk need not be their names in the model.
"""

import re
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from normprobe.checkpoints import hub
from normprobe.checkpoints.checkpoint import Checkpoint, files_in, is_buffer, read_json
from normprobe.checkpoints.models.inputs import Materials
from normprobe.checkpoints.models.libraries import building
from normprobe.checkpoints.models.subject import CannotRunError, Loaded, Task, mismatch
from normprobe.checkpoints.models.tasks import choose_task, listed_classes, reads_text
from normprobe.checkpoints.models.tokenizers import own_tokenizer
from normprobe.checkpoints.stored import whole
from normprobe.errors import NormProbeError

# For a config that names no class, in order of preference.
_HEADS = (
    *("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    *("IMAGE_CLASSIFICATION", "CTC", None),
)
_REMOTE_HEADS = ("AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM")
# The reader has already applied the scales, and an implementation may name code on the hub.
_DROPPED = re.compile(r"quantization_config|_?(attn|experts)_implementation.*")
_IN_A_BLOCK = re.compile(r"\.\d+\.")


class Pretrained:
    stock = True

    def __init__(self, origin: Checkpoint, materials: Materials, trust_remote_code: bool) -> None:
        self._origin, self._materials, self._trust = origin, materials, trust_remote_code
        self._where, self._revision = origin.hub or (str(origin.folder), None)
        known = origin.config.get("model_type") in transformers.CONFIG_MAPPING
        code = origin.config.get("auto_map") or {}
        self._remote: dict[str, str] = code if trust_remote_code or not known else {}
        if self._remote and not trust_remote_code:
            raise NormProbeError(
                f"{origin.name} needs its own Python code to be built. If you trust that code, "
                "pass --trust-remote-code. --weights-only runs none."
            )
        if not known and not self._remote:
            raise CannotRunError(
                f"transformers {transformers.__version__} has no model of type "
                f"{origin.config.get('model_type')!r}"
            )
        with building(origin.name):
            self._config = self._read_config()
            self._classes = self._model_classes()

    def count_parameters(self) -> int:
        with building(self._origin.name), torch.device("meta"):
            return sum(p.numel() for p in self._classes[0](self._config).parameters())

    def load(self, checkpoint: Checkpoint | None) -> Loaded:
        if checkpoint is None:
            with building(self._origin.name):
                return Loaded(self._classes[0]._from_config(self._config, dtype=torch.float32))
        for model_class in self._classes:
            model, report = self._fill(model_class, checkpoint)
            if not report["missing_keys"]:
                break
        self._classes = [model_class]
        if shapes := sorted(report["mismatched_keys"]):
            names = [f"{name} ({list(a)} against {list(b)})" for name, a, b in shapes]
            raise mismatch(checkpoint, "they differ in the shape of", names)
        missing, parameters = sorted(report["missing_keys"]), dict(model.named_parameters())
        if vital := [n for n in missing if _IN_A_BLOCK.search(n) or n not in parameters]:
            raise mismatch(checkpoint, "the file lacks", vital)
        tensors = checkpoint.tensors
        spare = [
            name
            for name in sorted(report["unexpected_keys"])
            if not (name in tensors and is_buffer(name, tensors[name]))
        ]
        lists = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, nn.ModuleList))
        lists += tuple(name.removeprefix(f"{model.base_model_prefix}.") for name in lists)
        if vital := [name for name in spare if name.startswith(lists)]:
            raise mismatch(checkpoint, "the model has no", vital)
        note = f"{type(model).__name__} does not use {len(spare):,} of the file's tensors, such as"
        return Loaded(model, missing, [f"{note} {spare[0]}."] if spare else [])

    def task(self, model: Any) -> Task:
        materials = self._materials
        if not reads_text(model) or model.main_input_name != "input_ids":
            materials = replace(materials, preprocessor=self._preprocessor())
        if reads_text(model) and materials.corpus.tokenizer is None:
            materials.corpus.tokenizer = own_tokenizer(self._origin, self._trust)
        with building(self._origin.name):
            return choose_task(model, materials)

    def _read_config(self) -> Any:
        settings = _cleaned(self._origin.config)
        if "AutoConfig" in self._remote:
            return self._remote_class("AutoConfig").from_dict(settings)
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)

    def _model_classes(self) -> list[Any]:
        """The class that saved the weights or, where the config does not say, likely ones."""
        saved = self._origin.config.get("architectures") or []
        if offered := [key for key in self._remote if key.startswith("AutoModel")]:
            named = [key for key in offered if self._remote[key].rpartition(".")[2] in saved]
            usual = [key for key in _REMOTE_HEADS if key in offered]
            return [self._remote_class((named or usual or offered)[0])]
        names = [name for name in saved if hasattr(transformers, name)][:1] or [
            name for head in _HEADS for name in listed_classes(head, self._config.model_type)[:1]
        ]
        classes = [getattr(transformers, name) for name in dict.fromkeys(names)]
        if not classes or not issubclass(classes[0], transformers.PreTrainedModel):
            raise CannotRunError(f"transformers has no model class for {self._origin.name}")
        return classes

    def _remote_class(self, key: str) -> Any:
        return get_class_from_dynamic_module(
            self._remote[key], self._where, revision=self._revision
        )

    def _fill(self, model_class: Any, checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]]:
        weights = {name: whole(tensor) for name, tensor in checkpoint.tensors.items()}
        for name, tensor in weights.items():
            weights[name] = tensor.float() if tensor.is_floating_point() else tensor
        with building(checkpoint.name):
            model, report = model_class.from_pretrained(
                None,
                config=self._config,
                state_dict=weights,
                dtype=torch.float32,
                use_kernels=False,
                output_loading_info=True,
                # So that they are listed, and refused by name.
                ignore_mismatched_sizes=True,
            )
        return model, report

    def _preprocessor(self) -> dict[str, Any]:
        origin, name = self._origin, "preprocessor_config.json"
        path = (
            hub.fetch_file(*origin.hub, name) if origin.hub else files_in(origin.folder).get(name)
        )
        return read_json(path)


def _cleaned(setting: Any) -> Any:
    """config.json as a config class takes it."""
    if isinstance(setting, list):
        return [_cleaned(item) for item in setting]
    if not isinstance(setting, dict):
        return setting
    if setting.keys() == {"__float__"}:
        return float(setting["__float__"])
    return {k: _cleaned(value) for k, value in setting.items() if not _DROPPED.fullmatch(str(k))}
