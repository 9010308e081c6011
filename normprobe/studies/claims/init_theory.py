"""Xiong et al.'s Lemma 2 and Theorem 1, on the model that they are proved for."""

from functools import partial

import numpy as np
import torch

from normprobe.record import Run
from normprobe.report.chart import Axis, Chart
from normprobe.studies.corpus import LENGTH, Batch
from normprobe.studies.panels import DEPTH, along, guide, pick
from normprobe.studies.readings import W2, by_block, log_slope, positions
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_DEPTHS = (6, 12, 24, 48)
_SHAPE = (8, LENGTH)
_VOCABULARY = 1024


def _snapshot(variant: str, depth: int, trial: Trial) -> Run:
    model = trial.model(
        variant, depth, 256, stack="encoder", heads=1, init="theory", vocabulary=_VOCABULARY
    )
    # Distinct tokens have independent Gaussian embeddings, as the theory assumes.
    generator = trial.generator()
    tokens = torch.randperm(_VOCABULARY, generator=generator)[: np.prod(_SHAPE)].view(_SHAPE)
    targets = torch.randint(_VOCABULARY, _SHAPE, generator=generator)
    return trial.snapshot(model, Batch(tokens, targets).to(trial.device))


def _measure(variant: str, trial: Trial) -> Readings:
    runs = [_snapshot(variant, depth, trial) for depth in _DEPTHS]
    gradients = [by_block(run, "grad_norm", W2) for run in runs]
    where = ("norm_in_rms", "ffn.post_norm") if variant == "post-ln" else ("act_rms", "")
    return {
        "depth": [len(gradient) for gradient in gradients],
        "last gradient": [gradient[-1] for gradient in gradients],
        "mean square": by_block(runs[-1], *where) ** 2,
    }


def _over_bound(rate: float, data: Data) -> Floats:
    squares = data["Pre-LN"]["mean square"]
    return squares / (1 + rate * positions(squares))


def _depth_exponent(design: str, data: Data) -> Floats:
    return log_slope(data[design]["depth"], data[design]["last gradient"])


def _charts(data: Data) -> list[Chart]:
    layers, depths = positions(data["Pre-LN"]["mean square"]), data["Pre-LN"]["depth"]
    start = np.median(data["Pre-LN"]["last gradient"][:, 0])
    lemma = along(
        "Lemma 2",
        pick(data, "mean square"),
        Axis("residual sum, mean square", "log"),
        guides=[
            guide("theory", layers - 1, bound)
            for bound in (1.5 + 0 * layers, 1 + layers / 2, 1 + 3 * layers / 2)
        ],
    )
    theorem = along(
        "Theorem 1",
        pick(data, "last gradient"),
        Axis("gradient norm, last FFN matrix", "log"),
        DEPTH,
        depths,
        guides=[guide("theory", depths[0], start * np.sqrt(depths[0, 0] / depths[0]))],
    )
    caption = (
        "Dashed, left: 3/2 for Post-LN, and the bounds 1 + k/2 and 1 + 3k/2 for Pre-LN after k "
        "blocks. Right: 1/√depth, drawn through the first point."
    )
    return [Chart("init-theory", "Theory beside measurement", [lemma, theorem], caption)]


STUDY = Study(
    id="init-theory",
    claim="At initialization Post-LN's residual sum has mean square 3/2 in every layer and "
    "Pre-LN's grows linearly, so the last layer's gradient ignores depth in Post-LN and falls as "
    "1/√depth in Pre-LN.",
    source="Xiong et al. 2020, arXiv:2002.04745",
    arms={"Post-LN": partial(_measure, "post-ln"), "Pre-LN": partial(_measure, "pre-ln")},
    criteria=[
        Criterion(
            "Post-LN: mean square entering the FFN's norm, averaged over layers (theory: 1.5)",
            lambda data: data["Post-LN"]["mean square"].mean(-1),
            above=1.35,
            below=1.65,
        ),
        Criterion(
            "Pre-LN: the stream's mean square over its lower bound 1 + l/2, at the worst layer",
            lambda data: _over_bound(1 / 2, data).min(-1),
            above=0.9,
        ),
        Criterion(
            "Pre-LN: the same over its upper bound 1 + 3l/2, at the worst layer",
            lambda data: _over_bound(3 / 2, data).max(-1),
            below=1.1,
        ),
        Criterion(
            "Post-LN: exponent of the last gradient against depth (theory: 0)",
            partial(_depth_exponent, "Post-LN"),
            above=-0.15,
            below=0.15,
        ),
        Criterion(
            "Pre-LN: exponent of the last gradient against depth (theory: −0.5)",
            partial(_depth_exponent, "Pre-LN"),
            above=-0.65,
            below=-0.35,
        ),
    ],
    measured="Post-LN's mean square is {0}. Pre-LN's is at least {1}× its lower bound and at "
    "most {2}× its upper. The last gradient goes as depth^{3} in Post-LN, and as depth^{4} "
    "in Pre-LN.",
    charts=_charts,
    setting="The paper's theory model: one head, uniform attention, square Gaussian matrices, "
    "Gaussian inputs and random labels. Width 256, 6 to 48 layers.",
    differences=[
        "Inputs have unit variance, which the leading 1 of Lemma 2 needs.",
        "The head is a matrix of its own, where the paper reuses the embedding.",
        "Theorem 1 gives upper bounds only. The criteria ask that the gradient follow them.",
    ],
    seeds=5,
)
