"""Follows passes through the hooked modules, and reads activations and their gradients."""

import functools
import math
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from normprobe.probe import compiled, private
from normprobe.probe.guard import guarded
from normprobe.probe.hooks import ModuleHook
from normprobe.probe.inner import InnerReader
from normprobe.probe.loss import loss_statistics
from normprobe.probe.passes import Pass, on_gradient
from normprobe.probe.plan import Plan
from normprobe.probe.readings import Reading
from normprobe.probe.schedule import Tier
from normprobe.probe.values import StepReport
from normprobe.probe.watcher import Watcher
from normprobe.record import MODEL
from normprobe.structure import (
    Point,
    Trace,
    is_join,
    leave_block,
    main_tensor,
    stream_terms,
    tensors_in,
)


class Host(Protocol):
    """The session, as the reader sees it."""

    @property
    def listening(self) -> bool: ...
    def fault(self, error: Exception) -> None: ...
    def forward_begins(self) -> Tier: ...
    def backward_seen(self) -> None: ...


@dataclass(slots=True)
class _Frame:
    """A module call under way."""

    hook: ModuleHook
    repeat: int
    input: Tensor | None
    #: The size of the stream that entered the enclosing block. None outside blocks.
    stream_size: int | None = None
    #: It is the outermost call of its block.
    opens_block: bool = False


