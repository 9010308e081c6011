"""One figure for both headline findings, which opens the index."""

from collections.abc import Sequence

from normprobe.report.chart import Chart
from normprobe.report.theme import count
from normprobe.studies.catalogue import HEADLINE
from normprobe.studies.panels import (
    GRADIENT,
    RATIO,
    STEP,
    VANISHING_MARK,
    along,
    coloured,
    pick,
    typical,
)
from normprobe.studies.readings import ending, first_over_last
from normprobe.studies.verdict import Result

_DESIGNS = ("Post-LN", "Pre-LN")


def overview(results: Sequence[Result]) -> Chart | None:
    """None unless both headline studies are among the results."""
    by_id = {result.study.id: result for result in results}
    if not set(HEADLINE) <= set(by_id):
        return None
    vanishing, mismatch = (by_id[name].data for name in HEADLINE)
    decoder, alone = pick(vanishing, "decoder"), pick(mismatch, "gradient", _DESIGNS)
    ratios = {name: vanishing[f"{name} in training"]["ratio"] for name in _DESIGNS}
    steps = vanishing["Post-LN in training"]["step"]
    left = typical(first_over_last(decoder["Post-LN"]))
    middle = typical(ending(ratios["Post-LN"]))
    right = typical(first_over_last(alone["Pre-LN"]))
    panels = [
        along("Vanishing at initialization", decoder, GRADIENT),
        along("Vanishing without warm-up", ratios, RATIO, STEP, steps, marks=[VANISHING_MARK]),
        along("Mismatch at initialization", alone, GRADIENT),
    ]
    caption = (
        f"Block 0 is nearest the input. It gets {left} of the last block's gradient in the decoder "
        f"of a Post-LN encoder-decoder (left), {middle} after training a decoder-only Post-LN "
        f"model (middle), and {right}× in a decoder-only Pre-LN model (right). "
        f"Median and range of {count(by_id[HEADLINE[0]].seeds, 'seed')}."
    )
    title = "Post-LN's vanishing gradients and Pre-LN's gradient mismatch"
    return coloured([Chart("findings", title, panels, caption, shared=False)])[0]
