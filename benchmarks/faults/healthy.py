"""Recipes that train well, and so must raise no warning. Each returns False if it cannot apply."""

import math
import random
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import nn

from benchmarks.faults.models import AUTO, Family, Task, batch_loss
from benchmarks.faults.training import Training
from normprobe.checkpoints.text import read_text

STEPS = 80
Recipe = Callable[[Training], bool | None]
RECIPES: dict[str, Recipe] = {}

PRETRAINED: dict[str, dict[str, Task]] = {
    "calibration": {
        "distilbert/distilgpt2": "causal",
        "google-t5/t5-small": "seq2seq",
        "distilbert/distilbert-base-uncased": "masked",
    },
    "revision": {
        "EleutherAI/pythia-70m": "causal",
        "google/flan-t5-small": "seq2seq",
        "sentence-transformers/all-MiniLM-L6-v2": "classes",
    },
    "held-out": {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "causal",
        "FacebookAI/roberta-base": "masked",
        "intfloat/e5-small-v2": "classes",
    },
}


def recipe(change: Recipe) -> Recipe:
    RECIPES[change.__name__] = change
    return change


@recipe
def warm_up_and_cosine(t: Training) -> None:
    t.steps = 410
    t.schedule = lambda step: min(step / 100, 0.5 + 0.5 * math.cos(math.pi * step / t.steps))


@recipe
def no_warm_up_or_clipping(t: Training) -> None:
    t.schedule, t.clip = lambda step: 1, None


@recipe
def few_steps(t: Training) -> None:
    t.steps = t.random.randrange(5, 15)


@recipe
def restarts(t: Training) -> None:
    t.steps = 130
    t.schedule = lambda step: (1 - step % 60 / 60) ** 3


@recipe
def sgd(t: Training) -> None:
    t.optimizer, t.rate = partial(torch.optim.SGD, momentum=0.9), 20 * t.rate


@recipe
def bf16_autocast(t: Training) -> bool:
    t.precision = torch.bfloat16
    return True


@recipe
def fp16_with_scaler(t: Training) -> None:
    t.precision, t.steps = torch.float16, 40


@recipe
def lora(t: Training) -> bool:
    import peft

    if t.family.name == "torch":
        return False
    kinds = (nn.Linear, transformers.pytorch_utils.Conv1D)
    targets = [
        f"{t.family.blocks}.{name}"
        for name, module in t.blocks.named_modules()
        if isinstance(module, kinds)
    ]
    config = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=t.family.name == "gpt2")
    peft.inject_adapter_in_model(config, t.model)
    return True


@recipe
def zero_gates(t: Training) -> bool:
    """A learned gate on each feed-forward branch: 0 as in ReZero, or 1e-6 as in LayerScale."""
    start = t.random.choice([0.0, 1e-6])
    for block in t.blocks:
        branch = block.get_submodule(t.family.ffn_out or "mlp")
        branch.register_parameter("opening", nn.Parameter(torch.tensor([start])))
        branch.register_forward_hook(lambda module, _inputs, out: module.opening * out)
    return True


@recipe
def zero_projections(t: Training) -> bool:
    if t.family.ffn_out is None or t.family.name in ("olmo2", "gemma2"):
        return False  # A norm straight after a zero projection divides by its eps.
    for block in t.blocks:
        nn.init.zeros_(block.get_submodule(t.family.ffn_out).weight)
    return True


@recipe
def gradual_unfreezing(t: Training) -> None:
    t.groups = [{"params": list(t.model.parameters())}]

    def thaw() -> None:
        for index, block in enumerate(reversed(t.blocks)):
            block.requires_grad_(t.step >= 15 * index)

    t.before_forward = thaw


@recipe
def classifier_near_zero_loss(t: Training) -> bool:
    if t.family.task not in ("causal", "masked") or t.family.name in ("torch", "olmoe"):
        return False  # These have no classifier of sequences.
    t.model, t.steps = t.family.build("classes"), 210
    t.loss = lambda: batch_loss(t.model, "classes")
    return True


@recipe
def checkpoint_series(t: Training) -> None:
    t.checkpoints = lambda states: None


def fine_tuning(source: str, task: Task, seed: int) -> Training:
    torch.manual_seed(seed)
    model = getattr(transformers, AUTO[task]).from_pretrained(source, dtype=torch.float32).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor(tokenizer(read_text(None)[:40_000]).input_ids)
    loss = partial(batch_loss, model, task, tokens, tokenizer.mask_token_id, size=4)
    return Training(Family(source, task, "", None), model, random.Random(seed), 8, 5e-5, loss)
