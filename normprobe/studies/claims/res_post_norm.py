"""Swin V2's block bounds the stream's amplitude and the attention logits."""

import math
from dataclasses import replace
from functools import partial

from torch import nn

from normprobe.record import Run
from normprobe.reference import VARIANTS
from normprobe.reference.slots import layer_norm
from normprobe.report.chart import Axis, Chart, Mark
from normprobe.studies.panels import along, pick
from normprobe.studies.readings import by_block, last_over_first, over_steps
from normprobe.studies.study import Criterion, Data, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_FACTORS = (1, 10, 100)
_CAP = 100
_RECIPE = Recipe(steps=200, lr=1e-2, warm_up=50)
_OURS = "res-post-norm"


def _inflated(name: str, factor: float, trial: Trial) -> Run:
    """Stands for weights that have grown in training, and for gains that have left 0."""
    variant = replace(VARIANTS[name], gain=lambda place, matrix: factor)
    model = trial.model(replace(variant, out_norm=layer_norm) if name == _OURS else variant)
    for path, parameter in model.named_parameters():
        if path.endswith("log_scale"):
            nn.init.constant_(parameter, math.log(10 * factor))
    return trial.snapshot(model)


def _measure(name: str, trial: Trial) -> Readings:
    trained = trial.train(trial.model(name, 6), _RECIPE)
    runs = [_inflated(name, factor, trial) for factor in _FACTORS]
    return {
        "factor": _FACTORS,
        "stream": [by_block(run, "act_rms")[-1] for run in runs],
        "logit": [by_block(run, "attn_logit_max", "attention.branch").max() for run in runs],
        "trained": over_steps(trained, "act_max")[-1],
    }


def _charts(data: Data) -> list[Chart]:
    factor, factors = Axis("factor on the weights", "log"), data[_OURS]["factor"]
    logit, cap = Axis("largest attention logit", "log"), [Mark("cosine attention's cap", y=_CAP)]
    panels = [
        along("Stream", pick(data, "stream"), Axis("last block's RMS", "log"), factor, factors),
        along("Attention", pick(data, "logit"), logit, factor, factors, marks=cap),
        along("After training", pick(data, "trained"), Axis("largest activation", "log")),
    ]
    return [Chart("res-post-norm", "Amplitudes as the weights grow", panels)]


STUDY = Study(
    id="res-post-norm",
    claim="Normalizing each branch's output keeps the stream's amplitude mild, and cosine "
    "attention bounds the logits.",
    source="Liu et al. 2021, arXiv:2111.09883",
    arms={_OURS: partial(_measure, _OURS), "Pre-LN": partial(_measure, "pre-ln")},
    criteria=[
        Criterion(
            "res-post-norm: growth of the stream when weights are multiplied by 100",
            lambda data: last_over_first(data[_OURS]["stream"]),
            below=1.5,
        ),
        Criterion(
            "res-post-norm: largest attention logit at any factor",
            lambda data: data[_OURS]["logit"].max(-1),
            below=_CAP + 0.01,
        ),
        Criterion(
            "After training: Pre-LN's largest activation over res-post-norm's",
            lambda data: data["Pre-LN"]["trained"].max(-1) / data[_OURS]["trained"].max(-1),
            above=2,
        ),
        Criterion(
            "Pre-LN: growth of the stream when weights are multiplied by 100",
            lambda data: last_over_first(data["Pre-LN"]["stream"]),
            above=30,
            control=True,
        ),
        Criterion(
            "Pre-LN: largest attention logit at any factor",
            lambda data: data["Pre-LN"]["logit"].max(-1),
            above=1000,
            control=True,
        ),
    ],
    measured="With weights 100 times as large, the stream grows {0}× (Pre-LN: {3}×) and attention "
    "logits reach {1} (Pre-LN: {4}). After training, Pre-LN's largest activation is {2}× as large.",
    charts=_charts,
    setting="Decoder-only, width 64, Xavier init. Inflated: 12 blocks at initialization, with "
    "every block matrix and the cosine's scale multiplied by up to 100, and norm gains of 1. "
    f"Trained: 6 blocks, {_RECIPE}.",
    differences=[
        "The paper shows trained vision models of up to 658M parameters, whose amplitudes differ "
        "by 10,000× between layers. That is out of reach on a CPU, so weights are inflated.",
        "There is no relative position bias, and no extra norm every 6 blocks.",
    ],
)
