"""Five other normalizers beside LayerNorm."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import along, dots, pick
from normprobe.studies.readings import VANISHING, by_block, first_over_last
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_KINDS = {
    "layer": "pre-ln",
    "batch": "batchnorm",
    "instance": "instancenorm",
    "group": "groupnorm",
    "weight": "weightnorm",
    "spectral": "spectralnorm",
}
_PER_TOKEN = ("layer", "group", "weight", "spectral")
_CHANGED, _UNCHANGED = 1e-3, 1e-9


def _measure(variant: str, trial: Trial) -> Readings:
    model = trial.model(variant)
    gradient = by_block(trial.snapshot(model), "grad_norm")
    tokens = trial.batch(model).tokens
    half = tokens.shape[1] // 2

    @torch.no_grad()
    def early_logits(altered: tuple[slice, slice]) -> torch.Tensor:
        """Those of the first sequence's first half, with the `altered` tokens replaced."""
        given = tokens.clone()
        given[altered] = (given[altered] + 1) % model.config.vocabulary
        # On a copy, because a training pass changes the state of batch and spectral norm.
        logits: torch.Tensor = deepcopy(model).double()(given)
        return logits[0, :half]

    intact = early_logits(np.s_[:0, :0])
    return {
        "gradient": gradient,
        "batch": float((early_logits(np.s_[1:, :]) - intact).abs().max()),
        "future": float((early_logits(np.s_[:1, half:]) - intact).abs().max()),
    }


def _largest(name: str, kinds: Sequence[str], data: Data) -> Floats:
    largest: Floats = np.max([data[kind][name] for kind in kinds], axis=0)
    return largest


def _lowest_ratio(data: Data) -> Floats:
    lowest: Floats = np.min([first_over_last(data[kind]["gradient"]) for kind in _KINDS], axis=0)
    return lowest


def _charts(data: Data) -> list[Chart]:
    change = Axis("largest change in a logit", include=[0])
    panels = [
        dots("Other sequences altered", pick(data, "batch"), change),
        dots("Later tokens altered", pick(data, "future"), change),
        along("Gradient", pick(data, "gradient"), Axis("gradient norm of the block", "log")),
    ]
    caption = "Weight norm starts as the same function as layer norm, and its line covers that one."
    title = "Six normalizers: batch dependence, causality and gradient profile"
    return [Chart("norm-kinds", title, panels, caption)]


STUDY = Study(
    id="norm-kinds",
    claim="BatchNorm ties a sequence to its batch, and it and InstanceNorm leak future tokens. "
    "Layer, group, weight and spectral norm do neither. In pre-norm form none of them vanishes.",
    source="Ba et al. 2016, arXiv:1607.06450; Shen et al. 2020, arXiv:2003.07845",
    arms={kind: partial(_measure, variant) for kind, variant in _KINDS.items()},
    criteria=[
        Criterion(
            "BatchNorm: change in a logit when other sequences are altered",
            partial(_largest, "batch", ["batch"]),
            above=_CHANGED,
        ),
        Criterion(
            "The other five: the largest such change",
            partial(_largest, "batch", ["instance", *_PER_TOKEN]),
            below=_UNCHANGED,
        ),
        Criterion(
            "BatchNorm: change in a logit when later tokens are altered",
            partial(_largest, "future", ["batch"]),
            above=_CHANGED,
        ),
        Criterion(
            "InstanceNorm: the same", partial(_largest, "future", ["instance"]), above=_CHANGED
        ),
        Criterion(
            "The other four: the largest such change",
            partial(_largest, "future", _PER_TOKEN),
            below=_UNCHANGED,
        ),
        Criterion(
            "First block's gradient over the last's, the lowest of the six",
            _lowest_ratio,
            above=VANISHING,
        ),
    ],
    measured="Other sequences move a logit by {0} under BatchNorm and {1} under the rest. Later "
    "tokens move it by {2} under BatchNorm, {3} under InstanceNorm and {4} under the rest. The "
    "lowest first-over-last gradient is {5}.",
    charts=_charts,
    setting="Decoder-only, 12 blocks, width 64, Xavier init, in training mode at initialization. "
    "Batch, instance and group norm replace LayerNorm. Weight and spectral norm act on the block "
    "matrices of a Pre-LN model.",
    differences=[
        "Group norm is taken within each token. The usual call pools over time, and would leak.",
        "In eval mode BatchNorm uses running statistics, and neither dependence remains.",
    ],
)
