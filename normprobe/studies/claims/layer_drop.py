"""A trained Pre-LN model survives the loss of a block, and a Post-LN model does not."""

from functools import partial

from normprobe.reference.stacks import DroppingStack
from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import ABOUT_GAIN, GAIN, along, dots, pick
from normprobe.studies.readings import damage
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_RECIPE = Recipe(steps=400, lr=1e-3, warm_up=100)


def _measure(variant: str, trial: Trial) -> Readings:
    model = trial.model(variant, init="fairseq")
    if isinstance(model.decoder, DroppingStack):
        model.decoder.rate = 100 / _RECIPE.steps  # The paper's rule for a run of known length.
    trial.snapshot(model)
    trial.train(model, _RECIPE)
    blocks = range(model.config.depth)
    *each, half = damage(trial, model, [*([index] for index in blocks), blocks[1::2]])
    return {"gain": trial.gain(model), "each": each, "half": half}


def _mean_damage(design: str, data: Data) -> Floats:
    mean: Floats = data[design]["each"].mean(-1)
    return mean


def _charts(data: Data) -> list[Chart]:
    rise = Axis("rise in held-out loss, nats", include=[0])
    panels = [
        along("One block skipped", pick(data, "each"), rise),
        dots("Every second block skipped", pick(data, "half"), rise),
        dots("Intact", pick(data, "gain"), GAIN),
    ]
    caption = f"layer-drop is Pre-LN trained with blocks dropped at random. {ABOUT_GAIN}"
    return [Chart("layer-drop", "Skipping blocks of a trained model", panels, caption)]


STUDY = Study(
    id="layer-drop",
    claim="A trained Pre-LN model survives dropped blocks and a Post-LN model does not, so Pre-LN "
    "can be trained with blocks dropped at random.",
    source="Zhang and He 2020, arXiv:2010.13369",
    arms={name: partial(_measure, name.lower()) for name in ("Post-LN", "Pre-LN", "layer-drop")},
    criteria=[
        Criterion(
            "Pre-LN: mean rise in loss when one block is skipped, in nats",
            partial(_mean_damage, "Pre-LN"),
            below=0.1,
        ),
        Criterion(
            "Post-LN's mean rise over Pre-LN's",
            lambda data: _mean_damage("Post-LN", data) / _mean_damage("Pre-LN", data),
            above=2,
        ),
        Criterion(
            "Every second block skipped: the rise after training with dropping, over Pre-LN's",
            lambda data: data["layer-drop"]["half"] / data["Pre-LN"]["half"],
            below=1,
        ),
        Criterion(
            "Post-LN has learned: nats gained over token frequencies",
            lambda data: data["Post-LN"]["gain"],
            above=0.3,
            control=True,
        ),
    ],
    measured="Skipping one block costs Pre-LN {0} nats on average, and costs Post-LN {1}× as much. "
    "After training with dropped blocks, skipping half of them costs {2}× what it costs Pre-LN.",
    charts=_charts,
    setting=f"Decoder-only, 12 blocks, width 64, fairseq init, {_RECIPE}.",
    differences=[
        "The paper prunes a fully trained BERT. These models are early in training, where each "
        "block has learned little.",
        "Skipping Post-LN's last block also skips the norm that the head reads. Pre-LN keeps its "
        "final norm.",
        "The paper's 2.5× faster pre-training is out of reach on a CPU.",
    ],
)
