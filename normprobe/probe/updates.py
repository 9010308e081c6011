"""The norm of an optimizer's update, from a copy of the weights taken just before it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from normprobe.tensors import Scalar, distance, l2_norms, stack_norms

_Item = TypeVar("_Item")

#: Trainable weights up to this size are copied whole.
EXACT_BYTES = 512 << 20
#: Beyond it, this many elements are shared out among the tensors.
SAMPLE_ELEMENTS = 1 << 24
_LEAST_SAMPLE = 4096


class WeightCopy:
    """Room for the weights, or a sample of them. Those of one shape lie in one stack."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.estimated = sum(weight.nbytes for weight in weights) > EXACT_BYTES
        quota = max(SAMPLE_ELEMENTS // max(len(weights), 1), _LEAST_SAMPLE)
        self._quota = quota if self.estimated else None
        samples = self._samples(weights)
        alike: dict[object, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            alike[sample.device, sample.dtype, sample.shape].append(index)
        self._stacks = [
            (indices, samples[indices[0]].new_empty(len(indices), *samples[indices[0]].shape))
            for indices in alike.values()
        ]
        self._before = self._in_order(stack.unbind() for _, stack in self._stacks)
        self.on_cpu = all(stack.is_cpu for _, stack in self._stacks)
        self._narrow = [index for index, sample in enumerate(samples) if sample.itemsize < 4]

    def take(self, weights: Sequence[Tensor]) -> None:
        if weights:
            torch._foreach_copy_(self._before, self._samples(weights))

    def norms(self) -> list[Scalar]:
        if not self.on_cpu:
            return l2_norms(self._before)
        return self._in_order(stack_norms(stack) for _, stack in self._stacks)

    def update_norms(self, weights: Sequence[Tensor]) -> list[Scalar]:
        """Uses up what was taken."""
        after = self._samples(weights)
        # A difference of 16-bit floats would be rounded, so those are widened first.
        widened = {index: distance(self._before[index], after[index]) for index in self._narrow}
        if len(widened) < len(after):
            torch._foreach_sub_(self._before, after)
            widened = dict(enumerate(self.norms())) | widened
        norms = list(widened.values())
        if not self.estimated:
            return norms
        return [
            norm if sample is weight else norm * math.sqrt(weight.numel() / sample.numel())
            for norm, sample, weight in zip(norms, after, weights, strict=True)
        ]

    def _in_order(self, by_stack: Iterable[Iterable[_Item]]) -> list[_Item]:
        indices = chain.from_iterable(indices for indices, _ in self._stacks)
        items = dict(zip(indices, chain.from_iterable(by_stack), strict=True))
        return [items[index] for index in range(len(items))]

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