class ActivationReader:
    plan: Plan

    def __init__(self, host: Host) -> None:
        self._host = host
        self._frames: list[_Frame] = []
        self._pass: Pass | None = None
        self._pass_is_open = False
        self._reached: list[Pass] = []
        self._watching = ExitStack()
        self._inner = InnerReader()
        self._joins = 0
        #: The last call to return inside a block that is no module call, and the joins then.
        self._anchor: tuple[_Frame, int] | None = None
        self._delivered: Pass | None = None
        #: The outermost module of a pass that runs without gradients.
        self._validating: ModuleHook | None = None
        self._spoiled = False
        #: In an ordinary pass of a known model, a call without masks needs no frame: `glance`.
        self.cruising = False

    @property
    def listening(self) -> bool:
        return self._host.listening

    @property
    def discovering(self) -> bool:
        return self.plan.discovering

    def fault(self, error: Exception) -> None:
        self._spoiled = True
        self._host.fault(error)

    @private.never_compiled
    def enter(
        self, hook: ModuleHook, args: tuple[Any, ...], kwargs: dict[str, Any], compiler_is_on: bool
    ) -> None:
        if private.values_are_symbolic():
            return
        self.plan.is_compiled |= compiler_is_on
        if private.backward_task() >= 0:
            if hook.part.is_norm:
                self._recomputed(hook, (args, kwargs), None)
        elif self._frames or torch.is_grad_enabled():
            self._end_validation()
            self._enter(hook, args, kwargs)
        elif self._validating is None and private.in_reentrant_forward():
            self._enter(hook, args, kwargs)
        elif self._validating is None and hook.is_holder:
            self._validating = hook
            self.plan.step_aside()

    @private.never_compiled
    def leave(self, hook: ModuleHook, args: Any, kwargs: Any, output: Any) -> None:
        if self._frames and self._frames[-1].hook is hook:
            try:
                self._leave(hook, args, kwargs, output)
            finally:
                if not self._frames:
                    self._leave_model()
        elif private.backward_task() >= 0 and not private.values_are_symbolic():
            self._recomputed(hook, (args, kwargs), output)
        elif hook is self._validating:
            self._end_validation()

    @private.compiled_only_inline
    def glance(self, hook: ModuleHook, args: Any, kwargs: Any, output: Any) -> None:
        if self._pass is not None and hook.tier <= self._pass.tier:
            self._glance(self._pass, hook, output, (args, kwargs))

    def compiling(self, hook: ModuleHook | None, inputs: compiled.Inputs | None) -> None:
        """Called by the compiler, so not `guarded`: a rehearsal needs torch's modes."""
        self.plan.is_compiled = True
        if hook is not None and inputs is not None and self.plan.discovering:
            self.plan.rehearse(hook.module, inputs)

    @guarded
    def deliver(self, hook: ModuleHook, values: Tensor) -> None:
        """A compiled tap reports, during backward and so in reverse order."""
        self._host.backward_seen()
        if self._delivered is None:
            self._delivered = Pass(Tier.FULL)
        calls = self.plan.survey.calls_of(hook.part.name)
        repeat = calls - 1 - self._delivered.calls[hook] % calls
        self._delivered.calls[hook] += 1
        *scale, gradient = values.tolist() if values.is_cpu else values.unbind()
        statistics = dict(zip(compiled.DELIVERED, scale, strict=True))
        gradient = gradient / math.sqrt(self.plan.tensor_parallel)
        reading = Reading(Point(hook.part.name, repeat), statistics, gradient=gradient)
        self._delivered.readings.append(reading)
        self.plan.saw_mask |= bool(hook.masks_in_force())

    def close_pass(self) -> None:
        interrupted = bool(self._frames)
        self._frames.clear()
        self._leave_model()
        if self._pass is not None and self._pass_is_open:
            self._pass_is_open = False
            trace, self._pass.trace = self._pass.trace, None
            if trace is not None and not interrupted:
                self.plan.learn(trace)

    def end_backward(self, report: StepReport | None) -> None:
        """`report` is None for a backward that left the parameters' gradients alone."""
        reached = [*self._reached, *filter(None, [self._delivered])]
        self._reached, self._delivered = [], None
        for finished in reached:
            if report is None or self._spoiled:
                finished.forget_gradients()
            else:
                finished.count(self.plan.survey, report)
        if report is not None:
            losses = [hook.loss for hook in self.plan.hooks.holders if hook.loss]
            if losses and not any(finished.has_loss for finished in reached):
                report.tally.add(MODEL, losses[0])
            for hook in self.plan.hooks.holders:
                hook.loss = {}

    def count_last_pass(self, report: StepReport) -> None:
        """Even if no backward has reached it."""
        self.close_pass()
        if self._pass is not None and not self._spoiled:
            self._pass.count(self.plan.survey, report)

    def end_step(self, report: StepReport) -> None:
        self.close_pass()
        if self._spoiled:
            for site in self.plan.survey.layout.sites.values():
                if site.kind in ("block", "module"):
                    report.withhold(site.name, "*", "lost to a fault in the probe")
        self._pass, self._delivered, self._spoiled = None, None, False
        self._reached.clear()
        self.plan.watch(False)

    def _leave_model(self) -> None:
        self.cruising = False
        self._watching.close()

    def _end_validation(self) -> None:
        if self._validating is not None:
            self._validating = None
            self.plan.step_back_in()

    def _enter(self, hook: ModuleHook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._frames and self._frames[0].hook is hook:
            self.close_pass()  # The last call never returned: it was interrupted.
        if not self._frames and self.listening:
            self._begin_call(hook)
            if self.plan.discovering and self.plan.is_compiled and hook.is_holder:
                self.plan.rehearse(hook.module, (args, kwargs))
        self._push(hook, args, kwargs)

    @guarded
    def _begin_call(self, hook: ModuleHook) -> None:
        """Modules that a plain function calls in turn belong to one pass, until one repeats."""
        if self._pass is None or not self._pass_is_open or self._pass.has_met(hook.part):
            self.close_pass()
            tier = self._host.forward_begins()
            self.plan.watch(tier >= Tier.DETAIL or self.plan.discovering)
            traced = self.plan.discovering and self.plan.watching
            self._pass = Pass(tier, Trace(self.plan.buffers()) if traced else None)
            self._pass_is_open, self._joins, self._anchor = True, 0, None
        self.plan.hooks.scope.masks = ()
        if self.plan.watching or self.plan.follows_joins:
            self._watching.enter_context(Watcher(self._operation))
        else:
            self.cruising = hook.is_holder and not self.plan.is_compiled

    @guarded
    def _push(self, hook: ModuleHook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (current := self._pass) is None:
            return
        frame = _Frame(hook, current.calls[hook], main_tensor(args) if args else None)
        if frame.input is None:
            frame.input = main_tensor(kwargs)
        current.calls[hook] += 1
        frame.stream_size = self._frames[-1].stream_size if self._frames else None
        if frame.stream_size is None and hook.in_block:
            frame.opens_block = True
            frame.stream_size = 0 if frame.input is None else frame.input.numel()
        self._frames.append(frame)
        hook.push_masks(args, kwargs)
        if current.trace is not None and hook.module is hook.part.module:
            current.trace.enter(hook.part, frame.input)
        if current.tier < Tier.DETAIL or frame.input is None or not self.plan.watching:
            return
        point = Point(hook.part.name, frame.repeat)
        if hook.is_block:
            frame.input = frame.input.clone()  # The block may change it in place.
        elif self.plan.may_be_norm(hook, point):
            self._read(current, hook, point, [frame.input], is_input=True)

    @guarded
    def _leave(self, hook: ModuleHook, args: Any, kwargs: Any, output: Any) -> None:
        if output is None and len(self._frames) == 1 and sys.exception() is not None:
            self.close_pass()  # The pass raised.
            return
        frame, current = self._frames.pop(), self._pass
        assert current is not None
        hook.pop_masks()
        like = frame.input if hook.in_block else None
        if current.trace is not None and hook.is_block:
            hook.stream = leave_block(current.trace, hook.part, (args, kwargs), output)
        elif current.trace is not None and hook.module is hook.part.module:
            current.trace.leave(hook.part, main_tensor(output, like))
        terms = stream_terms(output, like, hook.stream)
        if frame.opens_block and not hook.is_block:
            self._anchor = replace(frame, input=None), self._joins
        point = Point(hook.part.name, frame.repeat)
        if terms and not hook.is_holder and self._is_wanted(current, frame, point, terms[0]):
            self._read(current, hook, point, terms, frame)
        if hook.is_top or (hook.is_holder and not self._frames):
            current.set_loss(loss_statistics(output, args, kwargs, hook.labels))
        if not self._frames:
            for tensor in [t for t in tensors_in(output) if t.grad_fn is not None][:2]:
                tensor.register_hook(functools.partial(self._gradient, current, None))
            if not hook.part.name:
                self.close_pass()

    @guarded
    def _glance(self, current: Pass, hook: ModuleHook, output: Any, inputs: Any) -> None:
        if private.backward_task() >= 0 or private.values_are_symbolic():
            return
        repeat = current.calls[hook]
        current.calls[hook] = repeat + 1
        bare = isinstance(output, Tensor) or not hook.in_block
        if terms := stream_terms(output, None if bare else main_tensor(inputs), hook.stream):
            self._read(current, hook, Point(hook.part.name, repeat), terms)

    def _is_wanted(self, current: Pass, frame: _Frame, point: Point, x: Tensor) -> bool:
        if current.trace is None:
            return self.plan.is_read(point, current.tier)
        # The structure is not known yet, so whatever could turn out to be a site is read.
        part = frame.hook.part
        if frame.stream_size is None:
            return bool(part.shapes or part.matrices or part.is_norm)
        alike = x.numel() == frame.stream_size
        return frame.opens_block or (alike and not isinstance(part.module, nn.Dropout))

    def _read(
        self,
        current: Pass,
        hook: ModuleHook,
        point: Point,
        terms: list[Tensor],
        frame: _Frame | None = None,
        *,
        is_input: bool = False,
    ) -> None:
        reading = Reading(point, {}, is_input, attentions=len(current.attentions))
        x, in_two = terms[0], len(terms) > 1
        if (local := reading.read_scale(hook, x + terms[1] if in_two else x)) is not None:
            self.plan.saw_mask |= reading.masked
            if (
                frame
                and current.tier >= Tier.DETAIL
                and self.plan.may_be_stream(point, frame.opens_block)
            ):
                reading.read_stream(hook, local, None if in_two else frame.input)
            if hook is self.plan.head or current.trace is not None:
                self.plan.widths[point.module] = x.shape[-1] if not x.is_nested else None
        elif reading.withheld is None:
            return  # It is empty, as for an expert with no tokens.
        current.readings.append(reading)
        wanted = reading if current.tier >= Tier.FULL and reading.withheld is None else None
        if not x.requires_grad:
            current.ungraded[point.module, is_input].append(reading)
        elif wanted is not None or not current.has_tripwire:
            current.has_tripwire = True
            on_gradient(x, functools.partial(self._gradient, current, wanted))

    @guarded
    def _operation(self, op: str, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if (current := self._pass) is None or not self._frames:
            return
        frame = self._frames[-1]
        if current.trace is not None:
            current.trace.operation(op, args, kwargs, result)
        if is_join(op):
            self._joins += 1
            if (
                self._anchor is not None
                and frame.stream_size is None
                and isinstance(result, Tensor)
            ):
                anchor, joins = self._anchor
                point = Point(anchor.hook.part.name, anchor.repeat, self._joins - joins)
                if result.dim() > 1 and (current.trace or self.plan.is_read(point, current.tier)):
                    self._read(current, anchor.hook, point, [result], anchor)
        elif current.tier >= Tier.DETAIL and self.plan.watching:
            self._inner.read(
                current, frame.hook, self.plan.parameter_names, op, args, kwargs, result
            )

    @guarded
    def _recomputed(self, hook: ModuleHook, inputs: Any, output: Any) -> None:
        """Checkpointing runs the module again. Its values are known; its gradient may not be."""
        self._host.backward_seen()
        current = self._reached[-1] if self._reached else self._pass
        if current is None or not (
            waiting := current.ungraded.get((hook.part.name, output is None))
        ):
            return
        given = main_tensor(inputs)
        terms = stream_terms(
            given if output is None else output, given if hook.in_block else None, hook.stream
        )
        if terms and terms[0].requires_grad:
            on_gradient(terms[0], functools.partial(self._late_gradient, current, waiting))

    def _late_gradient(self, current: Pass, waiting: list[Reading], gradient: Tensor) -> None:
        # Gradients arrive in the reverse order of the calls, whatever the segments were.
        if waiting:
            reading = waiting.pop()
            self._gradient(current, reading if current.tier >= Tier.FULL else None, gradient)

    @guarded
    def _gradient(self, current: Pass, reading: Reading | None, gradient: Tensor | None) -> None:
        self._host.backward_seen()
        if current not in self._reached:
            self._reached.append(current)
        if reading is None or gradient is None:
            return
        if current.tier >= Tier.DETAIL and not self.plan.survey.sites_at(reading.point):
            return  # It was read before the structure was known.
        if self.plan.knows_replicas(gradient):
            reading.read_gradient(gradient, self.plan.tensor_parallel)
