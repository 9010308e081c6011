"""Late Pre-LN blocks do less and less."""

from functools import partial

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import along, extent, pick
from normprobe.studies.readings import angles, damage
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_RECIPE = Recipe(steps=300, lr=1e-3, warm_up=100)


def _measure(variant: str, trial: Trial) -> Readings:
    model = trial.model(variant, 16, init="fairseq")
    initial = angles(trial.snapshot(model))
    trial.train(model, _RECIPE)
    return {
        "initial": initial,
        "trained": angles(trial.snapshot(model)),
        "gain": trial.gain(model),
        "damage": damage(trial, model, [[index] for index in range(model.config.depth)]),
    }


def _late_over_early(design: str, name: str, data: Data) -> Floats:
    values = data[design][name]
    quarter = max(1, values.shape[-1] // 4)
    ratio: Floats = values[:, -quarter:].mean(-1) / values[:, :quarter].mean(-1)
    return ratio


def _charts(data: Data) -> list[Chart]:
    turn = Axis("turn of the stream, degrees", include=[0])
    panels = [
        along("At initialization", pick(data, "initial"), turn),
        along("After training", pick(data, "trained"), turn),
        along("Skipped after training", pick(data, "damage"), Axis("rise in held-out loss, nats")),
    ]
    post, pre = (extent(data[name]["gain"]) for name in ("Post-LN", "Pre-LN"))
    caption = (
        f"After training, Pre-LN beats token frequencies by {pre} nats and Post-LN by {post}. A "
        "model near 0 has collapsed, and then skipping a block costs it little."
    )
    return [Chart("effective-depth", "How much each block does", panels, caption)]


STUDY = Study(
    id="effective-depth",
    claim="As the Pre-LN stream grows, late blocks change it less and less, and matter less.",
    source="Sun et al. 2025, arXiv:2502.05795; Xie et al. 2023, arXiv:2304.14802",
    arms={"Post-LN": partial(_measure, "post-ln"), "Pre-LN": partial(_measure, "pre-ln")},
    criteria=[
        Criterion(
            "Pre-LN at initialization: the last quarter's turn of the stream over the first's",
            partial(_late_over_early, "Pre-LN", "initial"),
            below=0.7,
        ),
        Criterion(
            "Pre-LN after training: the same",
            partial(_late_over_early, "Pre-LN", "trained"),
            below=0.7,
        ),
        Criterion(
            "Pre-LN: the cost of skipping a block of the last quarter, over one of the first",
            partial(_late_over_early, "Pre-LN", "damage"),
            below=0.7,
        ),
        Criterion(
            "Post-LN at initialization: the last quarter's turn over the first's",
            partial(_late_over_early, "Post-LN", "initial"),
            above=0.7,
            control=True,
        ),
    ],
    measured="Late Pre-LN blocks turn the stream {0}× as far as early ones at initialization "
    "(Post-LN: {3}×) and {1}× after training, when skipping one costs {2}× as much.",
    charts=_charts,
    setting=f"Decoder-only, 16 blocks, width 64, fairseq init, {_RECIPE}. A block's turn is the "
    "angle of the mean cosine between its input and output.",
    differences=[
        "Sun et al. prune pretrained models of billions of parameters, which is out of reach on a "
        "CPU. These models are early in training."
    ],
)
