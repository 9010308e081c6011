"""The depth profiles of real GPT-2, BERT and T5, fresh and trained."""

from collections.abc import Callable
from functools import partial

import numpy as np

from normprobe.checkpoints import Request, inspect_model
from normprobe.errors import NormProbeError
from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import STREAM, along
from normprobe.studies.readings import VANISHING, by_block, first_over_last, last_over_first
from normprobe.studies.study import CannotMeasureError, Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

SOURCES = {
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
}
_STATES = ("trained", "fresh")
_STACKS = (("GPT-2", "first"), ("BERT", "first"), ("T5", "first"), ("T5", "last"))
_TITLES = ("GPT-2 (Pre-LN)", "BERT (Post-LN)", "T5 encoder (pre-norm)", "T5 decoder (pre-norm)")


def _measure(model: str, state: str, trial: Trial) -> Readings:
    request = Request([SOURCES[model]], state == "fresh", seed=trial.seed, device=trial.device)
    try:
        run = trial.keep(inspect_model(request))
    except NormProbeError as error:
        raise CannotMeasureError(f"{SOURCES[model]} cannot be loaded: {error}") from error
    if "grad_norm" not in run.metrics:
        raise CannotMeasureError(f"{SOURCES[model]} cannot be run: {run.info.notes[0]}")
    return {
        f"{metric} {end}": by_block(run, metric, stack=stack)
        for metric in ("grad_norm", "act_rms")
        for end, stack in (("first", 0), ("last", -1))
    }


def _ratio(ratio: Callable[[Floats], Floats], arm: str, metric: str, data: Data) -> Floats:
    return ratio(data[arm][f"{metric} first"])


def _lowest_ratio(data: Data) -> Floats:
    profiles = [data[f"{m} {state}"][f"grad_norm {end}"] for m, end in _STACKS for state in _STATES]
    lowest: Floats = np.min([first_over_last(profile) for profile in profiles], axis=0)
    return lowest


def _charts(data: Data) -> list[Chart]:
    def chart(name: str, title: str, metric: str, y: Axis) -> Chart:
        panels = [
            along(label, {s: data[f"{model} {s}"][f"{metric} {end}"] for s in _STATES}, y)
            for label, (model, end) in zip(_TITLES, _STACKS, strict=True)
        ]
        return Chart(name, title, panels, "Fresh weights are those at initialization.")

    return [
        chart("pretrained", "Gradient by depth", "grad_norm", Axis("block gradient norm", "log")),
        chart("stream", "Residual stream by depth", "act_rms", STREAM),
    ]


STUDY = Study(
    id="pretrained",
    claim="Real models show the same profiles: a pre-norm stream grows with depth and favours "
    "early blocks at initialization, a Post-LN encoder's stays level, and none of them vanishes.",
    source="Xiong et al. 2020, arXiv:2002.04745; Liu et al. 2020, arXiv:2004.08249",
    arms={f"{m} {state}": partial(_measure, m, state) for m in SOURCES for state in _STATES},
    criteria=[
        Criterion(
            "Fresh GPT-2: first block's gradient over the last's",
            partial(_ratio, first_over_last, "GPT-2 fresh", "grad_norm"),
            above=2,
        ),
        Criterion(
            "Fresh T5 encoder: the same",
            partial(_ratio, first_over_last, "T5 fresh", "grad_norm"),
            above=2,
        ),
        Criterion(
            "Trained GPT-2: last block's stream RMS over the first's",
            partial(_ratio, last_over_first, "GPT-2 trained", "act_rms"),
            above=2,
        ),
        Criterion(
            "Trained T5 encoder: the same",
            partial(_ratio, last_over_first, "T5 trained", "act_rms"),
            above=2,
        ),
        Criterion(
            "Trained BERT: the same",
            partial(_ratio, last_over_first, "BERT trained", "act_rms"),
            above=0.5,
            below=2,
        ),
        Criterion(
            "First over last gradient, the lowest of all stacks, fresh and trained",
            _lowest_ratio,
            above=VANISHING,
        ),
    ],
    measured="Fresh, the first block gets {0}× the last's gradient in GPT-2 and {1}× in T5's "
    "encoder. Trained, the stream grows {2}× in GPT-2, {3}× in T5's encoder and {4}× in BERT. The "
    "lowest first-over-last gradient of any stack is {5}.",
    charts=_charts,
    setting=f"{', '.join(SOURCES.values())}, as the inspect command measures them with and without "
    "--init, each with its own tokenizer, batch and loss. The scale does not change these models.",
    differences=[
        "The gradient is that of all of a block's parameters.",
        "T5-small has only 6 blocks a stack, and the mismatch grows with depth.",
        "Fresh weights are drawn by transformers, which need not match the original training code.",
        "For a trained model, the seed changes only what inspect draws at random for its batch.",
    ],
)
