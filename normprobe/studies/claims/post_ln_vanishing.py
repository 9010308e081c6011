"""Post-LN starves the early blocks of a deep decoder."""

from functools import partial

import numpy as np

from normprobe.report.chart import Chart
from normprobe.studies.panels import GRADIENT, RATIO, STEP, VANISHING_MARK, along, pick
from normprobe.studies.readings import (
    NO_WARM_UP,
    VANISHING,
    W2,
    by_block,
    ending,
    first_over_last,
    positions,
    r_squared,
    ratio_without_warm_up,
    stack_gradients,
)
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_DESIGNS = ("Post-LN", "Pre-LN")


def _decoder_only(variant: str, trial: Trial) -> Readings:
    return {"alone": by_block(trial.snapshot(trial.model(variant, 18, 128)), "grad_norm", W2)}


def _straightness(data: Data) -> Floats:
    gradients = data["Post-LN"]["decoder"]
    return r_squared(positions(gradients), np.log(gradients))


def _charts(data: Data) -> list[Chart]:
    ratios = {name: data[f"{name} in training"]["ratio"] for name in _DESIGNS}
    steps = data["Post-LN in training"]["step"]
    alone = {name: data[f"{name} decoder-only"]["alone"] for name in _DESIGNS}
    decoder = along("Decoder of an encoder-decoder, at init", pick(data, "decoder"), GRADIENT)
    return [
        Chart(
            "post-ln-vanishing",
            "Where Post-LN's gradient vanishes",
            [
                decoder,
                along(
                    "Decoder-only, no warm-up", ratios, RATIO, STEP, steps, marks=[VANISHING_MARK]
                ),
            ],
            "Block 0 is nearest the input.",
        ),
        Chart(
            "other-stacks",
            "The three kinds of stack at initialization",
            [
                along("Encoder", pick(data, "encoder"), GRADIENT),
                along("Decoder with cross-attention", pick(data, "decoder"), GRADIENT),
                along("Decoder-only", alone, GRADIENT),
            ],
        ),
    ]


STUDY = Study(
    id="post-ln-vanishing",
    claim="With Post-LN the gradient decays exponentially toward the input: from initialization "
    "in a deep decoder with cross-attention, and within tens of steps in a decoder-only model "
    "that has no warm-up.",
    source="Takase et al. 2022, arXiv:2206.00330; Liu et al. 2020, arXiv:2004.08249",
    arms={
        "Post-LN": partial(stack_gradients, "post-ln"),
        "Pre-LN": partial(stack_gradients, "pre-ln"),
        "Post-LN decoder-only": partial(_decoder_only, "post-ln"),
        "Pre-LN decoder-only": partial(_decoder_only, "pre-ln"),
        "Post-LN in training": partial(ratio_without_warm_up, "post-ln"),
        "Pre-LN in training": partial(ratio_without_warm_up, "pre-ln"),
    },
    criteria=[
        Criterion(
            "Post-LN decoder at initialization: first block's gradient over the last's",
            lambda data: first_over_last(data["Post-LN"]["decoder"]),
            below=VANISHING,
        ),
        Criterion("The same decoder: R² of an exponential in depth", _straightness, above=0.9),
        Criterion(
            "Post-LN decoder-only, last sixth of training: first over last",
            lambda data: ending(data["Post-LN in training"]["ratio"]),
            below=VANISHING,
        ),
        Criterion(
            "Post-LN encoder at initialization: first over last",
            lambda data: first_over_last(data["Post-LN"]["encoder"]),
            above=0.1,
            control=True,
        ),
        Criterion(
            "Pre-LN decoder at initialization: first over last",
            lambda data: first_over_last(data["Pre-LN"]["decoder"]),
            above=0.1,
            control=True,
        ),
        Criterion(
            "Post-LN decoder-only at initialization: first over last",
            lambda data: first_over_last(data["Post-LN decoder-only"]["alone"]),
            above=0.1,
            control=True,
        ),
        Criterion(
            "Pre-LN decoder-only, last sixth of training: first over last",
            lambda data: ending(data["Pre-LN in training"]["ratio"]),
            above=0.1,
            control=True,
        ),
    ],
    measured="At initialization the first block of the Post-LN decoder gets {0} of the last "
    "block's gradient (its encoder: {3}; Pre-LN: {4}). Decoder-only Post-LN has {5} at "
    "initialization and {2} after training without warm-up.",
    charts=_charts,
    setting="At initialization: 18 blocks a stack, width 128, Xavier init. In training: "
    f"decoder-only, 12 blocks, width 64, {NO_WARM_UP}. The gradient is that of each block's "
    "second FFN matrix.",
    differences=[
        "The papers translate WMT at width 512. Here the decoder continues the encoder's text.",
        "There is no dropout, and a batch has 256 tokens.",
        "That the 18+18 Post-LN model then fails at translation is out of reach on a CPU.",
    ],
    seeds=5,
    also_stored=["Post-LN in training"],
)
