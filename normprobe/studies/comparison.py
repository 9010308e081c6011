"""Variants side by side at one shape, with the same initial draws and the same batches."""

import math
from collections.abc import Sequence
from pathlib import Path

from normprobe.checkpoints import usable_device
from normprobe.checkpoints.text import describe_text, read_text
from normprobe.errors import NormProbeError
from normprobe.probe import snapshot
from normprobe.record import Run, erase_run
from normprobe.record.storage import holds_run
from normprobe.reference import VARIANTS, Config, Transformer, Variant, find_variant
from normprobe.studies.corpus import BATCH, LENGTH, OBJECTIVES, Corpus
from normprobe.studies.jobs import OnProgress
from normprobe.studies.machine import memory_bytes
from normprobe.studies.training import Recipe, train

MOST_BLOCKS = 1000
_HEAD_WIDTH = 64
_FEWEST_HEADS = 4


def usual_heads(width: int) -> int:
    """Heads 64 wide, or 4 in a narrow model; fewer where the width does not divide."""
    if width % _HEAD_WIDTH == 0 and width >= _HEAD_WIDTH * _FEWEST_HEADS:
        return width // _HEAD_WIDTH
    return math.gcd(width, _FEWEST_HEADS)


def leak_notes(names: Sequence[str], config: Config) -> list[str]:
    return [
        f"{name} leaks future tokens in a causal stack, because its statistics run over time. Its "
        "loss is not a fair one."
        for name in names
        if find_variant(name).leaks and config.has_decoder
    ]


def compare_variants(
    names: Sequence[str],
    config: Config,
    recipe: Recipe | None = None,
    *,
    text: Path | None = None,
    seed: int = 0,
    device: str = "cpu",
    on_progress: OnProgress = lambda stage, done, total: None,
) -> list[Run]:
    """One run for each variant: of training under `recipe`, or with none a snapshot."""
    variants = list(dict.fromkeys(find_variant(name) for name in names))
    for variant in variants:
        variant.check(config)
    _require_room(config, recipe, on_cpu=usable_device(device).type == "cpu")
    corpus = Corpus(read_text(text), config.vocabulary)
    steps = recipe.steps if recipe else 1

    def measure(index: int, variant: Variant) -> Run:
        def advance(step: int) -> None:
            on_progress(variant.name, index * steps + step, len(variants) * steps)

        advance(0)
        first = next(corpus.batches(config.stack, BATCH, seed))
        model = Transformer(variant, config, seed=seed, sample=first.inputs).to(device)
        if recipe is None:
            return snapshot(model, first.to(device).loss)
        batches = corpus.batches(config.stack, BATCH, seed)
        return train(model, lambda: next(batches).to(device).loss(model), recipe, advance)

    runs = [measure(index, variant) for index, variant in enumerate(variants)]
    data = f"{BATCH} × {LENGTH} tokens of {describe_text(text)}, {OBJECTIVES[config.stack]}"
    for variant, run in zip(variants, runs, strict=True):
        info = run.info
        info.name, info.seed, info.weights = variant.name, seed, "initial"
        info.model = f"{config}; {variant.summary} ({variant.citation})"
        info.data = f"{data}; {recipe}" if recipe else data
        info.notes += leak_notes([variant.name], config)
    return runs


def store_runs(runs: Sequence[Run], folder: Path, *, overwrite: bool) -> None:
    """One run goes into `folder`, and several into a subfolder each."""
    places = [folder / run.info.name if len(runs) > 1 else folder for run in runs]
    for run, place in zip(runs, places, strict=True):
        run.save(place, overwrite=overwrite)
    # A run of the comparison that this one replaces would otherwise pass for one of its own.
    for place in (folder, *(folder / name for name in VARIANTS)):
        if overwrite and place not in places and holds_run(place):
            erase_run(place)


def _require_room(config: Config, recipe: Recipe | None, *, on_cpu: bool) -> None:
    if config.depth > MOST_BLOCKS:
        raise NormProbeError(f"The depth may be at most {MOST_BLOCKS:,}, not {config.depth:,}.")
    # The weights; where they are computed on, also gradients, and Adam's two moments.
    copies = 1 if not on_cpu else 4 if recipe else 2
    attentions = 3 if config.stack == "encoder-decoder" else 1
    ffns = config.has_encoder + config.has_decoder
    weights = (
        config.depth * config.width * (4 * attentions * config.width + 2 * ffns * config.ffn_width)
    )
    needed, present = 4 * copies * weights, memory_bytes()
    if needed > 0.7 * present:
        raise NormProbeError(
            f"This model needs over {needed / 1e9:,.0f} GB of memory, and this machine has "
            f"{present / 1e9:,.0f} GB. Choose a smaller --width."
        )
