"""Reads the parameters: their gradients, their norms, and the update that they get."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normprobe.probe import private, shards
from normprobe.probe.schedule import Tier
from normprobe.probe.tally import Tally
from normprobe.probe.updates import WeightCopy
from normprobe.probe.values import PARAMETER_GRADIENTS, StepReport
from normprobe.record import MODEL, Layout, Site, reasons
from normprobe.structure import Outline
from normprobe.tensors import l1_norm, l2_norms, row_norms

_CLEARED = "`.grad` was taken away during backward, as DeepSpeed and optimizers in hooks do"


class Listener(Protocol):
    """Is told, once a backward, that it has added to some parameter's gradient."""

    @property
    def awaits_gradient(self) -> bool: ...
    def gradient_accumulated(self) -> None: ...


class ParameterReader:
    def __init__(self, model: nn.Module, outline: Outline, listener: Listener) -> None:
        groups = private.fsdp2_groups(model)
        fsdp1 = shards.uses_fsdp1(model)
        #: FSDP swaps its modules' parameters during every pass.
        self.are_swapped = fsdp1 or bool(groups)
        named = shards.sharded_originals(outline.parameters(), groups)
        self.names: dict[int, str] = {}
        for name, parameter in named.items():
            self.names.setdefault(id(parameter), name)
        self.all = {name: named[name] for name in self.names.values()}
        self._unreadable = {
            name: why
            for name, parameter in self.all.items()
            if (why := shards.FSDP1 if fsdp1 else shards.unreadable_because(parameter))
        }
        self.some_are_lazy = any(map(nn.parameter.is_lazy, self.all.values()))
        self._readable = {n: p for n, p in self.all.items() if n not in self._unreadable}
        #: Each weight is an ordinary tensor, and so is its gradient unless that is sparse.
        self._plain = all(shards.local_part(p) is p for p in self._readable.values())
        self.shards = {n: k for n, p in self._readable.items() if (k := shards.shard_count(p)) > 1}
        self.tensor_parallel = shards.tensor_parallel_size([*self._readable.values()], groups)
        self._experts = [
            name
            for name, parameter in self._readable.items()
            if parameter.dim() == 3 and "expert" in name.lower() and name not in self.shards
        ]
        self._embeddings = {
            self.names[id(part.module.weight)]: part.module.padding_idx
            for part in outline.parts.values()
            if isinstance(part.module, nn.Embedding) and id(part.module.weight) in self.names
        }
        self._listener = listener
        self._reached: set[int] = set()
        self._handles = [
            _hook(parameter, self._accumulated) for parameter in self._readable.values()
        ]
        self._witness: tuple[nn.Parameter, weakref.ref[Tensor], int] | None = None
        self._copy: tuple[list[str], WeightCopy] | None = None
        self._spare: tuple[list[str], WeightCopy] | None = None

    def close(self) -> None:
        self._copy = self._spare = None
        for remove in self._handles:
            remove()

    def annotate(self, layout: Layout, optimized: set[int] | None) -> Layout:
        """The layout with a site for each stacked expert, and who is in the optimizer."""
        sites = dict(layout.sites)
        for name, parameter in self.all.items():
            if optimized is not None and name in sites:
                sites[name] = replace(sites[name], in_optimizer=id(parameter) in optimized)
        for site in (sites[name] for name in self._experts):
            for expert in self._expert_names(site.name):
                sites[expert] = Site(expert, "expert", site.role, site.stack, site.block)
        return Layout(layout.stacks, sites)

    def read_gradients(self, step: int, tier: Tier) -> StepReport:
        """The gradients as they stand. A later backward of the same step replaces the result."""
        found = StepReport(step, tier)
        names, gradients = [], []
        self._witness = None
        for name, parameter in self._readable.items():
            if (gradient := parameter.grad) is None:
                if id(parameter) in self._reached and parameter.requires_grad:
                    found.withhold(name, "grad_norm", _CLEARED)
                else:
                    why = reasons.NO_GRADIENT if parameter.requires_grad else reasons.FROZEN
                    found.missing[name, "grad_norm"] = why
            elif not parameter.requires_grad and id(parameter) not in self._reached:
                found.missing[name, "grad_norm"] = reasons.FROZEN
            elif (local := self._local(gradient)) is None:
                found.withhold(name, "grad_norm", shards.PARTIAL)
            else:
                names.append(name)
                gradients.append(local)
        if names:
            last = self._readable[names[-1]]
            assert last.grad is not None
            self._witness = last, weakref.ref(last.grad), private.version(last.grad)
        for name, why in self._unreadable.items():
            if self.all[name].requires_grad:
                found.withhold(name, "grad_norm", why)
        found.tally.add_many("grad_norm", names, l2_norms(gradients))
        if tier >= Tier.FULL:
            for name in self._experts:
                if name in names:
                    norms = row_norms(gradients[names.index(name)]).unbind()
                    found.tally.add_many("expert_grad_norm", self._expert_names(name), norms)
        if tier >= Tier.DETAIL:
            found.tally.add_many("grad_l1", names, [l1_norm(g) for g in gradients])
            found.unknown |= {(name, "grad_l1") for name, _ in found.unknown}
        return found

    def gradients_were_discarded(self) -> bool:
        """Whether `zero_grad` has been called since `read_gradients`, with no step between."""
        if self._witness is None:
            return False
        parameter, reference, version = self._witness
        gradient = parameter.grad
        if gradient is None:
            return True
        if gradient is reference() and private.version(gradient) == version:
            return False
        local = shards.local_part(gradient)
        return local is not None and local.numel() > 0 and not bool(local.any())

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        return [self.names[id(p)] for p in parameters if id(p) in self.names]

    def forget_gradients(self, report: StepReport, idle: Iterable[Tensor]) -> None:
        """What `.grad` holds for an optimizer that did not step is left over from other steps."""
        names = set(self.names_of(idle))
        for metric in PARAMETER_GRADIENTS:
            report.tally.drop_sites(metric, names)
        for name in names:
            report.missing[name, "grad_norm"] = "its optimizer did not take part in the step"

    def read_applied(
        self, tally: Tally, statistic: str, optimized: Iterable[Tensor], scale: Tensor | None
    ) -> None:
        """The gradients as an optimizer is about to use them."""
        pairs = [
            (name, local)
            for parameter in optimized
            if (name := self.names.get(id(parameter))) in self._readable
            and parameter.requires_grad
            and (gradient := parameter.grad) is not None
            and (local := self._local(gradient)) is not None
        ]
        norms = l2_norms([local for _, local in pairs])
        if scale is not None:
            norms = [norm / scale.double().reshape(()) for norm in norms]
        tally.add_many(statistic, [name for name, _ in pairs], norms)

    def read_weights(self, report: StepReport, *, keep_copy: bool) -> None:
        moving = [n for n, p in self._readable.items() if p.requires_grad or p.grad is not None]
        copy = self._copy_weights(moving) if keep_copy else None
        whole = copy is not None and not copy.estimated and len(moving) == len(self._readable)
        norms = copy.norms() if copy and whole else l2_norms(self._weights(self._readable))
        report.tally.add_many("param_norm", [*self._readable], norms)
        for name, why in self._unreadable.items():
            report.withhold(name, "param_norm", why)
            if self.all[name].requires_grad and keep_copy:
                report.withhold(name, "update_norm", why)
        if report.tier >= Tier.DETAIL:
            self._read_rows(report)

    def read_updates(self, report: StepReport, *, certain: bool) -> None:
        """Not `certain` that the update has happened, weights that all stand still tell nothing."""
        if self._copy is None:
            return
        names, copy = self._copy
        norms = copy.update_norms(self._weights(names))
        if not certain and all(isinstance(norm, float) and norm == 0 for norm in norms):
            report.missing[MODEL, "update_norm"] = "no weight had changed when step() was called"
            return
        report.tally.add_many("update_norm", names, norms)
        if copy.estimated:
            report.info["update_norm_estimated"] = True

    def end_step(self) -> None:
        self._reached.clear()
        # A CPU pays for fresh memory page by page. A device needs its own for the next pass.
        if self._copy is not None and self._plain and self._copy[1].on_cpu:
            self._spare = self._copy
        self._witness = self._copy = None

    def _copy_weights(self, names: list[str]) -> WeightCopy:
        weights = self._weights(names)
        copy = self._spare[1] if self._spare and self._spare[0] == names else WeightCopy(weights)
        copy.take(weights)
        self._copy = names, copy
        return copy

    def _accumulated(self, parameter: Tensor) -> None:
        self._reached.add(id(parameter))
        if self._listener.awaits_gradient:
            self._listener.gradient_accumulated()

    def _weights(self, names: Iterable[str]) -> list[Tensor]:
        weights: list[Tensor] = [self._readable[name] for name in names]
        if self._plain:
            return weights
        return [part for part in map(shards.local_part, weights) if part is not None]

    def _local(self, gradient: Tensor) -> Tensor | None:
        return gradient if self._plain and not gradient.is_sparse else shards.local_part(gradient)

    def _expert_names(self, name: str) -> Sequence[str]:
        return [f"{name}[{index}]" for index in range(len(self.all[name]))]

    def _read_rows(self, report: StepReport) -> None:
        for name, padding_row in self._embeddings.items():
            if name in self.shards:
                report.missing[name, "row_norm_min"] = "its rows are spread over ranks"
            elif name in self._readable:
                norms = row_norms(self._weights([name])[0])
                median = norms.median()
                if padding_row is not None and len(norms) > 1:
                    norms[padding_row].fill_(math.inf)
                report.tally.add(name, {"row_norm_min": norms.min(), "row_norm_median": median})


def _hook(parameter: nn.Parameter, hook: Callable[[Tensor], None]) -> Callable[[], None]:
    """Hooks a parameter even while it is frozen, so that it may thaw later. Returns the undo."""
    if torch.is_inference(parameter) or not parameter.is_leaf:
        return lambda: None
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle.remove
