"""The life of a step: passes, then backwards, then the update, then the record."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from normprobe.probe import private, scaling
from normprobe.probe.guard import guarded
from normprobe.probe.model import ModelReader
from normprobe.probe.numbering import Numbering
from normprobe.probe.optimizers import Optimizers, learning_rates, parameters_of
from normprobe.probe.outlet import Outlet, Sink
from normprobe.probe.ranks import Ranks, in_a_job
from normprobe.probe.schedule import Schedule, Tier
from normprobe.probe.tally import Statistics, logged
from normprobe.probe.values import ACTIVATION_GRADIENTS, PARAMETER_GRADIENTS, StepReport
from normprobe.record import MODEL, Info
from normprobe.tensors import Scalar

_NO_BACKWARD = "no backward() filled the gradients, which may have come from autograd.grad"
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class _Step:
    """The step under way."""

    def __init__(self, number: int, tier: Tier) -> None:
        self.report = StepReport(number, tier)
        #: What the backwards so far have counted. `zero_grad` without a step discards it.
        self.passes = StepReport(number, tier)
        #: The loss logged since the last forward, which shares the fate of that batch.
        self.latest = StepReport(number, tier)
        self.gradients: StepReport | None = None
        #: Optimizers step inside backward, so each one's gradients are read as it does.
        self.piecemeal = False
        self.backwards = 0
        self.has_run = False
        #: Scalars logged before anything had run, as at the top of a loop.
        self.logged_first: set[str] = set()
        self.scale: Scalar | None = None
        self.weights_read = False
        self.stepped: set[Optimizer] = set()


class Session:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        *,
        info: Info,
        schedule: Schedule,
        folder: Path | None = None,
        scaler: Any = None,
        blocks: Sequence[Sequence[nn.Module]] | None = None,
        start_step: int | None = None,
        sinks: Sequence[Sink] = (),
    ) -> None:
        self._optimizers, self._schedule, self._scaler = optimizers, schedule, scaler
        self._numbering = Numbering(start_step, optimizers)
        self._copies_weights = info.kind == "training"
        self._step: _Step | None = None
        self._last: _Step | None = None
        self._in_backward = self._accumulated = False
        self._scaled_backward: tuple[int, Any] | None = None
        self._scaler_steps: Optimizer | None = None
        self._attached = True
        with ExitStack() as undo:
            self._model = ModelReader(model, blocks, optimizers, self)
            undo.callback(self._model.close)
            layout = self._model.layout()
            names = " ".join(site.name for site in layout.of_kind("parameter"))
            self._ranks_key = info.kind, hashlib.sha256(names.encode()).hexdigest()
            self.outlet = Outlet(layout, info, folder, sinks, self._join_ranks())
            # Also when the interpreter exits, or the model is gone.
            undo.callback(weakref.finalize(self, self.outlet.close))
            undo.callback(weakref.finalize(self, _close_at_exit, weakref.ref(self)).detach)
            for remove in optimizers.attach(self):
                undo.callback(remove)
            undo.enter_context(scaling.listening(weakref.ref(self)))
            undo.enter_context(private.compiler_sees_hooks())
            self._undo = undo.pop_all()
        _sessions.add(self)

    @property
    def listening(self) -> bool:
        return self._attached and not self._optimizers.searching

    def fault(self, error: Exception) -> None:
        self.outlet.fault(error, self._step.report.step if self._step else None)

    def close(self) -> None:
        if self in _sessions:
            _sessions.discard(self)
            with self._undo:
                if self._step is not None and self._step.stepped:
                    self.finish_step()
                self._keep_fatal_step()
                if self._last is None and self._step is not None and self._step.backwards > 1:
                    self.outlet.saw_no_step()
                self._attached = False

    @guarded
    def _keep_fatal_step(self) -> None:
        """Loops often stop at a NaN before the update, and that step is the one to see."""
        if (step := self._step) is None or self.outlet.ranks is not None:
            return
        self._model.activations.count_last_pass(step.passes)
        # Under a scaler, gradients overflow by design.
        parts = step.latest, step.passes, step.gradients if step.scale is None else None
        if any(part.tally.holds_nan() for part in parts if part is not None):
            step.report.notes.append(
                f"Training stopped in step {step.report.step}, before its update."
            )
            if not step.weights_read:
                self._model.parameters.read_weights(step.report, keep_copy=False)
            self.finish_step()

    @guarded
    def log(self, name: str, value: Scalar) -> None:
        statistics: Statistics = {logged(name): value, f"{logged(name)}/n": 1.0}
        # Between an update and the next pass, a scalar belongs to the step just finished,
        # unless the loop has shown that it logs this name ahead of the pass.
        if self._step is None and self._last is not None and name not in self._last.logged_first:
            self.outlet.log_late(self._last.report, statistics)
        else:
            step = self._begin()
            if not step.has_run:
                step.logged_first.add(name)
            (step.latest if name == "loss" else step.report).tally.add(MODEL, statistics)

    def forward_begins(self) -> Tier:
        self._in_backward = False  # In case the last one raised.
        self._optimizers.reset()
        step = self._begin_anew()
        step.passes.absorb(step.latest)
        step.latest = StepReport(step.report.step, step.report.tier)
        return step.report.tier

    @guarded
    def gradient_accumulated(self) -> None:
        self.backward_seen()
        self._accumulated = True

    @property
    def awaits_gradient(self) -> bool:
        return not (self._in_backward and self._accumulated)

    def backward_seen(self) -> None:
        if self._in_backward:
            return
        self._in_backward, self._accumulated = True, private.backward_accumulates()
        private.after_backward(self._backward_ends)
        self._model.activations.close_pass()
        if self._model.parameters.some_are_lazy:
            self._model.refresh()  # The pass may have given them their shapes.
        step = self._begin_anew()
        if self._model.parameters.gradients_were_discarded():
            step.passes = StepReport(step.report.step, step.report.tier)
            step.gradients = None
        task, scaler = self._scaled_backward or (None, None)
        if self._scaler is not None or task == private.backward_task():
            scaler = self._scaler or scaler
            if getattr(scaler, "is_enabled", lambda: True)():
                step.scale = private.current_scale(scaler)

    @guarded
    def _backward_ends(self) -> None:
        self._in_backward = False
        step = self._step if self._accumulated else None
        self._model.activations.end_backward(step.passes if step else None)
        if step is not None and step.piecemeal:
            self._finish_if_all_stepped(step)
        elif step is not None:
            step.backwards += 1
            self._read_gradients(step)
            if not self._optimizers.all:
                self._read_weights(step)

    def scaled_backward_begins(self, scaler: Any) -> None:
        self._scaled_backward = private.backward_task(), scaler

    @guarded
    def scaler_will_step(self, scaler: Any, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers.all:
            self._begin().scale = private.current_scale(scaler)
            self._scaler_steps = optimizer

    @guarded
    def scaler_has_stepped(self, optimizer: Optimizer) -> None:
        if optimizer is self._scaler_steps:  # So the scaler never called it.
            self._begin().report.tally.add(MODEL, {"skipped": 1.0})
            self.update_begins(optimizer)
            self.update_ends(optimizer)

    @guarded
    def update_begins(self, optimizer: Optimizer) -> None:
        self._scaler_steps = None
        if private.backward_task() >= 0:
            self.gradient_accumulated()
        if self._step is not None and optimizer in self._step.stepped:
            self.finish_step()
        step = self._begin()
        rates = learning_rates(optimizer)
        step.report.tally.add_many("lr", [MODEL] * len(rates), rates)
        self._read_weights(step)

    @guarded
    def gradients_are_final(self, optimizer: Optimizer) -> None:
        step = self._begin()
        # A fused optimizer unscales and skips inside its kernel, as these tell it to.
        scale, overflowed = (getattr(optimizer, n, None) for n in ("grad_scale", "found_inf"))
        if overflowed is not None:
            step.report.tally.add(MODEL, {"skipped": (overflowed > 0).double().reshape(())})
        if step.scale is None and scale is not None:
            step.scale = scale.double().reshape(())
        read_applied, optimized = self._model.parameters.read_applied, parameters_of(optimizer)
        if step.piecemeal or private.backward_task() >= 0:
            step.piecemeal, step.gradients = True, StepReport(step.report.step, step.report.tier)
            read_applied(step.report.tally, "grad_norm", optimized, None)
        elif step.gradients is None:
            # No backward was seen, so these gradients are all that there is to know.
            step.scale = scale if scale is None else step.scale
            step.report.unseen_because = _NO_BACKWARD
            self._read_gradients(step)
        elif step.report.tier >= Tier.FULL:
            read_applied(step.report.tally, "applied_grad_norm", optimized, scale)

    @guarded
    def update_ends(self, optimizer: Optimizer) -> None:
        step = self._begin()
        step.stepped.add(optimizer)
        if private.backward_task() < 0:
            self._finish_if_all_stepped(step)

    def _finish_if_all_stepped(self, step: _Step) -> None:
        if len(step.stepped) == len(self._optimizers.all):
            self.finish_step()

    def count_changed(self) -> None:
        self._numbering.unsettled = True

    @guarded
    def step_by_hand(self) -> None:
        if self._optimizers.all and (self._step is None or self._step.gradients is None):
            return  # The optimizer's own step has done it.
        step = self._begin()
        if step.gradients is None:
            self._read_gradients(step)
        if not step.weights_read and step.report.tier >= Tier.FULL:
            self._model.parameters.read_weights(step.report, keep_copy=False)
        self.finish_step()

    @guarded
    def finish_step(self) -> None:
        step, self._step, self._in_backward = self._step, None, False
        if step is None:
            return
        report, self._last = step.report, step
        try:
            for part in filter(None, (step.passes, step.latest, step.gradients)):
                report.absorb(part)
            if step.scale is not None:
                report.tally.add(MODEL, {"loss_scale": step.scale})
                if step.stepped:
                    report.tally.add(MODEL, {"skipped": 0.0})
            elif self._optimizers.scale_themselves:
                _withhold_gradients(report)
            if 0 < len(step.stepped) < len(self._optimizers.all):
                self._model.parameters.forget_gradients(report, self._optimizers.idle(step.stepped))
            self._model.end_step(report, updated=bool(step.stepped))
        finally:
            step.passes = step.latest = step.gradients = StepReport(report.step, report.tier)
            self.outlet.submit(report)

    def _begin_anew(self) -> _Step:
        """Work after some of the optimizers have stepped, as in a GAN, belongs to a new step."""
        if self._step is not None and self._step.stepped:
            self.finish_step()
        step = self._begin()
        step.has_run = True
        return step

    def _begin(self) -> _Step:
        if self._step is None:
            restarts = self._numbering.unsettled
            if restarts:
                self._settle_numbering()
            number = self._numbering.take()
            tier = Tier.DETAIL if self._last is None else self._schedule.tier(number)
            self._step = _Step(number, tier)
            self._step.report.restarts = restarts
            self._model.refresh()
            self.outlet.release()
        return self._step

    def _join_ranks(self) -> Ranks | None:
        return Ranks(*self._ranks_key) if in_a_job() else None

    def _settle_numbering(self) -> None:
        if self._last is None:
            self.outlet.meet(self.outlet.ranks or self._join_ranks())
        step = self._numbering.settle(self._uncounted_steps)
        if (ranks := self.outlet.ranks) is not None and ranks.together:
            self._numbering.continue_at(ranks.agree_on_step(step))

    def _uncounted_steps(self, optimizer: Optimizer) -> list[int]:
        """The steps so far that a scaler kept from the optimizer, or that others took alone."""
        run = self.outlet.run()
        steps, skipped = run.table("skipped").series(MODEL)
        uncounted = set(steps[skipped > 0].tolist())
        names = self._model.parameters.names_of(parameters_of(optimizer))
        if len(self._optimizers.all) > 1 and len((own := run.table("grad_norm", names)).steps):
            uncounted |= {*run.steps.tolist()} - {*own.steps[own.present.any(axis=1)].tolist()}
        return sorted(uncounted)

    def _read_gradients(self, step: _Step) -> None:
        step.gradients = StepReport(step.report.step, step.report.tier)
        step.gradients = self._model.parameters.read_gradients(step.report.step, step.report.tier)

    def _read_weights(self, step: _Step) -> None:
        if step.weights_read:
            return
        step.weights_read = True
        if step.report.tier >= Tier.FULL:
            self._model.parameters.read_weights(step.report, keep_copy=self._copies_weights)
        elif (
            self.outlet.ranks is None and step.gradients and step.gradients.tally.shows_nonfinite()
        ):
            # Tells a NaN that was in the weights from one that arose in the pass.
            self._model.parameters.read_weights(step.report, keep_copy=False)


def _close_at_exit(reference: "weakref.ref[Session]") -> None:
    if (session := reference()) is not None:
        session.close()


def _withhold_gradients(report: StepReport) -> None:
    reason = "the optimizer scales the loss itself, by an unknown factor; pass scaler="
    for metric in (*PARAMETER_GRADIENTS, *ACTIVATION_GRADIENTS, "clip_factor"):
        report.tally.drop(metric)
        report.missing[MODEL, metric] = reason
    report.tally.drop("applied_grad_norm")


@contextmanager
def other_sessions_paused() -> Iterator[None]:
    """A snapshot's pass is no part of any run that is being recorded."""
    paused = [session for session in _sessions if session._attached]
    for session in paused:
        session._attached = False
    try:
        yield
    finally:
        for session in paused:
            session._attached = True
