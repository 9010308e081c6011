"""Dense connections keep the gradients of a deep Post-LN stack alive."""

from functools import partial

from normprobe.report.chart import Chart
from normprobe.studies.panels import GRADIENT, RATIO, STEP, VANISHING_MARK, along, pick
from normprobe.studies.readings import (
    NO_WARM_UP,
    VANISHING,
    ending,
    first_over_last,
    ratio_without_warm_up,
    stack_gradients,
)
from normprobe.studies.study import Criterion, Data, Floats, Study

_DESIGNS = ("Post-LN", "DLCL")


def _at_start(design: str, data: Data) -> Floats:
    return first_over_last(data[design]["decoder"])


def _at_end(design: str, data: Data) -> Floats:
    return ending(data[f"{design} in training"]["ratio"])


def _charts(data: Data) -> list[Chart]:
    ratios = {name: data[f"{name} in training"]["ratio"] for name in _DESIGNS}
    steps = data["DLCL in training"]["step"]
    panels = [
        along("Decoder at initialization", pick(data, "decoder", _DESIGNS), GRADIENT),
        along("Decoder-only, no warm-up", ratios, RATIO, STEP, steps, marks=[VANISHING_MARK]),
    ]
    return [Chart("dlcl", "Gradients with and without dense connections", panels)]


STUDY = Study(
    id="dlcl",
    claim="When each block reads a learned mix of all earlier outputs, the gradient reaches the "
    "early blocks of a deep Post-LN stack.",
    source="Wang et al. 2019, arXiv:1906.01787",
    arms={
        "DLCL in training": partial(ratio_without_warm_up, "dlcl"),
        "Post-LN in training": partial(ratio_without_warm_up, "post-ln"),
        "DLCL": partial(stack_gradients, "dlcl"),
        "Post-LN": partial(stack_gradients, "post-ln"),
    },
    criteria=[
        Criterion(
            "DLCL decoder at initialization: first block's gradient over the last's",
            partial(_at_start, "DLCL"),
            above=VANISHING,
        ),
        Criterion(
            "DLCL, last sixth of training: first over last",
            partial(_at_end, "DLCL"),
            above=VANISHING,
        ),
        Criterion(
            "Post-LN decoder at initialization: first over last",
            partial(_at_start, "Post-LN"),
            below=VANISHING,
            control=True,
        ),
        Criterion(
            "Post-LN, last sixth of training: first over last",
            partial(_at_end, "Post-LN"),
            below=VANISHING,
            control=True,
        ),
    ],
    measured="With DLCL the first block gets {0}× the last block's gradient at initialization and "
    "{1}× after training without warm-up. Plain Post-LN has {2} and {3}.",
    charts=_charts,
    setting="At initialization: 18+18 blocks, width 128, Xavier init. In training: decoder-only, "
    f"12 blocks, width 64, {NO_WARM_UP}.",
    differences=[
        "The paper deepens only the encoder. A Post-LN encoder does not vanish at initialization, "
        "so this study uses the two settings in which Post-LN does.",
        "BLEU on WMT is out of reach on a CPU.",
    ],
)
