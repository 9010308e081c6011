"""A sink for TensorBoard."""

from os import PathLike, fspath

from torch.utils.tensorboard import SummaryWriter


class TensorBoardSink:
    """`Probe(..., sinks=[TensorBoardSink("runs/tb")])`. Takes a folder, or your own writer."""

    def __init__(self, target: str | PathLike[str] | SummaryWriter) -> None:
        self._target = target
        self._writer = target if isinstance(target, SummaryWriter) else None

    def __call__(self, scalars: dict[str, float]) -> None:
        # Opened at the first step, so that ranks which record nothing leave no empty files.
        if self._writer is None and not isinstance(self._target, SummaryWriter):
            self._writer = SummaryWriter(fspath(self._target))
        assert self._writer is not None
        for name, value in scalars.items():
            if name != "step":
                self._writer.add_scalar(name, value, int(scalars["step"]))

    def close(self) -> None:
        if self._writer is self._target:
            self._writer.flush()
        elif self._writer is not None:
            self._writer.close()
            self._writer = None
