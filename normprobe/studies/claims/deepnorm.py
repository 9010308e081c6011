"""DeepNorm bounds the change that one optimizer step makes to the model's output."""

from functools import partial
from itertools import product

import torch

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import DEPTH, along, pick, typical
from normprobe.studies.readings import log_slope
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_DEPTHS = (6, 12, 25, 50, 100)
_OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}
# So small that even the deepest Post-LN output moves in proportion, far from its ceiling of √2.
_RATE = 1e-7
_MATRICES = ", matrices only"


def _updates(variant: str, depth: int, trial: Trial) -> dict[str, float]:
    model = trial.model(variant, depth, stack="encoder-decoder", heads=2, ffn_ratio=2).double()
    if depth == _DEPTHS[0]:
        trial.snapshot(model)
    batch = trial.batch(model)
    batch.loss(model).backward()
    weights = [parameter for stack in model.stacks for parameter in stack.parameters()]
    moved = {"": weights, _MATRICES: [weight for weight in weights if weight.ndim == 2]}
    readings = {"depth": float(model.config.depth)}
    with torch.no_grad():
        start, before = [weight.clone() for weight in weights], model.features(*batch.inputs)
        for (name, optimizer), which in product(_OPTIMIZERS.items(), moved):
            optimizer(moved[which], lr=_RATE).step()
            change = model.features(*batch.inputs) - before
            readings[name + which] = float(change.square().mean().sqrt()) / _RATE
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
    change, depths = Axis("output's RMS change / rate", "log"), data["Post-LN"]["depth"]
    whole, matrices = (
        [along(n + which, pick(data, n + which), change, DEPTH, depths) for n in _OPTIMIZERS]
        for which in ("", _MATRICES)
    )
    sgd, adam = (typical(_exponent("DeepNorm", name + _MATRICES, data)) for name in _OPTIMIZERS)
    caption = (
        f"DeepNorm's exponent against depth is then {sgd} under SGD and {adam} under Adam. This "
        "measurement was added after the first run, and does not count toward the verdict."
    )
    return [
        Chart("deepnorm", "The model's update after one step", whole, shared=False),
        Chart("matrices-only", "With gains and biases held still", matrices, caption, shared=False),
    ]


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
    measured="In the deepest model DeepNorm's update is {1} of Post-LN's under SGD, and {4} under "
    "Adam. It goes as depth^{0} under SGD (Post-LN: depth^{2}) and as depth^{3} under Adam "
    "(Post-LN: depth^{5}).",
    charts=_charts,
    setting="Encoder-decoders of 6+6 to 100+100 blocks at the paper's own small size: width 64, "
    "FFN width 128, 2 heads, Xavier init. One step on all the blocks' parameters, in float64. The "
    "probe does not record the output's change, so it is taken from the model.",
    differences=[
        "The bound is derived for SGD on the branches' matrices. The criteria are for a whole "
        "step, which also moves biases and the norms' gains. The paper checks Adam by experiment.",
        "The 1,000-layer translation models are out of reach on a CPU.",
    ],
)
