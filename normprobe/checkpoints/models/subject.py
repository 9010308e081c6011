"""What a way of building models hands to the measurement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.errors import NormProbeError


class CannotRunError(NormProbeError):
    """The model cannot be built or run here, though its weights can still be read."""


@dataclass(frozen=True)
class Task:
    """A fixed batch and a loss on it."""

    loss: Callable[[Any], Tensor]
    #: The loss and the batch, in words.
    description: str
    synthetic: bool = False
    #: Batches made here have no padding. The user's own may.
    may_be_padded: bool = False


@dataclass
class Loaded:
    model: nn.Module
    #: Parameters that the checkpoint lacks. The loss must not depend on them.
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Builder(Protocol):
    #: Whether the code is a library's, whose models have parts that one stock loss leaves unused.
    stock: bool

    def load(self, checkpoint: Checkpoint | None) -> Loaded:
        """The model with the checkpoint's weights, or with fresh ones for None."""
        ...

    def task(self, model: nn.Module) -> Task: ...


def mismatch(checkpoint: Checkpoint, problem: str, names: list[str]) -> NormProbeError:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return NormProbeError(
        f"The weights in {checkpoint.name} do not match the model: {problem} "
        f"{', '.join(names[:3])}{more}. --weights-only reads the file without the model."
    )


def cause_of(error: BaseException) -> str:
    """An exception from a library or the user's code, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
