"""The one training loop of every study, under the public probe."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from normprobe.errors import NormProbeError, NormProbeWarning
from normprobe.probe import Probe
from normprobe.record import Run

# As in the translation and language-model recipes that the papers share.
_BETAS = (0.9, 0.98)
_LARGEST_RATE = 1000


@dataclass(frozen=True)
class Recipe:
    """The rate rises linearly for `warm_up` steps and then stays. Nothing is clipped."""

    steps: int
    lr: float
    warm_up: int = 0
    weight_decay: float = 0.0
    optimizer: Literal["Adam", "SGD"] = "Adam"
    detail_every: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.lr <= _LARGEST_RATE:
            raise NormProbeError(
                f"The learning rate must be above 0 and at most {_LARGEST_RATE:,}, not {self.lr}."
            )

    def __str__(self) -> str:
        warm_up = f"{self.warm_up:,} warm-up steps" if self.warm_up else "no warm-up"
        decay = f", weight decay {self.weight_decay:g}" if self.weight_decay else ""
        return f"{self.steps:,} steps of {self.optimizer} at rate {self.lr:g}, {warm_up}{decay}"

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "SGD":
            return torch.optim.SGD(model.parameters(), self.lr, weight_decay=self.weight_decay)
        return torch.optim.AdamW(
            model.parameters(), self.lr, _BETAS, weight_decay=self.weight_decay, fused=True
        )


def train(
    model: nn.Module,
    next_loss: Callable[[], Tensor],
    recipe: Recipe,
    on_step: Callable[[int], None] = lambda step: None,
) -> Run:
    optimizer = recipe.build_optimizer(model)
    with (
        # Divergence is a result here, and the run records it.
        warnings.catch_warnings(action="ignore", category=NormProbeWarning),
        Probe(model, optimizer, detail_every=recipe.detail_every) as probe,
    ):
        for step in range(recipe.steps):
            optimizer.param_groups[0]["lr"] = recipe.lr * min(
                1, (step + 1) / max(recipe.warm_up, 1)
            )
            loss = next_loss()
            loss.backward()
            probe.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            on_step(step + 1)
    return probe.run
