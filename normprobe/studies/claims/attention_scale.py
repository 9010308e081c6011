"""The two factors of √d in the original Transformer."""

from dataclasses import replace
from functools import partial

import torch

from normprobe.reference import PRESETS, VARIANTS, Transformer
from normprobe.report.chart import Axis, Chart
from normprobe.studies.corpus import Batch
from normprobe.studies.panels import along, pick
from normprobe.studies.readings import by_block, log_slope
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_WIDTHS = (32, 64, 128, 256, 512)
_WITH, _WITHOUT = "with √d", "without √d"


@torch.no_grad()
def _softmax_slope(model: Transformer, batch: Batch) -> float:
    """The trace of the first softmax's Jacobian, 1 − Σp², for the median query."""
    sublayer = model.get_submodule("encoder.blocks.0.attention")
    x = sublayer.get_submodule("in_norm")(model.embedding(batch.tokens))
    query, key = (sublayer.get_submodule(f"branch.{name}")(x) for name in ("query", "key"))
    scale = model.config.width**-0.5 if model.variant.attention_logits == "scaled" else 1
    weights = (scale * query.double() @ key.double().mT).softmax(-1)
    return float((1 - weights.square().sum(-1)).median())


def _at_width(scaled: bool, width: int, trial: Trial) -> dict[str, float]:
    variant = replace(VARIANTS["pre-ln"], attention_logits="scaled" if scaled else "unscaled")
    model = trial.model(variant, 2, width, stack="encoder", heads=1)
    run = trial.snapshot(model)
    # Without positions, the stream starts as the token embedding alone.
    preset = replace(PRESETS["xavier"], scale_embeddings=scaled, positions="none")
    bare = trial.snapshot(trial.model("pre-ln", 2, width, init=preset))
    return {
        "width": model.config.width,
        "logit": by_block(run, "attn_logit_max", "attention.branch")[0],
        "slope": _softmax_slope(model, trial.batch(model)),
        "stream": by_block(bare, "norm_in_rms", "attention.in_norm")[0],
    }


def _measure(scaled: bool, trial: Trial) -> Readings:
    rows = [_at_width(scaled, width, trial) for width in _WIDTHS]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _exponent(arm: str, name: str, data: Data) -> Floats:
    return log_slope(data[arm]["width"], data[arm][name])


def _charts(data: Data) -> list[Chart]:
    width, widths = Axis("width d", "log"), data[_WITH]["width"]
    panels = [
        along(title, pick(data, name), Axis(label, "log"), width, widths)
        for title, name, label in (
            ("Attention logits", "logit", "largest attention logit"),
            ("The softmax's gradient", "slope", "1 − Σp², median query"),
            ("Embeddings", "stream", "RMS entering the first block"),
        )
    ]
    caption = (
        "Logits are divided by √d, and embeddings multiplied by it. 1 − Σp² is the trace of the "
        "softmax's Jacobian, which is 0 where it passes no gradient."
    )
    return [Chart("attention-scale", "With and without the factors of √d", panels, caption)]


STUDY = Study(
    id="attention-scale",
    claim="Dividing attention logits by √d keeps the softmax's gradient alive at any width, and "
    "multiplying embeddings by √d starts the stream at unit scale.",
    source="Vaswani et al. 2017, arXiv:1706.03762",
    arms={_WITH: partial(_measure, True), _WITHOUT: partial(_measure, False)},
    criteria=[
        Criterion(
            "Divided by √d: trace of the softmax's Jacobian, in the widest model",
            lambda data: data[_WITH]["slope"][:, -1],
            above=0.5,
        ),
        Criterion(
            "Divided by √d: exponent of the largest logit against width (theory: 0)",
            partial(_exponent, _WITH, "logit"),
            above=-0.15,
            below=0.15,
        ),
        Criterion(
            "Embeddings times √d: distance of the first RMS from 1, at the worst width",
            lambda data: abs(data[_WITH]["stream"] - 1).max(-1),
            below=0.15,
        ),
        Criterion(
            "Not divided: trace of the softmax's Jacobian, in the widest model",
            lambda data: data[_WITHOUT]["slope"][:, -1],
            below=0.05,
            control=True,
        ),
        Criterion(
            "Embeddings not multiplied: exponent of the first RMS against width (theory: −0.5)",
            partial(_exponent, _WITHOUT, "stream"),
            above=-0.6,
            below=-0.4,
            control=True,
        ),
    ],
    measured="In the widest model the softmax's Jacobian has trace {0} with the division and {3} "
    "without. Scaled embeddings start the stream within {2} of RMS 1; unscaled, it goes as "
    "width^{4}.",
    charts=_charts,
    setting="Pre-LN, 2 blocks, widths 32 to 512, Xavier init, at initialization. Attention is that "
    "of an encoder with one head. The probe does not record the softmax's Jacobian, so it is taken "
    "from the model.",
    differences=[
        "The paper argues both points and measures neither.",
        "Without the division, the few queries whose top two keys are close still pass a large "
        "gradient. The median query passes almost none.",
    ],
)
