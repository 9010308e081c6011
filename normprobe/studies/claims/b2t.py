"""B2T lets the gradient pass a block's inner norms."""

from functools import partial

import numpy as np

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import GRADIENT, along, pick
from normprobe.studies.readings import (
    VANISHING,
    W2,
    by_block,
    deep_encoder_decoder,
    first_over_last,
    geometric_mean,
)
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

# In the order in which the gradient meets them.
_NORMS = ("ffn.post_norm", "cross_attention.post_norm", "attention.post_norm")
_STOPS = ("output", "FFN sum", "FFN input", "cross sum", "cross input", "self sum")


def _measure(variant: str, trial: Trial) -> Readings:
    run = deep_encoder_decoder(variant, trial)
    after, before, scale = (
        np.stack([by_block(run, metric, norm) for norm in _NORMS])
        for metric in ("norm_out_grad_norm", "norm_in_grad_norm", "norm_in_rms")
    )
    path = np.stack([after[:, -1], before[:, -1]], -1).ravel()
    return {
        "decoder": by_block(run, "grad_norm", W2),
        "path": path / path[0],
        "norm law": geometric_mean((before / after * scale).ravel()),
        "through the FFN": geometric_mean(after[1] / after[0]),
        "through cross-attention": geometric_mean(after[2] / after[1]),
    }


def _ratio(arm: str, data: Data) -> Floats:
    return first_over_last(data[arm]["decoder"])


def _charts(data: Data) -> list[Chart]:
    path = along(
        "Backward through the last block",
        pick(data, "path", ["Post-LN"]),
        Axis("relative gradient norm"),
        Axis(names=_STOPS),
    )
    return [
        Chart(
            "b2t",
            "The decoder's gradient, and where in a block it is lost",
            [along("Decoder at initialization", pick(data, "decoder"), GRADIENT), path],
            "Right: Post-LN's gradient on its way from the block's output, through the FFN, "
            "cross-attention and self-attention sub-layers. Each step to a residual sum crosses a "
            "LayerNorm, and each step to an input adds what came back through the branch.",
        )
    ]


STUDY = Study(
    id="b2t",
    claim="Post-LN loses the gradient at its LayerNorms, and a connection from the bottom of each "
    "block to its top prevents the decoder's vanishing.",
    source="Takase et al. 2022, arXiv:2206.00330",
    arms={
        "Post-LN": partial(_measure, "post-ln"),
        "B2T": partial(_measure, "b2t"),
        "B2T rescaled": partial(_measure, "b2t-rescaled"),
    },
    criteria=[
        Criterion(
            "B2T decoder: first block's gradient over the last's",
            partial(_ratio, "B2T"),
            above=VANISHING,
        ),
        Criterion(
            "The same with the authors' 1/√depth rescaling",
            partial(_ratio, "B2T rescaled"),
            above=VANISHING,
        ),
        Criterion(
            "Post-LN: the gradient that passes a norm, times the norm's input RMS (theory: 1)",
            lambda data: data["Post-LN"]["norm law"],
            above=0.9,
            below=1.1,
        ),
        Criterion(
            "Post-LN: the gradient that passes a whole cross-attention sub-layer",
            lambda data: data["Post-LN"]["through cross-attention"],
            below=0.9,
        ),
        Criterion(
            "Post-LN: the gradient that passes a whole FFN sub-layer",
            lambda data: data["Post-LN"]["through the FFN"],
            above=0.9,
            control=True,
        ),
        Criterion(
            "Post-LN decoder: first over last",
            partial(_ratio, "Post-LN"),
            below=VANISHING,
            control=True,
        ),
    ],
    measured="The decoder's first block gets {0} of the last's gradient with B2T ({1} rescaled), "
    "and {5} with Post-LN, where a cross-attention sub-layer passes on {3} of the gradient and an "
    "FFN {4}.",
    charts=_charts,
    setting="Encoder-decoder of 18+18 blocks, width 128, Xavier init, at initialization.",
    differences=[
        "The authors' code multiplies block weights by 1/√depth whenever B2T is on. Here the two "
        "changes are measured apart.",
        "BLEU on WMT, and the similarity of trained layers, are out of reach on a CPU.",
    ],
    seeds=5,
)
