"""What a study measures with: models, batches and the probe, at one seed and one scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from normprobe.checkpoints.text import describe_text, read_text
from normprobe.probe import snapshot
from normprobe.record import Run
from normprobe.reference import Config, Transformer, Variant
from normprobe.studies.corpus import BATCH, OBJECTIVES, Batch, Corpus
from normprobe.studies.training import Recipe, train

_HELD_OUT_BATCHES = 8


@dataclass(frozen=True)
class Scale:
    """Studies are written at the standard scale. The others change every size alike."""

    #: What a reader of the results needs to know.
    caveat: str = ""
    depth: Callable[[int], int] = lambda depth: depth
    width: Callable[[int], int] = lambda width: width
    steps: Callable[[int], int] = lambda steps: steps
    batch: Callable[[int], int] = lambda size: size
    seeds: Callable[[int], int] = lambda seeds: seeds


SCALES = {
    "toy": Scale(
        "This is the toy scale, which only shows that a study runs: its models have a few narrow "
        "blocks and train for a few steps, so its verdicts say nothing about the papers.",
        depth=lambda depth: 2 + depth // 12,
        width=lambda width: max(8, width // 8),
        steps=lambda steps: min(steps, 6),
        batch=lambda size: 2,
        seeds=lambda seeds: 1,
    ),
    "standard": Scale(),
    "large": Scale(
        "This is the large scale: models are 4 times as wide and batches 4 times as large as each "
        "study's setting says, with 2 more seeds.",
        width=lambda width: 4 * width,
        batch=lambda size: 4 * size,
        seeds=lambda seeds: seeds + 2,
    ),
}


@cache
def _corpus(vocabulary: int) -> Corpus:
    return Corpus(read_text(None), vocabulary)


@dataclass
class Trial:
    """Arms with the same seed get the same initial draws and the same batches."""

    seed: int
    scale: Scale = SCALES["standard"]
    device: str = "cpu"
    #: The first run made, which may be stored beside the study's page.
    first_run: Run | None = field(default=None, init=False)

    def model(
        self, variant: str | Variant, depth: int = 12, width: int = 64, **config: Any
    ) -> Transformer:
        """`config` holds further fields of `Config`."""
        shape = Config(depth=self.scale.depth(depth), width=self.scale.width(width), **config)
        sample = next(self._batches(shape, BATCH)).inputs
        return Transformer(variant, shape, seed=self.seed, sample=sample).to(self.device)

    def batch(self, model: Transformer) -> Batch:
        """The same batch at every call."""
        return next(self._batches(model.config, BATCH)).to(self.device)

    def snapshot(self, model: Transformer, batch: Batch | None = None) -> Run:
        run = snapshot(model, (batch or self.batch(model)).loss)
        return self.keep(run if batch else _described(run, model))

    def train(self, model: Transformer, recipe: Recipe, batch_size: int = BATCH) -> Run:
        batches = self._batches(model.config, batch_size)
        run = self.train_on(model, lambda: next(batches).to(self.device).loss(model), recipe)
        return _described(run, model)

    def train_on(self, model: nn.Module, next_loss: Callable[[], Tensor], recipe: Recipe) -> Run:
        steps = self.scale.steps(recipe.steps)
        detail_every = recipe.detail_every and max(1, recipe.detail_every * steps // recipe.steps)
        warm_up = recipe.warm_up * steps // recipe.steps
        recipe = replace(recipe, steps=steps, warm_up=warm_up, detail_every=detail_every)
        run = train(model, next_loss, recipe)
        run.info.notes.append(f"Trained for {recipe}.")
        return self.keep(run)

    @torch.no_grad()
    def gain(self, model: Transformer) -> float:
        """Nats a token by which the model beats token frequencies on held-out text.

        A model whose training collapsed gains about 0.
        """
        batches = self._batches(model.config, BATCH, held_out=True)
        baseline = _corpus(model.config.vocabulary).unigram_loss
        model.eval()
        gains = [
            baseline(batch) - float(batch.to(self.device).loss(model))
            for batch in islice(batches, self.scale.batch(_HELD_OUT_BATCHES))
        ]
        model.train()
        return sum(gains) / len(gains)

    def generator(self) -> torch.Generator:
        """For a study's own draws, apart from those of the model."""
        return torch.Generator().manual_seed(1_000_000 + self.seed)

    def keep(self, run: Run) -> Run:
        run.info.seed = self.seed
        self.first_run = self.first_run or run
        return run

    def _batches(self, config: Config, size: int, held_out: bool = False) -> Iterator[Batch]:
        corpus = _corpus(config.vocabulary)
        return corpus.batches(config.stack, self.scale.batch(size), self.seed, held_out=held_out)


def _described(run: Run, model: Transformer) -> Run:
    run.info.model = f"{model.variant.name}, {model.config}"
    run.info.data = f"{OBJECTIVES[model.config.stack]}; {describe_text(None)}"
    return run
