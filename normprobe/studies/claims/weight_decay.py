"""For a weight whose scale a norm cancels, decay sets the effective learning rate."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import along, guide, pick
from normprobe.studies.readings import ending
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_STEPS = 3000
_BATCH = 16
# Rate η and decay λ. The first two have the same product.
_DECAYED = {"η 1, λ 0.001": (1.0, 1e-3), "η 0.1, λ 0.01": (0.1, 1e-2), "η 1, λ 0.01": (1.0, 1e-2)}
_FREE = "η 1, no decay"


def _measure(rate: float, decay: float, trial: Trial) -> Readings:
    width, generator = trial.scale.width(64), trial.generator()
    layer = nn.utils.skip_init(nn.Linear, width, width, bias=False)
    nn.init.normal_(layer.weight, std=width**-0.5, generator=generator)
    model = nn.Sequential(layer, nn.LayerNorm(width, elementwise_affine=False)).to(trial.device)

    def next_loss() -> Tensor:
        x, target = torch.randn(2, _BATCH, width, generator=generator).to(trial.device)
        loss: Tensor = (model(x) - target).square().sum(-1).mean() / 2
        return loss

    run = trial.train_on(model, next_loss, Recipe(_STEPS, rate, 0, decay, "SGD"))
    steps, turn = run.table("update_ratio").series("0.weight")
    gradient, size = (
        run.table(metric, ["0.weight"], steps).values[:, 0]
        for metric in ("grad_norm", "param_norm")
    )
    return {"step": steps, "turn": turn, "gradient over weight": gradient / size}


def _worst_miss(name: str, theory: Callable[[float, float], float], data: Data) -> Floats:
    ratios = [ending(data[arm][name]) / theory(*pair) for arm, pair in _DECAYED.items()]
    worst: Floats = np.abs(np.array(ratios) - 1).max(0)
    return worst


def _turn(rate: float, decay: float) -> float:
    return math.sqrt(2 * rate * decay)


def _slowing(data: Data) -> Floats:
    turn = data[_FREE]["turn"]
    return ending(turn) / turn[:, 0]


def _charts(data: Data) -> list[Chart]:
    steps = data[_FREE]["step"]
    levels = sorted({_turn(*pair) for pair in _DECAYED.values()})
    panel = along(
        "Effective learning rate",
        pick(data, "turn"),
        Axis("update / weight norm", "log"),
        Axis("step", "log-count"),
        steps,
        guides=[guide("√(2ηλ)", steps[0, [0, -1]], [level] * 2) for level in levels],
    )
    caption = "η is the learning rate and λ the decay. The first two have the same product ηλ."
    title = "How far a step turns a weight that a norm follows"
    return [Chart("weight-decay", title, [panel], caption)]


STUDY = Study(
    id="weight-decay",
    claim="When a norm cancels a weight's scale, decay does not regularize it but sets its "
    "effective learning rate: each step turns it by √(2ηλ), for rate η and decay λ.",
    source="van Laarhoven 2017, arXiv:1706.05350; Defazio 2025, arXiv:2506.02285",
    arms={arm: partial(_measure, *pair) for arm, pair in (_DECAYED | {_FREE: (1.0, 0.0)}).items()},
    criteria=[
        Criterion(
            "Update over weight norm against √(2ηλ): relative error in the worst setting",
            partial(_worst_miss, "turn", _turn),
            below=0.1,
        ),
        Criterion(
            "Gradient over weight norm against √(2λ/η): the same",
            partial(
                _worst_miss, "gradient over weight", lambda lr, decay: math.sqrt(2 * decay / lr)
            ),
            below=0.1,
        ),
        Criterion(
            "Without decay: the effective rate at the end, over that of the first step",
            _slowing,
            below=0.5,
            control=True,
        ),
    ],
    measured="The effective rate settles at √(2ηλ) with a relative error of {0}, and gradient over "
    "weight at √(2λ/η) with {1}. Without decay the rate falls to {2} of its start.",
    charts=_charts,
    setting=f"One 64 × 64 matrix followed by LayerNorm, on Gaussian inputs and targets, {_STEPS:,} "
    "steps of SGD. Values are means over the last sixth of the readings.",
    differences=[
        "Most matrices of a Transformer are not scale-invariant, because the skip joins them "
        "before the norm. Those under a branch-output norm or QK-norm are.",
        "AdamW has a similar equilibrium with other constants, which is not tested here.",
    ],
)
