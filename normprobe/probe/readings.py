"""Reads one activation, and later its gradient, on the part that this rank holds."""

import math
from dataclasses import dataclass

from torch import Tensor

from normprobe.probe import activations, shards
from normprobe.probe.hooks import ModuleHook
from normprobe.probe.tally import Statistics
from normprobe.structure import Point
from normprobe.tensors import Scalar

_WHICH_MASK = "it is unclear which padding mask applies to it, or along which axes"
_SPLIT_TOKENS = "its padded tokens are spread over ranks"


@dataclass(eq=False, slots=True)
class Reading:
    """What was read at one call's output, or at the input of a norm."""

    point: Point
    statistics: Statistics
    is_input: bool = False
    #: A padding mask fits it, even if nothing was padded.
    masked: bool = False
    #: False at padding.
    real: Tensor | None = None
    #: Why it could not be read.
    withheld: str | None = None
    #: How many of the pass's attention readings came before it.
    attentions: int = 0
    gradient: Scalar | None = None
    gradients_counted: int = 0

    def read_scale(self, hook: ModuleHook, x: Tensor) -> Tensor | None:
        """Returns the values that were read, if any."""
        local, fits = shards.local_part(x), hook.fitting_masks(x)
        if local is None:
            self.withheld = shards.PARTIAL
        elif len(fits) > 1:
            self.withheld = _WHICH_MASK
        elif fits and local.shape[:-1] != x.shape[:-1]:
            self.withheld = _SPLIT_TOKENS
        elif local.numel():
            self.masked = bool(fits)
            if fits and not (local.is_cpu and bool(fits[0].all())):
                self.real = fits[0].to(local.device)
            self.statistics = activations.scale_statistics(local, self.real)
            return local
        return None

    def read_stream(self, hook: ModuleHook, local: Tensor, given: Tensor | None) -> None:
        """The detail tier of a block's output. `given` is the input of the hooked module."""
        before = shards.local_part(given) if hook.is_block and given is not None else None
        tokens_first = hook.order == "tokens"
        self.statistics |= activations.block_statistics(local, self.real, before, tokens_first)

    def read_gradient(self, gradient: Tensor, tensor_parallel: int) -> None:
        if (local := shards.local_part(gradient)) is not None:
            self.gradient = activations.masked_norm(local, self.real)
            # Tensor-parallel ranks that hold the same values must add up to one copy.
            if (replicas := tensor_parallel / shards.shard_count(gradient)) != 1:
                self.gradient = self.gradient / math.sqrt(replicas)
