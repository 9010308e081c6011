"""Faults. Each alters a training and returns what must be found, or None where it cannot apply.

Blocks, steps and strengths are drawn from the training's own seed.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.faults.models import DEPTH
from benchmarks.faults.training import Training

STEPS = 70
_QUERY_KEY = re.compile(
    r"(\b(q|k|query|key|[qk]_proj|[qk]_lin|c_attn|query_key_value)\.|in_proj_)weight"
)


@dataclass(frozen=True)
class Expected:
    """`steps` is the first and last right answer: one step, unless the fault creeps in."""

    id: str
    block: int | None
    steps: tuple[int, int]
    #: Words that the message must hold.
    says: str = ""
    severity: str = "warning"


Fault = Callable[[Training], Expected | None]
FAULTS: dict[str, Fault] = {}


def fault(plant: Fault) -> Fault:
    FAULTS[plant.__name__] = plant
    return plant


def _draw(t: Training) -> tuple[int, int]:
    """A block and a step."""
    return t.random.randrange(DEPTH), t.random.randrange(33, 56)


def _between(t: Training, low: float, high: float) -> float:
    return low * (high / low) ** t.random.random()


def _alter_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_module: nn.Module, _inputs: object, out: Tensor | tuple) -> Tensor | tuple:
        return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    module.register_forward_hook(hook)


def _scale_gradient(module: nn.Module, factor: Callable[[], float]) -> None:
    def change(out: Tensor) -> Tensor:
        out.register_hook(lambda gradient: gradient * factor())
        return out.clone()

    _alter_output(module, change)


def _matrix(t: Training, block: int) -> nn.Parameter:
    return t.random.choice([p for p in t.blocks[block].parameters() if p.ndim > 1])


def _ffn(t: Training, block: int) -> nn.Module:
    return t.blocks[block].get_submodule(t.family.ffn_out or "mlp")


@fault
def nan_forward(t: Training) -> Expected:
    block, step = _draw(t)
    _alter_output(_ffn(t, block), lambda out: out * (math.nan if t.step == step else 1))
    t.steps = step + 5
    return Expected("nonfinite", block, (step, step), "forward", "error")


@fault
def nan_backward(t: Training) -> Expected:
    block, step = _draw(t)
    _scale_gradient(_ffn(t, block), lambda: math.inf if t.step == step else 1)
    t.steps = step + 5
    return Expected("nonfinite", block, (step, step), "backward", "error")


@fault
def nan_weights(t: Training) -> Expected:
    block, step = _draw(t)
    weight = _matrix(t, block)
    t.before_forward = lambda: t.step == step and weight[..., 0, 0].fill_(math.nan)
    t.steps = step + 5
    return Expected("nonfinite", block, (step, step), "weights", "error")


@fault
def spike_in_backward(t: Training) -> Expected:
    (block, step), size = _draw(t), _between(t, 50, 1000)
    _scale_gradient(t.blocks[block], lambda: size if t.step == step else 1)
    return Expected("spike", block, (step, step))


@fault
def spike_in_one_block(t: Training) -> Expected:
    (block, step), size = _draw(t), _between(t, 50, 1000)
    for parameter in t.blocks[block].parameters():
        parameter.register_hook(lambda gradient: gradient * (size if t.step == step else 1))
    return Expected("spike", block, (step, step))


@fault
def spike_in_loss(t: Training) -> Expected:
    (_, step), size, loss = _draw(t), _between(t, 50, 1000), t.loss
    t.loss = lambda: loss() * (size if t.step == step else 1)
    return Expected("spike", None, (step, step))


@fault
def spike_in_update(t: Training) -> Expected:
    (block, step), size = _draw(t), _between(t, 50, 300)
    _own_group(t, block, lambda at: t.schedule(at) * (size if at == step else 1))
    return Expected("spike", block, (step, step))


def _own_group(t: Training, block: int, schedule: Callable[[int], float] | None) -> None:
    inside = list(t.blocks[block].parameters())
    t.groups = [{"params": [p for p in t.model.parameters() if all(p is not q for q in inside)]}]
    if schedule is not None:
        t.groups.append({"params": inside, "schedule": schedule})


@fault
def detached_stream(t: Training) -> Expected:
    block, t.steps = t.random.randrange(DEPTH - 1), t.random.randrange(5, 30)
    _alter_output(t.blocks[block], Tensor.detach)
    return Expected("disconnected", block, (0, 0))


@fault
def branch_detached_midway(t: Training) -> Expected:
    block, step = _draw(t)
    _alter_output(_ffn(t, block), lambda out: out.detach() if t.step >= step else out)
    return Expected("disconnected", block, (step, step))


@fault
def left_out_of_optimizer(t: Training) -> Expected:
    block, t.steps = t.random.randrange(DEPTH), t.random.randrange(5, 30)
    _own_group(t, block, None)
    return Expected("not-updating", block, (0, 0), "optimizer")


@fault
def group_with_zero_rate(t: Training) -> Expected:
    block, t.steps = t.random.randrange(DEPTH), t.random.randrange(5, 30)
    _own_group(t, block, lambda step: 0)
    return Expected("not-updating", block, (0, 0))


@fault
def pure_bf16(t: Training) -> Expected | None:
    if t.family.name.startswith("gemma"):
        return None  # Its gains are stored as an offset from 1, where bf16 is fine.
    t.model.bfloat16()
    t.rate, t.steps = min(t.rate, 1e-3), 25
    return Expected("not-updating", None, (0, 0), "half precision")


@fault
def large_head(t: Training) -> Expected:
    head = [module for module in t.model.modules() if isinstance(module, nn.Linear)][-1]
    # T5 divides its logits by √width, so a unit-variance head is right for it.
    nn.init.normal_(head.weight, std=8 if "t5" in t.family.name else 1)
    t.steps = 5
    return Expected("bad-init", None, (0, 0), "logits")


@fault
def odd_tensor(t: Training) -> Expected:
    block, size, t.steps = t.random.randrange(DEPTH), _between(t, 10, 1000), 5
    _matrix(t, block).data *= t.random.choice([size, size, 1 / size, 0])
    return Expected("bad-init", block, (0, 0))


def _outlier(t: Training, size: float) -> int:
    """One channel of the first token, from a random block on."""
    block = t.random.randrange(DEPTH)

    def change(out: Tensor) -> Tensor:
        out = out.clone()
        out[(0,) * out.ndim] += size
        return out

    inside = t.blocks[block] if t.family.bounded_stream else _ffn(t, block)
    _alter_output(inside, change)
    t.steps = 5
    return block


@fault
def near_fp16_limit(t: Training) -> Expected:
    t.precision = torch.float16
    block = _outlier(t, _between(t, 20_000, 60_000))
    t.steps = 15
    return Expected("fp16-headroom", block, (0, 0))


@fault
def massive_activation(t: Training) -> Expected:
    block = _outlier(t, _between(t, 3_000, 10_000))
    return Expected("massive-activations", block, (0, 0), severity="note")


@fault
def drifting_queries_and_keys(t: Training) -> Expected | None:
    if t.family.qk_norm:
        return None
    block = t.random.randrange(DEPTH)
    weights = [p for name, p in t.blocks[block].named_parameters() if _QUERY_KEY.search(name)]
    # Half of the runs end before the second measurement of the logits, at step 200.
    t.steps = t.random.choice([STEPS, 205])
    drift = _between(t, 100, 300) ** (1 / t.steps)
    t.after_update = lambda: [weight.mul_(drift) for weight in weights]
    return Expected("attention-logit-growth", block, (1, t.steps))


@fault
def growing_branch(t: Training) -> Expected | None:
    if t.family.bounded_stream:
        return None
    block, step = _draw(t)
    t.steps, size = step + 40, _between(t, 1e3, 1e4)
    _alter_output(_ffn(t, block), lambda out: out * size ** (max(t.step - step, 0) / 40))
    return Expected("activation-growth", block, (step, t.steps))


@fault
def negative_decay(t: Training) -> Expected:
    block, step = _draw(t)
    t.steps, weight, drift = step + 60, _matrix(t, block), _between(t, 10, 100) ** (1 / 60)
    t.after_update = lambda: t.step >= step and weight.mul_(drift)
    return Expected("runaway-norm", block, (step, t.steps))


@fault
def dead_token(t: Training) -> Expected | None:
    if t.family.task == "images":
        return None
    table = next(module for module in t.model.modules() if isinstance(module, nn.Embedding))
    table.weight.data[ord(t.random.choice(" et"))] *= t.random.choice([0, 1e-8, 1e-4])
    t.steps = 5
    return Expected("dead-rows", None, (0, 0))


@fault
def idle_expert(t: Training) -> Expected | None:
    if t.family.ffn_out is not None:
        return None
    block, t.steps = t.random.randrange(DEPTH), 30
    t.blocks[block].mlp.gate.register_forward_hook(
        lambda _module, _inputs, out: (*out[:2], out[2].clamp(min=1))
    )
    return Expected("dead-rows", block, (0, 0))


@fault
def repeated_checkpoint(t: Training) -> Expected:
    index = t.random.randrange(1, 7)
    t.checkpoints = lambda states: states[index].update(states[index - 1])
    return Expected("broken-series", None, (10 * index, 10 * index), "identical")


@fault
def misplaced_checkpoint(t: Training) -> Expected:
    index = t.random.randrange(1, 4)
    t.checkpoints = lambda states: states[index].update(states[-1])
    return Expected("broken-series", None, (10 * index, 10 * index), "out of place")


def _tilt(t: Training, id: str, ratio: float) -> Expected:
    step = t.random.choice([0, _draw(t)[1]])
    for block in t.blocks[:-1]:
        _scale_gradient(block, lambda: ratio ** (1 / (DEPTH - 1)) if t.step >= step else 1)
    t.steps = step + 25
    return Expected(id, None, (step, step))


@fault
def shrinking_gradient(t: Training) -> Expected:
    return _tilt(t, "vanishing-gradients", _between(t, 1e-5, 1e-3))


@fault
def swelling_gradient(t: Training) -> Expected:
    return _tilt(t, "exploding-gradients", _between(t, 1e3, 1e5))
