"""Parameter norms grow about as √t, and the network comes to resemble its saturated form."""

from copy import deepcopy
from functools import partial

import numpy as np
import torch

from normprobe.diagnosis import fit_growth
from normprobe.record import MODEL
from normprobe.reference import Transformer
from normprobe.report.chart import Axis, Chart
from normprobe.studies.corpus import Batch
from normprobe.studies.panels import STEP, along, dots, guide, pick, typical
from normprobe.studies.readings import last_over_first
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_DESIGNS = ("Post-LN", "Pre-LN")
_RECIPE = Recipe(steps=3000, lr=3e-3)


@torch.no_grad()
def _saturation(model: Transformer, batch: Batch) -> float:
    """The mean cosine between a token's features under θ and under 1000·θ."""
    model = deepcopy(model).double()
    before = model.features(*batch.inputs)
    for parameter in model.parameters():
        parameter.mul_(1000)
    return float(torch.cosine_similarity(before, model.features(*batch.inputs), dim=-1).mean())


def _measure(variant: str, trial: Trial) -> Readings:
    # Learned positions, so that scaling every parameter scales the whole input.
    model = trial.model(variant, 2, init="gpt-scaled")
    trial.snapshot(model)
    initial = _saturation(model, trial.batch(model))
    steps, norms = trial.train(model, _RECIPE).table("param_norm").series(MODEL)
    # The probe reads every one of the first steps, which would weigh too much in a fit.
    even = steps % (steps[-1] - steps[-2]) == 0
    steps, norms = steps[even], norms[even]
    fits = {fit.law: fit for fit in fit_growth(steps, norms)}
    return {
        "step": steps,
        "norm": norms,
        "fit": fits["sqrt"].predict(steps),
        "R²": fits["sqrt"].r_squared,
        "exponent": fits["power"].exponent,
        "initial": initial,
        "trained": _saturation(model, trial.batch(model)),
    }


def _reading(design: str, name: str, data: Data) -> Floats:
    return data[design][name]


def _saturation_rise(design: str, data: Data) -> Floats:
    return data[design]["trained"] - data[design]["initial"]


def _charts(data: Data) -> list[Chart]:
    steps = data["Pre-LN"]["step"]
    fits = [guide("a + b√t", steps[0], np.median(data[name]["fit"], 0)) for name in _DESIGNS]
    cosine = Axis("saturation", include=[0, 1])
    panels = [
        along("Growth", pick(data, "norm"), Axis("parameter norm"), STEP, steps, guides=fits),
        dots("Saturation at initialization", pick(data, "initial"), cosine),
        dots("Saturation after training", pick(data, "trained"), cosine),
    ]
    post, pre = (typical(data[name]["trained"]) for name in _DESIGNS)
    caption = (
        "Saturation is the cosine between the features under θ and under 1000·θ, so a saturated "
        f"network has 1. Training ends at {post} for Post-LN and {pre} for Pre-LN."
    )
    return [Chart("norm-growth", "Parameter norm and saturation", panels, caption)]


STUDY = Study(
    id="norm-growth",
    claim="Without weight decay the parameter norm grows about as √t, and the trained network "
    "approaches its saturated form.",
    source="Merrill et al. 2020, arXiv:2010.09697",
    arms={design: partial(_measure, design.lower()) for design in _DESIGNS},
    criteria=[
        *(
            criterion
            for name in _DESIGNS
            for criterion in (
                Criterion(f"{name}: R² of a + b√t", partial(_reading, name, "R²"), above=0.95),
                Criterion(
                    f"{name}: exponent p of the best a + b·t^p",
                    partial(_reading, name, "exponent"),
                    above=0.35,
                    below=0.65,
                ),
                Criterion(
                    f"{name}: saturation after training, minus that at initialization",
                    partial(_saturation_rise, name),
                    above=0.1,
                ),
            )
        ),
        Criterion(
            "Pre-LN: the last norm over the first",
            lambda data: last_over_first(data["Pre-LN"]["norm"]),
            above=1.5,
            control=True,
        ),
    ],
    measured="The parameter norm goes as t^{1} for Post-LN and t^{4} for Pre-LN, where it grows "
    "{6}×, and √t fits with R² {0} and {3}. Training adds {2} and {5} to the saturation.",
    charts=_charts,
    setting=f"Decoder-only, 2 blocks, width 64, gpt-scaled init, {_RECIPE}, no weight decay.",
    differences=[
        "The paper claims √t for T5, trained with Adafactor at a rate that falls as 1/√t. Of its "
        "own small models it claims only growth. The rate here is constant.",
        "Steps of constant size in random directions also end in √t, so a good fit alone is weak "
        "evidence. The free exponent is the sharper test.",
        "Saturation is measured as in the authors' code, with every parameter scaled.",
    ],
)
