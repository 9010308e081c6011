"""One line in a Lightning Trainer."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor

from normprobe.integrations.callback import ProbeHolder


class ProbeCallback(ProbeHolder, Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[ProbeCallback(out="runs/base")])`. The result is in `.run`."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Lightning counts a step for each optimizer.
        step = trainer.global_step // max(len(trainer.optimizers), 1)
        self._attach(module, trainer.optimizers, step)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self.probe is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            # Lightning has divided what `training_step` returned by this.
            self.probe.log(loss=loss * trainer.accumulate_grad_batches)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._detach()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._detach()
