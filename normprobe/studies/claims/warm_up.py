"""Post-LN needs warm-up, and Pre-LN does not."""

from functools import partial

import numpy as np

from normprobe.record import MODEL
from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import ABOUT_GAIN, GAIN, STEP, along, typical
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_DESIGNS = ("Post-LN", "Pre-LN")
_RATES = (1e-2, 3e-3, 1e-3)
_STEPS = 300
_WARM_UP = 200
_SCHEDULES = {"no warm-up": 0, "warm-up": _WARM_UP}
# In nats over token frequencies: a model under the first has collapsed, one over the second learns.
_COLLAPSED = 0.1
_LEARNS = 0.3


def _arm(design: str, rate: float, schedule: str) -> str:
    return f"{design}, rate {rate:g}, {schedule}"


def _train(design: str, rate: float, schedule: str, trial: Trial) -> Readings:
    model = trial.model(design.lower(), init="fairseq")
    run = trial.train(model, Recipe(_STEPS, rate, _SCHEDULES[schedule]))
    steps, losses = run.table("loss").series(MODEL)
    # A run that diverged has gained nothing.
    return {"step": steps, "loss": losses, "gain": np.nan_to_num(trial.gain(model))}


def _gains(data: Data, design: str, schedule: str) -> Floats:
    """Seeds × rates, the lowest rate first."""
    return np.stack([data[_arm(design, rate, schedule)]["gain"] for rate in _RATES[::-1]], -1)


def _benefit(design: str, data: Data) -> Floats:
    best: Floats = (_gains(data, design, "warm-up") - _gains(data, design, "no warm-up")).max(-1)
    return best


def _charts(data: Data) -> list[Chart]:
    rates, steps = np.array([_RATES[::-1]]), next(iter(data.values()))["step"]
    grids = [
        along(
            design,
            {schedule: _gains(data, design, schedule) for schedule in _SCHEDULES},
            GAIN,
            Axis("learning rate", "log"),
            rates,
        )
        for design in _DESIGNS
    ]
    curves = [
        along(
            f"{design}, rate {rate:g}",
            {schedule: data[_arm(design, rate, schedule)]["loss"] for schedule in _SCHEDULES},
            Axis("training loss"),
            STEP,
            steps,
        )
        for design in _DESIGNS
        for rate in _RATES[::-1]
    ]
    post, pre = (typical(_gains(data, design, "warm-up").max(-1)) for design in _DESIGNS)
    caption = f"{ABOUT_GAIN} With warm-up, Post-LN's best rate gains {post} and Pre-LN's {pre}."
    return [
        Chart("warm-up", "What is learned, with and without warm-up", grids, caption),
        Chart("loss", "Training loss", curves),
    ]


STUDY = Study(
    id="warm-up",
    claim="Post-LN fails at ordinary learning rates unless they are warmed up, and Pre-LN needs "
    "no warm-up.",
    source="Xiong et al. 2020, arXiv:2002.04745",
    arms={
        _arm(design, rate, schedule): partial(_train, design, rate, schedule)
        for design in _DESIGNS
        for rate in _RATES
        for schedule in _SCHEDULES
    },
    criteria=[
        Criterion(
            "Post-LN without warm-up, at its worst rate: nats gained over token frequencies",
            lambda data: _gains(data, "Post-LN", "no warm-up").min(-1),
            below=_COLLAPSED,
        ),
        Criterion(
            "Post-LN: nats that warm-up adds, at the rate where it adds most",
            partial(_benefit, "Post-LN"),
            above=_LEARNS,
        ),
        Criterion(
            "Pre-LN without warm-up, at its worst rate: nats gained",
            lambda data: _gains(data, "Pre-LN", "no warm-up").min(-1),
            above=_LEARNS,
        ),
        Criterion(
            "Pre-LN: nats that warm-up adds, at the rate where it adds most",
            partial(_benefit, "Pre-LN"),
            below=_COLLAPSED,
        ),
    ],
    measured="Without warm-up, at its worst rate, Post-LN gains {0} nats over token frequencies "
    "and Pre-LN {2}. Warm-up adds up to {1} nats to Post-LN and {3} to Pre-LN.",
    charts=_charts,
    setting=f"Decoder-only, 12 blocks, width 64, fairseq init, {_STEPS} steps of Adam at rates "
    f"from 0.001 to 0.01, with {_WARM_UP} warm-up steps or none. Gains are on held-out text.",
    differences=[
        "The paper trains a 6+6 model on IWSLT14 with 4,000 warm-up steps and then decays the "
        "rate. Here the rate stays at its peak.",
        "The criteria ask that warm-up help Post-LN, not that so short a one bring it level with "
        "Pre-LN.",
        "The paper's BLEU scores and its BERT speed-up are out of reach on a CPU.",
    ],
)
