"""Keeps the two readers in step with a model that may be frozen, resized or wrapped mid-run."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

from torch import nn

from normprobe.probe.optimizers import Optimizers
from normprobe.probe.parameters import Listener, ParameterReader
from normprobe.probe.plan import Plan
from normprobe.probe.reader import ActivationReader, Host
from normprobe.probe.schedule import Tier
from normprobe.probe.values import DETAIL, StepReport
from normprobe.record import MODEL, Layout, reasons
from normprobe.structure import Survey

_MASKED = "A padding mask was found, and padded positions are left out of activation statistics."
_UNMASKED = "No padding mask was found at the first step, so every position counted there."
_NO_TAP = (
    "not seen in a pass that was trained on; in compiled code only a called module's output "
    "that needs a gradient can be read"
)


class Session(Host, Listener, Protocol): ...


class ModelReader:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Sequence[nn.Module]] | None,
        optimizers: Optimizers,
        session: Session,
    ) -> None:
        self._model, self._blocks, self._optimizers = model, blocks, optimizers
        self._session = session
        self.activations = ActivationReader(session)
        self.activations.plan = Plan(model, blocks, self.activations)
        self._reported: Survey | None = None
        self._first_step = True
        self._attach_parameters()

    def close(self) -> None:
        self.activations.close_pass()
        self.activations.plan.hooks.install(())
        self.parameters.close()

    def layout(self) -> Layout:
        layout = self.activations.plan.survey.layout
        return self.parameters.annotate(layout, self._optimizers.parameter_ids())

    def refresh(self) -> None:
        plan = self.activations.plan
        if plan.is_stale or self._fingerprint() != self._seen:
            plan.redraw()
            self.parameters.close()
            self._attach_parameters()

    def end_step(self, report: StepReport, *, updated: bool) -> None:
        plan = self.activations.plan
        try:
            self.parameters.read_updates(report, certain=updated)
        finally:
            self.parameters.end_step()
            self.activations.end_step(report)
        report.shards = self.parameters.shards
        report.tensor_parallel = self.parameters.tensor_parallel
        if plan.survey is not self._reported:
            self._reported, report.layout = plan.survey, self.layout()
            for block in plan.survey.shared:
                report.missing[block, "grad_norm"] = reasons.SHARED
        if plan.head is not None:
            width = getattr(plan.head.module, "out_features", None)
            report.info["classes"] = plan.widths.get(plan.head.part.name, width)
        if plan.saw_mask or (self._first_step and plan.survey.layout.stacks):
            report.notes.append(_MASKED if plan.saw_mask else _UNMASKED)
        if plan.is_compiled:
            report.unseen_because = _NO_TAP
            if report.tier >= Tier.DETAIL:
                report.missing[MODEL, DETAIL] = "not read inside compiled code"
        self._first_step = False

    def _attach_parameters(self) -> None:
        plan = self.activations.plan
        self.parameters = ParameterReader(self._model, plan.outline, self._session)
        plan.adopt_parameters(self.parameters.names, self.parameters.tensor_parallel)
        modules = () if self.parameters.are_swapped else self._model.modules()
        self._tables = [module._parameters for module in modules if module._parameters]
        self._seen = self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        parameters = chain.from_iterable(table.values() for table in self._tables)
        groups = [len(group["params"]) for o in self._optimizers.all for group in o.param_groups]
        return groups + [
            (id(p), type(p) is nn.Parameter and (p.shape, p.dtype, p.device))
            for p in parameters
            if p is not None
        ]
