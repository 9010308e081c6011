"""ResiDual keeps Pre-LN's gradient and Post-LN's changing representations."""

from functools import partial

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import GRADIENT, along, pick
from normprobe.studies.readings import (
    VANISHING,
    W2,
    angles,
    by_block,
    deep_encoder_decoder,
    first_over_last,
    log_slope,
    positions,
)
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial


def _measure(variant: str, trial: Trial) -> Readings:
    run = deep_encoder_decoder(variant, trial)
    return {"gradient": by_block(run, "grad_norm", W2), "angle": angles(run)}


def _fading(design: str, data: Data) -> Floats:
    return log_slope(positions(data[design]["angle"]), data[design]["angle"])


def _charts(data: Data) -> list[Chart]:
    turn = Axis("turn of the stream, degrees", "log")
    panels = [
        along("Gradient", pick(data, "gradient"), GRADIENT),
        along("Change that each block makes", pick(data, "angle"), turn),
    ]
    caption = "A turn is the angle from a block's input to its output, on ResiDual's first stream."
    return [
        Chart(
            "residual",
            "ResiDual beside both baselines: the decoder at initialization",
            panels,
            caption,
        )
    ]


STUDY = Study(
    id="residual",
    claim="With two residual streams, neither does the gradient vanish as in Post-LN, nor do late "
    "blocks stop changing the representation as in Pre-LN.",
    source="Xie et al. 2023, arXiv:2304.14802",
    arms={
        "Post-LN": partial(_measure, "post-ln"),
        "Pre-LN": partial(_measure, "pre-ln"),
        "ResiDual": partial(_measure, "residual"),
    },
    criteria=[
        Criterion(
            "ResiDual: first block's gradient over the last's",
            lambda data: first_over_last(data["ResiDual"]["gradient"]),
            above=VANISHING,
        ),
        Criterion(
            "ResiDual: exponent of a block's change against its position (theory: 0)",
            partial(_fading, "ResiDual"),
            above=-0.15,
        ),
        Criterion(
            "Post-LN: first over last",
            lambda data: first_over_last(data["Post-LN"]["gradient"]),
            below=VANISHING,
            control=True,
        ),
        Criterion(
            "Pre-LN: exponent of a block's change (theory: −0.5)",
            partial(_fading, "Pre-LN"),
            above=-0.7,
            below=-0.3,
            control=True,
        ),
    ],
    measured="ResiDual's first block gets {0} of the last's gradient (Post-LN: {2}). The change "
    "that a block makes goes as position^{1} (Pre-LN: position^{3}).",
    charts=_charts,
    setting="The decoder of 18+18 blocks, width 128, Xavier init, at initialization. A block's "
    "change is the angle of the mean cosine between its input and output.",
    differences=[
        "The paper measures the mean absolute difference of normalized states. For unit vectors "
        "that grows with the angle.",
        "BLEU is out of reach on a CPU.",
    ],
)
