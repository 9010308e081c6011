"""Brings every rank's statistics to rank 0.

They travel through torch.distributed's key-value store, never by a collective, so the probe
cannot hang a job or disturb the order of its collectives, whichever ranks attach it.
"""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from normprobe.probe import private
from normprobe.probe.tally import Totals, merge_into
from normprobe.probe.values import ACTIVATION_GRADIENTS, PARAMETER_STATISTICS, StepReport
from normprobe.record import MODEL

#: How long to wait for other ranks: to attach at the first step, and to finish at the last.
PATIENCE_SECONDS = 10.0
_SHARD_ONLY = "it is sharded over ranks that the probe did not hear from"
_DIFFERS = (
    "it differs between ranks, as with pipeline stages, hand-made sharding, or gradients "
    "that are averaged only after backward; not supported"
)
_meetings: Counter[str] = Counter()


def in_a_job() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def launched_rank() -> int:
    """What the launcher says, for a process that has not joined its group yet."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


class Ranks:
    """The n-th probe of one `kind` on each rank meets the n-th on the others."""

    def __init__(self, kind: str, fingerprint: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        _meetings[kind] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"normprobe/{attempt}/{kind}/{_meetings[kind]}"
        self._store: Any = private.prefixed_store(prefix)
        self._store.set(f"hello/{self.rank}", fingerprint)
        self.together = False
        #: The ranks hold different parameters, as pipeline stages do.
        self.unalike = False
        self._sent = self._received = self._agreements = 0

    def meet(self) -> None:
        """Find out whether every rank has a probe. All that do reach the same answer."""
        hellos = [f"hello/{rank}" for rank in range(self.size)]
        wait_until(lambda: self._store.check(hellos) or self._store.check(["verdict"]))
        mine = "alone"
        if self._store.check(hellos):
            mine = "together" if len(set(self._store.multi_get(hellos))) == 1 else "unalike"
        verdict = self._store.compare_set("verdict", "", mine).decode()
        self.together, self.unalike = verdict == "together", verdict == "unalike"

    @property
    def is_lowest(self) -> bool:
        return not any(self._store.check([f"hello/{rank}"]) for rank in range(self.rank))

    def agree_on_step(self, step: int) -> int:
        """Rank 0's number, since only it has read the stored run."""
        self._agreements += 1
        return self._from_rank_0(f"start/{self._agreements}", step)

    def _from_rank_0(self, key: str, value: int) -> int:
        if self.rank == 0:
            self._store.set(key, str(value))
        elif wait_until(lambda: self._store.check([key])):
            return int(self._store.get(key))
        return value

    def send(self, totals: Totals) -> None:
        self._store.set(f"step/{self._sent}/{self.rank}", json.dumps(totals))
        self._sent += 1

    def have_sent(self) -> bool:
        return bool(self._store.check(self._next_keys()))

    def receive(self) -> list[Totals] | None:
        """The other ranks' totals for the next step, or None if some have not sent theirs."""
        keys, complete = self._next_keys(), self.have_sent()
        self._received += 1
        if not complete:
            return None
        received = [json.loads(text) for text in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        return received

    def finish(self) -> None:
        """Rank 0 says that the run is stored; the others wait for that, to be able to read it."""
        self._from_rank_0("done", 1)

    def _next_keys(self) -> list[str]:
        return [f"step/{self._received}/{rank}" for rank in range(1, self.size)]


def wait_until(condition: Callable[[], bool], seconds: float | None = None) -> bool:
    deadline = time.monotonic() + (seconds or PATIENCE_SECONDS)
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def merge_ranks(own: Totals, others: list[Totals], report: StepReport) -> None:
    """Merge the others' totals into `own`."""
    ranks = 1 + len(others)
    differing = False
    for totals in others:
        for statistic, by_site in totals.items():
            if statistic not in PARAMETER_STATISTICS:
                merge_into(own, statistic, by_site.items())
                continue
            merge_into(own, statistic, ((s, v) for s, v in by_site.items() if s in report.shards))
            for site, value in by_site.items():
                if site not in report.shards and not _same(value, own.get(statistic, {}).get(site)):
                    report.withhold(site, statistic.replace("applied_", ""), _DIFFERS)
                    differing = True
    for statistic in PARAMETER_STATISTICS:
        for site in report.shards.keys() & own.get(statistic, {}).keys():
            # Each shard was counted once for every rank that holds a replica of it.
            share = report.shards[site] / ranks
            own[statistic][site] *= share if statistic == "grad_l1" else math.sqrt(share)
    if differing:
        own.pop("applied_grad_norm", None)
        for statistic in ACTIVATION_GRADIENTS:
            for site in own.get(statistic, ()):
                report.withhold(site, statistic, "it is unknown how the ranks share the batch")


def keep_to_one_rank(own: Totals, report: StepReport, ranks: Ranks) -> None:
    """Drop what one rank cannot know, and label the rest."""
    report.notes.append(
        f"Measured on rank {ranks.rank} of {ranks.size} alone. Activations, their gradients and "
        "the loss are those of this rank's share of the batch. Parameter gradients are as this "
        "rank holds them after backward: under DDP, already averaged over all ranks."
    )
    for statistic in PARAMETER_STATISTICS:
        metric = statistic.replace("applied_", "")
        for site in report.shards.keys() & own.get(statistic, {}).keys():
            report.withhold(site, metric, _SHARD_ONLY)
        if ranks.unalike and statistic in own:
            report.withhold(MODEL, metric, "other ranks hold other parts of the model")
    if report.shards or ranks.unalike:
        own.pop("applied_grad_norm", None)


def _same(a: float, b: float | None) -> bool:
    if b is None:
        return False
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-12) or (
        not math.isfinite(a) and not math.isfinite(b)
    )
