"""Takes finished steps to the record and the sinks, without making training wait.

A step rests here until its values have come over from the device and from the other ranks. A
timer thread keeps that going, and the file fresh, while training is busy or stuck.
"""

import math
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normprobe.errors import NormProbeError, NormProbeWarning
from normprobe.probe.ranks import Ranks, keep_to_one_rank, launched_rank, merge_ranks, wait_until
from normprobe.probe.tally import Statistics, Totals
from normprobe.probe.values import StepReport, explain_gaps, metrics_of
from normprobe.record import MODEL, Info, Layout, Recorder, Run, load_run

Sink = Callable[[dict[str, float]], object]

_FLUSH_SECONDS = 1.0
# A finished step waits this long for a `log` call that follows `optimizer.step()`.
_HOLD_SECONDS = 2.0
_GLANCE_SECONDS = 0.25
# A rank that is this far behind has died or left.
_RANK_LAG_SECONDS = 120.0


class Outlet:
    def __init__(
        self,
        layout: Layout,
        info: Info,
        folder: Path | None,
        sinks: Sequence[Sink],
        ranks: Ranks | None,
    ) -> None:
        self.ranks = ranks
        self._folder = folder
        self._sinks = list(sinks)
        follows = ranks.rank if ranks else launched_rank()
        try:
            self._recorder = Recorder(layout, info, None if follows else folder)
        except OSError as error:
            raise NormProbeError(f"Cannot write to {folder}: {error.strerror}.") from error
        self._held: tuple[StepReport, float] | None = None
        self._waiting: deque[tuple[StepReport, float]] = deque()
        self._warned: set[str] = {"non-finite"} if info.kind == "snapshot" else set()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._process = os.getpid()
        if info.kind == "training":
            threading.Thread(target=self._keep_flushing, name="normprobe", daemon=True).start()

    @property
    def follows(self) -> bool:
        """Rank 0 records for this rank."""
        return self.ranks is not None and self.ranks.together and self.ranks.rank > 0

    def meet(self, ranks: Ranks | None) -> None:
        """Settle, before the first step, which rank writes the folder."""
        if ranks is not None:
            ranks.meet()
        with self._lock:
            self.ranks = ranks
            folder = self._folder if ranks is None or ranks.is_lowest else None
            if (folder is not None) != self._recorder.is_stored:
                self._recorder.close()
                self._recorder = Recorder(self._recorder.layout, self._recorder.info, folder)
            if self.follows:
                self._recorder.explain(MODEL, "*", "rank 0 holds the run of all ranks")

    def saw_no_step(self) -> None:
        cause = (
            "backward ran, but no step was seen. Pass the optimizer whose step() is called, or "
            "call probe.step() after each update."
        )
        with self._lock:
            self._recorder.explain(MODEL, "*", cause)
        self._warn("no step", f"Nothing was recorded: {cause}")

    def submit(self, report: StepReport) -> None:
        with self._lock:
            self.release()
            self._held = report, time.monotonic()

    def log_late(self, report: StepReport, statistics: Statistics) -> None:
        """Add scalars to a step that has been submitted."""
        with self._lock:
            if self._held is None:
                self._held = StepReport(report.step, report.tier, amends=True), time.monotonic()
            self._held[0].tally.add(MODEL, statistics)

    def release(self) -> None:
        """Nothing more will be logged to the last step."""
        with self._lock:
            if self._held is not None:
                held, self._held = self._held, None
                held[0].tally.fetch()
                self._waiting.append(held)
            self._pump(wait=False)

    def run(self) -> Run:
        with self._lock:
            if not self._closed.is_set():
                self.release()
                if self.ranks is not None and self.ranks.together:
                    # The others may be waiting for this rank, so it must not wait long for them.
                    wait_until(self._catches_up, _GLANCE_SECONDS)
                else:
                    self._pump(wait=True)
                self._flush()
            if self.follows and self._folder is not None:
                with suppress(NormProbeError):  # The folder may be on another machine.
                    return load_run(self._folder)
            return self._recorder.run()

    def close(self) -> None:
        if self._closed.is_set() or os.getpid() != self._process:
            return
        with self._lock:
            try:
                self.release()
                self._pump(wait=True)
                self._flush()
            finally:
                self._closed.set()
                with suppress(OSError):  # `_flush` has warned of it.
                    self._recorder.close()
            if self.ranks is not None and self.ranks.together:
                with suppress(RuntimeError):  # The store went away with the rank that hosts it.
                    self.ranks.finish()
            for sink in self._sinks:
                if callable(close := getattr(sink, "close", None)):
                    close()

    def fault(self, error: Exception, step: int | None) -> None:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        with self._lock:
            if "fault" not in self._warned:
                self._recorder.explain(MODEL, "*", f"some values were lost to {cause}", step)
        self._warn("fault", f"The probe hit a fault and left some values out. {cause}", error)

    def _warn(self, kind: str, message: str, cause: Exception | None = None) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warning = NormProbeWarning(f"normprobe: {message}")
            warning.__cause__ = cause
            warnings.warn(warning, stacklevel=2)

    def _keep_flushing(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            with self._lock:
                if self._closed.is_set():
                    return
                if self._held is not None and time.monotonic() - self._held[1] > _HOLD_SECONDS:
                    self.release()
                self._pump(wait=False)
                self._flush()

    def _flush(self) -> None:
        try:
            self._recorder.flush()
        except OSError as error:
            message = f"Cannot write to {self._folder}: {error}. Steps wait in memory meanwhile."
            self._warn("disk", message, error)

    def _catches_up(self) -> bool:
        self._pump(wait=False)
        return not self._waiting

    def _pump(self, *, wait: bool) -> None:
        """Deliver the steps that are complete, or with `wait`, all of them."""
        patient = wait
        while self._waiting:
            report, since = self._waiting[0]
            ranks = None if report.amends else self.ranks
            try:
                if patient:  # Ranks that miss one step are not waited for at the next.
                    patient = wait_until(partial(_others_have_sent, ranks))
                overdue = wait or time.monotonic() - since > _RANK_LAG_SECONDS
                if not (overdue or (report.tally.arrived and _others_have_sent(ranks))):
                    return
                self._deliver(self._waiting.popleft()[0], ranks)
            except NormProbeWarning:
                raise
            except Exception as error:
                if self._waiting and self._waiting[0][0] is report:
                    self._waiting.popleft()
                self.fault(error, report.step)

    def _deliver(self, report: StepReport, ranks: Ranks | None) -> None:
        totals = report.tally.totals()
        if not self.follows:
            self._record(report, totals, self._gather(report, totals, ranks) if ranks else 1)
        elif ranks is not None:
            ranks.send(totals)

    def _gather(self, report: StepReport, totals: Totals, ranks: Ranks) -> int:
        """Merge in the other ranks' totals, and return how many ranks that makes."""
        if ranks.together and (others := ranks.receive()) is not None:
            merge_ranks(totals, others, report)
            return ranks.size
        keep_to_one_rank(totals, report, ranks)
        if ranks.together:
            # Among steps of the whole batch, a share of it would read as a sudden change.
            report.notes.pop()
            report.missing[MODEL, "*"] = "other ranks sent nothing for this step"
            for statistic in totals.keys() - {
                "grad_norm",
                "param_norm",
                "update_norm",
                "loss_scale",
            }:
                del totals[statistic]
        return 1

    def _record(self, report: StepReport, totals: Totals, ranks: int) -> None:
        recorder = self._recorder
        if report.restarts:
            recorder.restart_at(report.step)
        if report.layout is not None:
            recorder.update_layout(report.layout, report.step)
        values = metrics_of(totals, report, ranks)
        if not report.amends:
            explain_gaps(values, report, recorder.layout)
        for (site, metric), reason in report.missing.items():
            recorder.explain(site, metric, reason, report.step)
        for note in report.notes:
            recorder.note(note)
        recorder.describe(**report.info)
        unknown = [(metric, site) for site, metric in report.unknown]
        keys, row = recorder.add_step(report.step, values, unknown)
        if self._sinks:
            self._feed_sinks(report.step, keys, row)
        if "non-finite" not in self._warned and not np.isfinite(row).all():
            self._announce_nonfinite(report.step, values)

    def _feed_sinks(self, step: int, keys: list[tuple[str, str]], row: NDArray[np.float64]) -> None:
        sites = self._recorder.layout.sites
        scalars: dict[str, float] = {"step": step} | {
            metric if site == MODEL else f"{metric}/{site}": value
            for (metric, site), value in zip(keys, row.tolist(), strict=True)
            if sites[site].kind in ("model", "block")
        }
        for sink in self._sinks:
            try:
                sink(dict(scalars))
            except Exception as error:
                self._warn("sink", f"A sink failed, and the run goes on. {error!r}", error)

    def _announce_nonfinite(self, step: int, values: dict[str, dict[str, float]]) -> None:
        places = {"param_norm": "weights of", "act_max": "output of", "loss": "loss of"}
        if not values.get("skipped", {}).get(MODEL):  # A scaler overflows gradients by design.
            places |= {"grad_norm": "gradient of", "update_norm": "update of"}
        layout = self._recorder.layout
        # Blocks before other sites, in forward order, so that the first is where it began.
        order = sorted(layout.sites.values(), key=lambda site: site.kind != "block")
        for metric, words in places.items():
            found = values.get(metric, {})
            if sites := [s.name for s in order if not math.isfinite(found.get(s.name, 0))]:
                site = sites[-1] if metric == "grad_norm" else sites[0]
                self._warn("non-finite", f"First NaN or inf at step {step}, in the {words} {site}.")
                return


def _others_have_sent(ranks: Ranks | None) -> bool:
    return ranks is None or not ranks.together or ranks.rank > 0 or ranks.have_sent()
