"""Pre-LN gives early blocks more gradient than late ones, as the stream grows with depth."""

from functools import partial

import numpy as np

from normprobe.report.chart import Axis, Chart, Mark
from normprobe.report.theme import number
from normprobe.studies.panels import DEPTH, GRADIENT, RATIO, STEP, STREAM, along, pick
from normprobe.studies.readings import (
    W2,
    by_block,
    ending,
    first_over_last,
    last_over_first,
    log_slope,
    over_steps,
)
from normprobe.studies.study import Criterion, Data, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_DEPTHS = (6, 12, 24, 48)
_SHOWN = 24
_RECIPE = Recipe(steps=200, lr=3e-3)
_TRAINED = "Pre-LN in training"


def _at_initialization(variant: str, trial: Trial) -> Readings:
    runs = {d: trial.snapshot(trial.model(variant, d, 128)) for d in (_SHOWN, 6, 12, 48)}
    profiles = [by_block(runs[depth], "grad_norm", W2) for depth in _DEPTHS]
    return {
        "depth": [len(profile) for profile in profiles],
        "ratio by depth": [first_over_last(profile) for profile in profiles],
        "gradient": by_block(runs[_SHOWN], "grad_norm", W2),
        "stream": by_block(runs[_SHOWN], "act_rms"),
        "stream gradient": by_block(runs[_SHOWN], "act_grad_norm"),
    }


def _in_training(trial: Trial) -> Readings:
    run = trial.train(trial.model("pre-ln"), _RECIPE)
    return {
        "step": run.steps,
        "ratio": first_over_last(over_steps(run, "grad_norm", W2)),
        "growth": last_over_first(over_steps(run, "act_rms")),
    }


def _charts(data: Data) -> list[Chart]:
    marks, trained = [Mark("mismatch above 2", y=2)], data[_TRAINED]
    ratios, depths = pick(data, "ratio by depth", ["Post-LN", "Pre-LN"]), data["Pre-LN"]["depth"]
    training = {
        "gradient, first / last": trained["ratio"],
        "stream RMS, last / first": trained["growth"],
    }
    middle = np.median(trained["ratio"], 0)
    return [
        Chart(
            "pre-ln-mismatch",
            "Gradient and stream along a decoder-only model at initialization",
            [
                along("Gradient", pick(data, "gradient", list(ratios)), GRADIENT),
                along("Residual stream", pick(data, "stream", list(ratios)), STREAM),
                along("The mismatch by depth", ratios, RATIO, DEPTH, depths, marks=marks),
            ],
            "Block 0 is nearest the input.",
        ),
        Chart(
            "in-training",
            "The mismatch and the stream's growth in training",
            [along("Pre-LN", training, Axis("ratio", "log"), STEP, trained["step"], marks=marks)],
            f"The gradient's ratio is lowest at step {middle.argmin()}, where it is "
            f"{number(middle.min(), 2)}.",
        ),
    ]


STUDY = Study(
    id="pre-ln-mismatch",
    claim="With Pre-LN, early blocks get several times the gradient of late ones, at "
    "initialization and in training, because the residual stream grows with depth.",
    source="Shleifer et al. 2021, arXiv:2110.09456; Xiong et al. 2020, arXiv:2002.04745",
    arms={
        "Pre-LN": partial(_at_initialization, "pre-ln"),
        "Post-LN": partial(_at_initialization, "post-ln"),
        _TRAINED: _in_training,
    },
    criteria=[
        Criterion(
            "At initialization: first block's gradient over the last's",
            lambda data: first_over_last(data["Pre-LN"]["gradient"]),
            above=2,
        ),
        Criterion(
            "Last sixth of training: first over last",
            lambda data: ending(data[_TRAINED]["ratio"]),
            above=2,
        ),
        Criterion(
            "At initialization: last block's stream RMS over the first's",
            lambda data: last_over_first(data["Pre-LN"]["stream"]),
            above=2,
        ),
        Criterion(
            "Exponent of the stream's gradient against its RMS (theory: −1)",
            lambda data: log_slope(data["Pre-LN"]["stream"], data["Pre-LN"]["stream gradient"]),
            above=-1.5,
            below=-0.5,
        ),
        Criterion(
            "The mismatch of the deepest model over that of the shallowest",
            lambda data: last_over_first(data["Pre-LN"]["ratio by depth"]),
            above=1,
        ),
        Criterion(
            "Post-LN at initialization: first over last",
            lambda data: first_over_last(data["Post-LN"]["gradient"]),
            below=2,
            control=True,
        ),
    ],
    measured="The first Pre-LN block gets {0}× the last block's gradient at initialization "
    "(Post-LN: {5}×), where the stream grows {2}× along the stack. By the end of a short "
    "training it gets {1}×.",
    charts=_charts,
    setting=f"Decoder-only, Xavier init. At initialization: {_SHOWN} blocks, and 6 to 48 in the "
    f"sweep, width 128. In training: 12 blocks, width 64, {_RECIPE}. The gradient is that of each "
    "block's second FFN matrix.",
    differences=[
        "Shleifer et al. plot the L1 norm in a model of 125M parameters, during warm-up, with "
        "batches of about half a million tokens. This is the L2 norm on batches of 256.",
        "Whether the mismatch costs perplexity at that size is out of reach on a CPU.",
    ],
    seeds=5,
)
