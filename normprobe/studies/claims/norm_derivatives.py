"""What LayerNorm does to the gradient, and whether that matters more than its forward pass."""

from functools import partial

import torch

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import ABOUT_GAIN, GAIN, dots, pick
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_RECIPE = Recipe(steps=300, lr=3e-3)
_VARIANTS = {
    "LayerNorm": "pre-ln",
    "LN-simple": "ln-simple",
    "DetachNorm": "detachnorm",
    "AdaNorm": "adanorm",
}


def _measure(variant: str, trial: Trial) -> Readings:
    model = trial.model(variant, 6)
    norm = trial.model(variant, 1).double().stacks[0].final_norm
    shape = 2, 256, model.config.width
    x, incoming = torch.randn(shape, generator=trial.generator()).to(trial.device, torch.float64)
    x = (3 * x + 1).requires_grad_()
    (gradient,) = torch.autograd.grad(norm(x), x, incoming)
    x = x.detach()

    def overlap(direction: torch.Tensor) -> float:
        return float(torch.cosine_similarity(gradient, direction, dim=-1).abs().mean())

    trial.train(model, _RECIPE)
    return {
        "along the mean": overlap(torch.ones_like(x)),
        "along the output": overlap(x - x.mean(-1, keepdim=True)),
        "size": float((gradient.norm(dim=-1) / incoming.norm(dim=-1) * x.std(-1)).mean()),
        "gain": trial.gain(model),
    }


def _lead(first: str, second: str, data: Data) -> Floats:
    return data[first]["gain"] - data[second]["gain"]


def _charts(data: Data) -> list[Chart]:
    cosine = Axis("mean |cosine|", "log")
    panels = [
        dots("Gradient along the mean", pick(data, "along the mean"), cosine),
        dots("Gradient along the normalized input", pick(data, "along the output"), cosine),
        dots("After training", pick(data, "gain"), GAIN),
    ]
    caption = f"A cosine near 0 means that the norm removes that part of the gradient. {ABOUT_GAIN}"
    return [Chart("norm-derivatives", "What passes backward through each norm", panels, caption)]


STUDY = Study(
    id="norm-derivatives",
    claim="LayerNorm centres and rescales the gradient, and that matters more than its forward "
    "pass: detaching μ and σ hurts, gain and bias add little, and AdaNorm does better.",
    source="Xu et al. 2019, arXiv:1911.07013",
    arms={label: partial(_measure, variant) for label, variant in _VARIANTS.items()},
    criteria=[
        Criterion(
            "LayerNorm: cosine of its input's gradient with the all-ones vector",
            lambda data: data["LayerNorm"]["along the mean"],
            below=1e-10,
        ),
        Criterion(
            "LayerNorm: cosine of that gradient with the normalized input",
            lambda data: data["LayerNorm"]["along the output"],
            below=1e-4,
        ),
        Criterion(
            "LayerNorm: the gradient that passes, times σ (theory: just under 1)",
            lambda data: data["LayerNorm"]["size"],
            above=0.95,
            below=1.01,
        ),
        Criterion(
            "Nats by which LN-simple beats DetachNorm, which has the same forward pass",
            partial(_lead, "LN-simple", "DetachNorm"),
            above=0.02,
        ),
        Criterion(
            "Nats by which LayerNorm beats LN-simple",
            partial(_lead, "LayerNorm", "LN-simple"),
            below=0.02,
        ),
        Criterion(
            "Nats by which AdaNorm beats LayerNorm", partial(_lead, "AdaNorm", "LayerNorm"), above=0
        ),
        Criterion(
            "DetachNorm: cosine of its input's gradient with the all-ones vector",
            lambda data: data["DetachNorm"]["along the mean"],
            above=0.01,
            control=True,
        ),
    ],
    measured="The gradient behind LayerNorm has cosine {0} with the mean's direction (DetachNorm: "
    "{6}). Detaching μ and σ costs {3} nats of held-out loss. Gain and bias improve it by {4}, "
    "and AdaNorm by {5}, where a negative number is worse.",
    charts=_charts,
    setting="Derivatives: each norm alone, on Gaussian inputs and gradients, in float64. Training: "
    f"pre-norm decoder-only, 6 blocks, width 64, Xavier init, {_RECIPE}.",
    differences=[
        "The paper compares converged models on eight data sets, and blames gain and bias for "
        "overfitting. These models stop long before they overfit.",
        "AdaNorm's C is 2 here. The paper tunes it for each task.",
    ],
)
