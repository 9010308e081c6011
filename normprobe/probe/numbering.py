"""Gives steps their numbers, across restarts and rewinds."""

from collections.abc import Callable

from torch.optim import Optimizer

from normprobe.probe.optimizers import Optimizers, steps_taken


class Numbering:
    def __init__(self, start_step: int | None, optimizers: Optimizers) -> None:
        self._start_step = start_step
        self._optimizers = optimizers
        self._next: int | None = None
        #: The first step's number, and the optimizers' counts then.
        self._first = 0
        self._counts_at_first: dict[Optimizer, int] = {}
        #: The optimizer's state may have changed, so the next number has to be looked up.
        self.unsettled = True

    def take(self) -> int:
        assert self._next is not None
        self._next += 1
        return self._next - 1

    def settle(self, uncounted_steps: Callable[[Optimizer], list[int]]) -> int:
        """The next step's number. It is read late, since state may be loaded after attaching."""
        counts = {o: n for o in self._optimizers.all if (n := steps_taken(o)) is not None}
        if self._next is None and self._start_step is not None:
            self._first, self._counts_at_first = self._start_step, counts
            self._next = self._start_step
        elif counts or self._next is None:
            self._next = 0
            for optimizer, count in counts.items():
                step = self._first + count - self._counts_at_first.get(optimizer, 0)
                for uncounted in uncounted_steps(optimizer) if count else ():
                    step += self._first <= uncounted < step
                self._next = max(self._next, step)
        self.unsettled = False
        return self._next

    def continue_at(self, step: int) -> None:
        self._next = step
