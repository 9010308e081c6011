"""One ordinary training loop, with places where a recipe or a fault can step in."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

import normprobe
from benchmarks.faults.models import Family, batch_loss


def _nothing() -> None:
    pass


@dataclass
class Training:
    """Recipes and faults change these fields, and then `run` trains with a default probe."""

    family: Family
    model: nn.Module
    random: random.Random
    steps: int
    rate: float
    loss: Callable[[], Tensor]
    #: The share of `rate` to use at a step.
    schedule: Callable[[int], float] = lambda step: min((step + 1) / 20, 1)
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    groups: list[dict] | None = None
    precision: torch.dtype | None = None
    clip: float | None = 1.0
    before_forward: Callable[[], object] = _nothing
    after_update: Callable[[], object] = _nothing
    #: If set, the result is a scan of checkpoints, which this may first rearrange.
    checkpoints: Callable[[list[dict[str, Tensor]]], object] | None = None
    step: int = 0
    losses: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, family: Family, seed: int, steps: int) -> "Training":
        torch.manual_seed(seed)
        draw = random.Random(seed)
        rate = 5e-4 * 6 ** draw.random()
        self = cls(
            family, family.build(), draw, steps, rate, lambda: batch_loss(self.model, family.task)
        )
        return self

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.get_submodule(self.family.blocks)

    def run(self) -> normprobe.Run:
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = self.optimizer(self.groups or trainable, lr=self.rate)
        scaler = torch.amp.GradScaler("cpu", 2.0**22, enabled=self.precision == torch.float16)
        if self.checkpoints is not None:
            return self._series(optimizer, scaler)
        with normprobe.Probe(self.model, optimizer) as probe:
            for step in range(self.steps):
                self._train(step, optimizer, scaler, probe.log)
        return probe.run

    def _train(
        self,
        step: int,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        log: Callable[..., object],
    ) -> None:
        self.step = step
        for group in optimizer.param_groups:
            group["lr"] = self.rate * group.get("schedule", self.schedule)(step)
        with torch.no_grad():
            self.before_forward()
        with torch.autocast("cpu", self.precision, enabled=self.precision is not None):
            loss = self.loss()
        log(loss=loss)
        self.losses.append(loss.item())
        scaler.scale(loss).backward()
        if self.clip is not None:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        scaler.step(optimizer)
        scaler.update()
        self.model.zero_grad()
        with torch.no_grad():
            self.after_update()

    def _series(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
    ) -> normprobe.Run:
        states = []
        for step in range(self.steps):
            if step % 10 == 0:
                states.append({n: p.detach().clone() for n, p in self.model.named_parameters()})
            self._train(step, optimizer, scaler, lambda loss: None)
        self.checkpoints(states)
        with TemporaryDirectory() as folder:
            paths = [Path(folder, f"step{10 * index}.pt") for index in range(len(states))]
            for state, path in zip(states, paths, strict=True):
                torch.save(state, path)
            return normprobe.scan_checkpoints(paths)
