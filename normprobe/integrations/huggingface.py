"""One line in a Hugging Face Trainer."""

from typing import Any

from transformers import TrainerCallback

from normprobe.integrations.callback import ProbeHolder


class ProbeCallback(ProbeHolder, TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[ProbeCallback(out="runs/base")])`. The result is in `.run`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._attach(objects["model"], objects["optimizer"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._detach()
