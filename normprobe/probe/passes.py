"""One forward pass and what was read in it. It counts only once a backward reaches it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from normprobe.probe import private
from normprobe.probe.readings import Reading
from normprobe.probe.schedule import Tier, tier_of
from normprobe.probe.tally import Statistics
from normprobe.probe.values import StepReport
from normprobe.record import MODEL, Site
from normprobe.structure import Part, Survey, Trace

_SCALE = ("act_rms", "act_rms/n", "act_max")
_MORE_CALLS = "the first pass, which settled the depth, made fewer"
_TWICE = "backward ran through one forward pass more than once"


@dataclass(eq=False)
class Pass:
    tier: Tier
    #: Kept while the model's structure is still to be found.
    trace: Trace | None = None
    readings: list[Reading] = field(default_factory=list)
    attentions: list[list[Statistics]] = field(default_factory=list)
    #: Statistics of the model and of its parameters, by site.
    extras: list[tuple[str, Statistics]] = field(default_factory=list)
    calls: dict[Any, int] = field(default_factory=lambda: defaultdict(int))
    #: Readings made with gradients off. Reentrant checkpointing yields theirs on recomputing.
    ungraded: dict[tuple[str, bool], list[Reading]] = field(
        default_factory=lambda: defaultdict(list)
    )
    #: Some tensor of the pass will tell when backward reaches it.
    has_tripwire: bool = False
    counted: bool = False

    def count(self, survey: Survey, report: StepReport) -> None:
        """Add to the report what it does not have yet: the values once, and new gradients."""
        attentions_used = 0
        for reading in self.readings:
            module, repeat, _ = reading.point
            if (repeat or 0) >= survey.repeats.get(module, math.inf):
                report.missing[MODEL, "later calls of shared blocks"] = _MORE_CALLS
            for name in survey.sites_at(reading.point):
                site = survey.layout.sites[name]
                is_norm = site.role == "norm"
                if report.tier < tier_of(site) or (reading.is_input and not is_norm):
                    continue
                if reading.withheld is not None:
                    report.withhold(name, "*", reading.withheld)
                    continue
                if not self.counted:
                    report.tally.add(name, _values(reading, site))
                    if site.role in ("attention", "cross_attention", "block"):
                        for chunks in self.attentions[attentions_used : reading.attentions]:
                            for statistics in chunks:
                                report.tally.add(name, statistics)
                        attentions_used = reading.attentions
                if reading.gradient is not None and report.tier >= Tier.FULL:
                    side = "act" if not is_norm else "norm_in" if reading.is_input else "norm_out"
                    report.tally.add(name, {f"{side}_grad_norm": reading.gradient})
                    if reading.gradients_counted:
                        report.withhold(name, f"{side}_grad_norm", _TWICE)
            reading.gradients_counted += reading.gradient is not None
            reading.gradient = None
        if not self.counted:
            for name, statistics in self.extras:
                report.tally.add(name, statistics)
        self.counted = True

    def forget_gradients(self) -> None:
        for reading in self.readings:
            reading.gradient = None

    def has_met(self, part: Part) -> bool:
        """Whether the module, or any inside it, has been called."""
        return any(f"{hook.part.name}.".startswith(part.path("")) for hook in self.calls)

    @property
    def has_loss(self) -> bool:
        return any(site == MODEL for site, _ in self.extras)

    def set_loss(self, statistics: Statistics) -> None:
        """An outer module returns later, and its loss replaces an inner one's."""
        if statistics:
            self.extras = [entry for entry in self.extras if entry[0] != MODEL]
            self.extras.append((MODEL, statistics))


def _values(reading: Reading, site: Site) -> Statistics:
    found = reading.statistics
    if site.kind == "block" or not found:
        return found
    if site.role != "norm":
        return {name: found[name] for name in _SCALE}
    if reading.is_input:
        return {"norm_in_rms": found["act_rms"], "norm_in_rms/n": found["act_rms/n"]}
    return {}


def on_gradient(x: Tensor, callback: Callable[[Tensor], None]) -> None:
    """Call back with the gradient of `x` as it is now, even if it is later changed in place."""
    if isinstance(x, nn.Parameter):
        return  # A hook here would outlive the pass.
    base = private.view_base(x)
    covers = (
        base is not None and type(x) is Tensor and not x.is_nested and base.numel() == x.numel()
    )
    if base is None or not covers or base.grad_fn is None or not base.is_contiguous():
        private.hook_gradient(x, callback)
        return
    # Changing a view in place silently drops its hooks, but not those of its base.
    size, stride, view_was_reached = x.shape, x.stride(), [False]

    def on_view(gradient: Tensor) -> None:
        view_was_reached[0] = True
        callback(gradient)

    def on_base(gradient: Tensor | None) -> None:
        if not view_was_reached[0] and gradient is not None:
            callback(gradient.contiguous().as_strided(size, stride))
        view_was_reached[0] = False

    private.hook_gradient(x, on_view)
    private.hook_gradient(base, on_base)
