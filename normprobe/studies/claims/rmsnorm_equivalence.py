"""A Pre-LN model converts exactly to Pre-RMSNorm and to Pre-CRMSNorm."""

from functools import partial

import numpy as np
import torch

from normprobe.reference import STACK_KINDS, StackKind, Transformer, convert_pre_ln
from normprobe.report.chart import Axis, Chart, Mark
from normprobe.studies.panels import dots
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_RECIPE = Recipe(steps=40, lr=3e-3)
_FORMS = ("RMSNorm", "CRMSNorm", "swapped only")
_EQUAL = 1e-10


def _measure(stack: StackKind, trial: Trial) -> Readings:
    model = trial.model("pre-ln", 4, stack=stack, tied=True)
    # Training moves the gains and biases, which the conversion must then fold away.
    trial.train(model, _RECIPE)
    model.double()
    swapped = Transformer("rmsnorm", model.config).to(model.head.weight)
    swapped.load_state_dict(model.state_dict(), strict=False)
    others = convert_pre_ln(model, "rmsnorm"), convert_pre_ln(model, "pre-crmsnorm"), swapped
    inputs = trial.batch(model).inputs
    with torch.no_grad():
        gaps = [float((other(*inputs) - model(*inputs)).abs().max()) for other in others]
    return dict(zip(_FORMS, gaps, strict=True))


def _largest(form: str, data: Data) -> Floats:
    largest: Floats = np.max([data[stack][form] for stack in STACK_KINDS], axis=0)
    return largest


def _charts(data: Data) -> list[Chart]:
    gap, marks = Axis("largest gap in a logit", "log"), [Mark("equal below 1e-10", y=_EQUAL)]
    panels = [dots(stack, data[stack], gap, marks) for stack in STACK_KINDS]
    caption = "'Swapped only' replaces the norms and leaves the weights unconverted."
    return [Chart("rmsnorm-equivalence", "Distance from the Pre-LN logits", panels, caption)]


STUDY = Study(
    id="rmsnorm-equivalence",
    claim="Once everything that writes to the stream is centred, Pre-LN, Pre-RMSNorm and "
    "Pre-CRMSNorm compute the same function.",
    source="Jiang et al. 2023, arXiv:2305.14858",
    arms={stack: partial(_measure, stack) for stack in STACK_KINDS},
    criteria=[
        Criterion(
            "Pre-RMSNorm: largest difference in a logit, over all three stacks",
            partial(_largest, "RMSNorm"),
            below=_EQUAL,
        ),
        Criterion("Pre-CRMSNorm: the same", partial(_largest, "CRMSNorm"), below=_EQUAL),
        Criterion(
            "RMSNorm swapped in without conversion: the same",
            partial(_largest, "swapped only"),
            above=1e-3,
            control=True,
        ),
    ],
    measured="After conversion the largest gap in a logit is {0} (Pre-RMSNorm) and {1} "
    "(Pre-CRMSNorm). Swapping the norms alone leaves {2}.",
    charts=_charts,
    setting=f"4 blocks a stack, width 64, tied embeddings, trained for {_RECIPE}, then converted "
    "and compared in float64.",
    differences=[
        "The paper's example has norms without gains. Here gains and biases are folded into the "
        "next matrix, and the head is untied.",
        "The reported saving of up to 10% in time is not tested: it depends on the kernels.",
    ],
)
