"""DeepNorm bounds the change that one optimizer step makes to the model's output."""

from functools import partial

import torch

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import DEPTH, along, pick
from normprobe.studies.readings import log_slope
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_DEPTHS = (6, 12, 25, 50, 100)
_OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}
# So small that even the deepest Post-LN output moves in proportion, far from its ceiling of √2.
_RATE = 1e-7


def _updates(variant: str, depth: int, trial: Trial) -> dict[str, float]:
    model = trial.model(variant, depth, stack="encoder-decoder", heads=2, ffn_ratio=2).double()
    if depth == _DEPTHS[0]:
        trial.snapshot(model)
    batch = trial.batch(model)
    batch.loss(model).backward()
    weights = [parameter for stack in model.stacks for parameter in stack.parameters()]
    readings = {"depth": float(model.config.depth)}
    with torch.no_grad():
        start, before = [weight.clone() for weight in weights], model.features(*batch.inputs)
        for name, optimizer in _OPTIMIZERS.items():
            optimizer(weights, lr=_RATE).step()
            change = model.features(*batch.inputs) - before
            readings[name] = float(change.square().mean().sqrt()) / _RATE
            for weight, value in zip(weights, start, strict=True):
                weight.copy_(value)
    return readings


def _measure(variant: str, trial: Trial) -> Readings:
    rows = [_updates(variant, depth, trial) for depth in _DEPTHS]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _exponent(design: str, optimizer: str, data: Data) -> Floats:
    return log_slope(data[design]["depth"], data[design][optimizer])


def _share(optimizer: str, data: Data) -> Floats:
    return data["DeepNorm"][optimizer][:, -1] / data["Post-LN"][optimizer][:, -1]


def _charts(data: Data) -> list[Chart]:
    change, depths = Axis("RMS change of the output / rate", "log"), data["Post-LN"]["depth"]
    panels = [along(name, pick(data, name), change, DEPTH, depths) for name in _OPTIMIZERS]
    return [Chart("deepnorm", "The model's update after one step", panels, shared=False)]


STUDY = Study(
    id="deepnorm",
    claim="One step changes a Post-LN model's output more the deeper it is. With DeepNorm the "
    "update stays bounded.",
    source="Wang et al. 2022, arXiv:2203.00555",
    arms={"Post-LN": partial(_measure, "post-ln"), "DeepNorm": partial(_measure, "deepnorm")},
    criteria=[
        criterion
        for name in _OPTIMIZERS
        for criterion in (
            Criterion(
                f"{name}: exponent of DeepNorm's update against depth",
                partial(_exponent, "DeepNorm", name),
                below=0.25,
            ),
            Criterion(
                f"{name}: DeepNorm's update over Post-LN's, in the deepest model",
                partial(_share, name),
                below=0.5,
            ),
            Criterion(
                f"{name}: exponent of Post-LN's update against depth",
                partial(_exponent, "Post-LN", name),
                above=0.25,
                control=True,
            ),
        )
    ],
    measured="Under SGD the update grows as depth to the {0} with DeepNorm and to the {2} with "
    "Post-LN; under Adam, to the {3} and the {5}. In the deepest model DeepNorm's is {1} (SGD) and "
    "{4} (Adam) of Post-LN's.",
    charts=_charts,
    setting="Encoder-decoders of 6+6 to 100+100 blocks at the paper's own small size: width 64, "
    "FFN width 128, 2 heads, Xavier init. One step on the blocks' weights, in float64. The probe "
    "does not record the output's change, so it is taken from the model.",
    differences=[
        "The bound is derived for SGD. The paper checks Adam by experiment only.",
        "The 1,000-layer translation models are out of reach on a CPU.",
    ],
)
