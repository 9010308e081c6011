"""How much a small change of the weights changes the output, against depth."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from normprobe.reference import Transformer
from normprobe.report.chart import Axis, Chart
from normprobe.studies.corpus import Batch
from normprobe.studies.panels import along, guide, pick
from normprobe.studies.readings import positions, r_squared
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_NUDGE = 1e-4
_NUDGES = 8


def _states(model: Transformer, batch: Batch) -> Tensor:
    """Each block's output over its deviation. One deep pass so stands for every depth."""
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for block in model.stacks[0].blocks:
            hooks.enter_context(block.register_forward_hook(lambda _, x, y: states.append(y)))
        model(*batch.inputs)
    stacked = torch.stack(states)
    return stacked / stacked.std(-1, keepdim=True)


def _measure(variant: str, trial: Trial) -> Readings:
    trial.snapshot(trial.model(variant, 18, stack="encoder"))
    model = trial.model(variant, 100, stack="encoder").double().requires_grad_(False)
    batch, generator = trial.batch(model), trial.generator()
    matrices = {
        weight: weight.clone() for weight in model.stacks[0].parameters() if weight.ndim == 2
    }
    before, changes = _states(model, batch), []
    for _ in range(_NUDGES):
        for weight, start in matrices.items():
            signs = 2 * torch.randint(2, weight.shape, generator=generator).to(weight) - 1
            weight.copy_(start + _NUDGE * signs)
        changes.append((_states(model, batch) - before).square().flatten(1).mean(1))
    return {"change": (torch.stack(changes).mean(0) / _NUDGE**2).tolist()}


def _log_beats_line(design: str, data: Data) -> Floats:
    change = data[design]["change"]
    return r_squared(np.log(positions(change)), change) - r_squared(positions(change), change)


def _amplification(design: str, data: Data) -> Floats:
    return data["Post-LN"]["change"][:, -1] / data[design]["change"][:, -1]


def _charts(data: Data) -> list[Chart]:
    label, blocks = "mean square change / 1e-8", Axis("blocks, N", "log")
    depths = positions(data["Admin"]["change"])[None]
    linear = guide("∝ N", depths[0], np.median(data["Post-LN"]["change"][:, 0]) * depths[0])
    everything, calm = pick(data, "change"), pick(data, "change", ["Admin", "Pre-LN"])
    panels = [
        along("All three", everything, Axis(label, "log"), blocks, depths, guides=[linear]),
        along("Pre-LN and Admin", calm, Axis(label), blocks, depths),
    ]
    caption = "Growth as N runs parallel to the dashed line, and as log N is straight on the right."
    return [Chart("admin", "The output's change when each weight moves by 1e-4", panels, caption)]


STUDY = Study(
    id="admin",
    claim="A small change of the weights changes the output of N layers in proportion to N with "
    "Post-LN, and to log N with Pre-LN and Admin.",
    source="Liu et al. 2020, arXiv:2004.08249",
    arms={name: partial(_measure, name.lower()) for name in ("Admin", "Post-LN", "Pre-LN")},
    criteria=[
        Criterion(
            "Post-LN: R² of a fit to log N, minus that of a fit to N",
            partial(_log_beats_line, "Post-LN"),
            below=0,
        ),
        Criterion("Pre-LN: the same", partial(_log_beats_line, "Pre-LN"), above=0),
        Criterion("Admin: the same", partial(_log_beats_line, "Admin"), above=0),
        Criterion(
            "Post-LN's change over Pre-LN's, at full depth",
            partial(_amplification, "Pre-LN"),
            above=3,
        ),
        Criterion(
            "Post-LN's change over Admin's, at full depth",
            partial(_amplification, "Admin"),
            above=3,
        ),
    ],
    measured="At full depth the mean square change of Post-LN's output is {3}× Pre-LN's and {4}× "
    "Admin's. A fit to log N beats a fit to N by {1} in R² for Pre-LN, {2} for Admin and {0} for "
    "Post-LN.",
    charts=_charts,
    setting="An encoder of 100 blocks, width 64, Xavier init, in float64. Every block matrix moves "
    f"by ±1e-4 with random signs, {_NUDGES} times a seed. The probe does not record the output's "
    "change, so it is taken from the model.",
    differences=[
        "The paper's width is 512. In a model this narrow Post-LN's curve is rough and differs "
        "widely between seeds, so its shape is the weakest evidence here.",
        "Admin is profiled as in the authors' code, which counts the input's variance too.",
        "BLEU on WMT is out of reach on a CPU.",
    ],
    seeds=7,
)
