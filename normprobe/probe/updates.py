"""The norm of an optimizer's update, from a copy of the weights taken just before it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normprobe.tensors import Scalar, distance, l2_norms

#: Trainable weights up to this size are copied whole.
EXACT_BYTES = 512 << 20
#: Beyond it, this many elements are shared out among the tensors.
SAMPLE_ELEMENTS = 1 << 24
_LEAST_SAMPLE = 4096


class WeightCopy:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.estimated = sum(weight.nbytes for weight in weights) > EXACT_BYTES
        quota = max(SAMPLE_ELEMENTS // max(len(weights), 1), _LEAST_SAMPLE)
        self._quota = quota if self.estimated else None
        samples = self._samples(weights)
        self._before = torch._foreach_clone(samples) if samples else ()

    def update_norms(self, weights: Sequence[Tensor]) -> list[Scalar]:
        """Uses up the copy."""
        before, after = self._before, self._samples(weights)
        # A difference of 16-bit floats would be rounded, so those are widened first.
        wide = [index for index, tensor in enumerate(before) if tensor.itemsize >= 4]
        if wide:
            torch._foreach_sub_([before[i] for i in wide], [after[i] for i in wide])
        exact = dict(zip(wide, l2_norms([before[i] for i in wide]), strict=True))
        norms = [
            exact[i] if i in exact else distance(before[i], after[i]) for i in range(len(after))
        ]
        if not self.estimated:
            return norms
        return [
            norm if sample is weight else norm * math.sqrt(weight.numel() / sample.numel())
            for norm, sample, weight in zip(norms, after, weights, strict=True)
        ]

    def _samples(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [*weights] if self._quota is None else [_sample(w, self._quota) for w in weights]


def _sample(weight: Tensor, quota: int) -> Tensor:
    """Evenly spaced elements. A stride coprime to the size visits all rows and columns alike."""
    if weight.numel() <= quota:
        return weight
    stride = -(-weight.numel() // quota)
    while math.gcd(stride, weight.numel()) > 1:
        stride += 1
    return weight.reshape(-1)[::stride]
