"""SmallInit eases Post-LN's vanishing, and ScaleNorm with FixNorm steadies the gradient."""

from functools import partial

import numpy as np
from scipy.ndimage import median_filter

from normprobe.record import MODEL
from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import GRADIENT, STEP, along, dots, pick
from normprobe.studies.readings import VANISHING, first_over_last, stack_gradients
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_RECIPE = Recipe(steps=400, lr=1e-3, warm_up=100)
_TREND_STEPS = 51


def _train(variant: str, trial: Trial) -> Readings:
    run = trial.train(trial.model(variant, 6, init="small", tied=True), _RECIPE)
    steps, norms = run.table("grad_norm").series(MODEL)
    wobble = np.log(norms) - median_filter(np.log(norms), _TREND_STEPS)
    return {"step": steps, "norm": norms, "jitter": wobble[len(steps) // 4 :].std()}


def _jitter_over(baseline: str, data: Data) -> Floats:
    return data["ScaleNorm"]["jitter"] / data[baseline]["jitter"]


def _charts(data: Data) -> list[Chart]:
    whole, steps = Axis("gradient norm of the model", "log"), data["ScaleNorm"]["step"]
    panels = [
        along("Post-LN decoder at initialization", pick(data, "decoder"), GRADIENT),
        along("In training", pick(data, "norm"), whole, STEP, steps),
        dots("After warm-up", pick(data, "jitter"), Axis("jitter", include=[0])),
    ]
    caption = "Jitter is the deviation of the log gradient norm from its running median."
    return [Chart("small-init", "SmallInit, and ScaleNorm with FixNorm", panels, caption)]


STUDY = Study(
    id="small-init",
    claim="Smaller attention weights (SmallInit) help Post-LN, and pre-norm with ScaleNorm and "
    "FixNorm has steadier gradient norms than LayerNorm.",
    source="Nguyen and Salazar 2019, arXiv:1910.05895",
    arms={
        "ScaleNorm": partial(_train, "scalenorm"),
        "Post-LN": partial(_train, "post-ln"),
        "Pre-LN": partial(_train, "pre-ln"),
        "Xavier": partial(stack_gradients, "post-ln"),
        "SmallInit": partial(stack_gradients, "post-ln", init="small"),
    },
    criteria=[
        Criterion(
            "Post-LN decoder with SmallInit: first block's gradient over the last's",
            lambda data: first_over_last(data["SmallInit"]["decoder"]),
            above=VANISHING,
        ),
        Criterion(
            "Gradient jitter with ScaleNorm and FixNorm, over Post-LN's",
            partial(_jitter_over, "Post-LN"),
            below=0.9,
        ),
        Criterion("The same over Pre-LN's", partial(_jitter_over, "Pre-LN"), below=0.9),
        Criterion(
            "Post-LN decoder with Xavier: first over last",
            lambda data: first_over_last(data["Xavier"]["decoder"]),
            below=VANISHING,
            control=True,
        ),
    ],
    measured="SmallInit takes the Post-LN decoder's first-over-last ratio from {3} to {0}. With "
    "ScaleNorm and FixNorm the gradient's jitter is {1}× Post-LN's and {2}× Pre-LN's.",
    charts=_charts,
    setting="At initialization: 18+18 blocks, width 128. In training: decoder-only, 6 blocks, "
    f"width 64, SmallInit, tied embeddings, {_RECIPE}. Jitter is the deviation of the log "
    f"gradient norm from its running median over {_TREND_STEPS} steps, after warm-up.",
    differences=[
        "The paper shows gradient norms over whole translation runs, with dropout. With batches "
        "of 256 tokens, much of the jitter here comes from the batch.",
        "BLEU on low-resource pairs is out of reach on a CPU.",
    ],
)
