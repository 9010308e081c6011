"""Puts a PEFT adapter on its base model."""

import re
from dataclasses import replace
from typing import Any

import peft

from normprobe.checkpoints.adapters import ADAPTER_PREFIX
from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.models.libraries import building
from normprobe.checkpoints.models.subject import Builder, CannotRunError, Loaded, Task, mismatch
from normprobe.checkpoints.models.tasks import listed_classes
from normprobe.checkpoints.stored import whole

_HEADS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
    "FEATURE_EXTRACTION": None,
}
_LAST_LAYER = re.compile(r"(classifier(\.out_proj)?|score)\.weight")


def with_trained_head(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """The base as the adapter was trained on it: the task's class, and the head that it saved."""
    config = dict(base.config)
    if (task := adapter.adapter.get("task_type")) in _HEADS:
        config["architectures"] = listed_classes(_HEADS[task], config.get("model_type", ""))
    elif saved := (adapter.adapter.get("auto_mapping") or {}).get("base_model_class"):
        config["architectures"] = [saved]
    heads = adapter.adapter.get("modules_to_save") or []
    tensors = dict(base.tensors)
    for stored, tensor in adapter.tensors.items():
        name = stored.removeprefix(ADAPTER_PREFIX)
        if any(head in name.partition(".")[0] for head in heads) and "lora_" not in name:
            tensors[name] = tensor
        if _LAST_LAYER.fullmatch(name):
            config |= {"id2label": {n: str(n) for n in range(tensor.shape[0])}, "label2id": None}
    return replace(base, config=config, tensors=tensors)


class Adapted:
    stock = True

    def __init__(self, base: Builder, weights: Checkpoint, adapter: Checkpoint) -> None:
        self._base = base
        loaded = base.load(weights)
        with building(adapter.name):
            config = peft.PeftConfig.from_peft_type(**adapter.adapter)
            if config.is_prompt_learning:
                raise CannotRunError("Prompt-learning adapters are not run")
            # The base was built from tensors and has no name, which PEFT would warn about.
            config.base_model_name_or_path = None
            config.inference_mode = False
            self._model = peft.get_peft_model(loaded.model, config)
        self._missing = loaded.missing

    def load(self, checkpoint: Checkpoint | None) -> Loaded:
        if checkpoint is not None:
            expected = peft.get_peft_model_state_dict(self._model, save_embedding_layers=False)
            if missing := sorted(expected.keys() - checkpoint.tensors.keys()):
                raise mismatch(checkpoint, "the file lacks", missing)
            if shapes := [n for n, t in expected.items() if t.shape != checkpoint.tensors[n].shape]:
                raise mismatch(checkpoint, "they differ in the shape of", shapes)
            weights = {name: whole(tensor) for name, tensor in checkpoint.tensors.items()}
            with building(checkpoint.name):
                report = peft.set_peft_model_state_dict(self._model, weights)
            if report.unexpected_keys:
                raise mismatch(checkpoint, "the model has no", report.unexpected_keys)
        return Loaded(self._model, self._missing)

    def task(self, model: Any) -> Task:
        return self._base.task(model.get_base_model())
