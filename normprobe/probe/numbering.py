"""Gives steps their numbers, across restarts and rewinds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from normprobe.probe.optimizers import Optimizers


class Numbering:
    def __init__(self, start_step: int | None, optimizers: Optimizers) -> None:
        self._start_step = start_step
        self._optimizers = optimizers
        self._next: int | None = None
        #: The first step's number, and the optimizer's count then.
        self._origin = (0, 0)
        #: The optimizer's state may have changed, so the next number has to be looked up.
        self.unsettled = True

    def take(self) -> int:
        assert self._next is not None
        self._next += 1
        return self._next - 1

    def settle(self, skipped_steps: Callable[[], NDArray[np.int64]]) -> int:
        """The next step's number. It is read late, since state may be loaded after attaching."""
        taken = self._optimizers.steps_taken()
        if self._next is None and self._start_step is not None:
            self._origin = (self._start_step, taken or 0)
            self._next = self._start_step
        elif taken is not None or self._next is None:
            first, taken_at_first = self._origin
            self._next = max(first + (taken or 0) - taken_at_first, 0)
            # An optimizer does not count the steps that a scaler kept from it.
            for skipped in skipped_steps().tolist() if taken else ():
                self._next += first <= skipped < self._next
        self.unsettled = False
        return self._next

    def continue_at(self, step: int) -> None:
        self._next = step
