"""Turns a step's merged statistics into its metrics."""

import math
from dataclasses import dataclass, field

import numpy as np

from normprobe.probe.schedule import Tier
from normprobe.probe.tally import Tally, Totals
from normprobe.record import METRICS, MODEL, Layout, reasons

ACTIVATION_GRADIENTS = ("act_grad_norm", "norm_in_grad_norm", "norm_out_grad_norm")
PARAMETER_GRADIENTS = ("grad_norm", "grad_l1", "expert_grad_norm")
PARAMETER_STATISTICS = (*PARAMETER_GRADIENTS, "param_norm", "update_norm", "applied_grad_norm")
#: Stands for all of the detail tier's activation metrics in `StepReport.missing`.
DETAIL = "detail tier of activations"
_UNSEEN_ATTENTION = ("attn_entropy", "its attention runs in a kernel that the probe cannot read")
_DETAIL_GAPS = {
    "attention": _UNSEEN_ATTENTION,
    "cross_attention": _UNSEEN_ATTENTION,
    "block": ("block_cosine", "its input is not one tensor shaped like its output"),
}


@dataclass
class StepReport:
    """All that one rank knows about one step."""

    step: int
    tier: Tier
    tally: Tally = field(default_factory=Tally)
    #: The reason for each (site, metric) that has no value.
    missing: dict[tuple[str, str], str] = field(default_factory=dict)
    #: Those of them whose value exists but is out of reach. Partial readings are dropped.
    unknown: set[tuple[str, str]] = field(default_factory=set)
    #: Into how many distinct pieces each sharded parameter is cut.
    shards: dict[str, int] = field(default_factory=dict)
    #: How many ranks work on the same data.
    tensor_parallel: int = 1
    layout: Layout | None = None
    notes: list[str] = field(default_factory=list)
    info: dict[str, object] = field(default_factory=dict)
    #: The numbering starts or restarts at this step.
    restarts: bool = False
    #: Holds only scalars that were logged after the step had been stored.
    amends: bool = False
    #: Why a site that should have been read was not.
    unseen_because: str = reasons.NOT_CALLED

    def absorb(self, other: "StepReport") -> None:
        self.tally.absorb(other.tally)
        self.missing |= other.missing
        self.unknown |= other.unknown

    def withhold(self, site: str, metric: str, reason: str) -> None:
        self.missing[site, metric] = reason
        self.unknown.add((site, metric))


def metrics_of(totals: Totals, report: StepReport, ranks: int) -> dict[str, dict[str, float]]:
    """`ranks` is how many ranks' statistics `totals` merges."""
    scale = totals.get("loss_scale", {}).get(MODEL, 1.0)
    data_parallel = max(ranks // report.tensor_parallel, 1)
    _add_clip_factor(totals, report, scale)
    for site, fourth in totals.get("act_kurtosis", {}).items():
        squares, count = totals["act_rms"][site] ** 2, totals["act_rms/n"][site]
        totals["act_kurtosis"][site] = _ratio(_ratio(fourth, squares) * count, squares)
    values: dict[str, dict[str, float]] = {}
    for name, by_site in totals.items():
        if (counts := totals.get(f"{name}/n")) is not None:
            power = 0.5 if name in ("act_rms", "norm_in_rms") else 1
            by_site = {s: v / counts[s] ** power for s, v in by_site.items() if counts[s]}
        elif name in ACTIVATION_GRADIENTS:
            by_site = {s: _ratio(v, scale * data_parallel) for s, v in by_site.items()}
        elif name in PARAMETER_GRADIENTS and scale != 1:
            by_site = {s: _ratio(v, scale) for s, v in by_site.items()}
        elif name == "act_median":
            by_site = {s: _median(histogram) for s, histogram in by_site.items() if histogram}
        elif name == "pad_nonfinite":
            by_site = {s: v * data_parallel / ranks for s, v in by_site.items() if v}
        elif name == "act_max":
            by_site = {s: v for s, v in by_site.items() if totals["act_rms/n"][s]}
        elif name in ("used_row_norm_min", "attn_logit_max"):
            nothing = math.inf if name.endswith("min") else -math.inf
            by_site = {s: v for s, v in by_site.items() if v != nothing}
        if name in METRICS or (name.startswith("log:") and not name.endswith("/n")):
            values[name] = by_site
    if "loss_share" in totals:
        values["loss"] = {MODEL: totals["loss_share"][MODEL] * data_parallel / ranks}
    for name in [name for name in values if name.startswith("log:")]:
        values[name.removeprefix("log:")[:-1]] = values.pop(name)
    for site, metric in report.unknown:
        for name in values if metric == "*" else [metric] if metric in values else []:
            values[name].pop(site, None)
    return {name: by_site for name, by_site in values.items() if by_site}


def explain_gaps(values: dict[str, dict[str, float]], report: StepReport, layout: Layout) -> None:
    """Give a reason to each activation site that should have a value at this step, and has none."""
    if "loss" not in values:
        report.missing[MODEL, "loss"] = "the model's output has none, and none was logged"
    names = [block for stack in layout.stacks for block in stack.blocks]
    if report.tier >= Tier.FULL:
        names += [site.name for site in layout.of_kind("module") if site.role != "norm"]
    forward, backward = values.get("act_rms", {}), values.get("act_grad_norm", {})
    for name in names:
        if (name, "*") in report.missing:
            continue
        if name not in forward:
            report.missing.setdefault((name, "act_rms"), report.unseen_because)
        elif report.tier >= Tier.FULL and name not in backward:
            report.missing.setdefault((name, "act_grad_norm"), "no gradient passed through it")
        if report.tier >= Tier.DETAIL and name in forward and (MODEL, DETAIL) not in report.missing:
            metric, reason = _DETAIL_GAPS.get(layout.sites[name].role, ("act_rms", ""))
            if name not in values.get(metric, ()):
                report.missing.setdefault((name, metric), reason)


def _add_clip_factor(totals: Totals, report: StepReport, scale: float) -> None:
    applied = totals.get("applied_grad_norm")
    if applied is None:
        return
    before = totals.get("grad_norm", {})
    raw = _ratio(math.hypot(*(before.get(site, math.nan) for site in applied)), scale)
    if 0 < raw < math.inf:
        totals["clip_factor"] = {MODEL: math.hypot(*applied.values()) / raw}
    else:
        report.missing[MODEL, "clip_factor"] = "the gradient was zero, non-finite or unknown"


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan


def _median(histogram: list[list[float]]) -> float:
    """Bin i counts the magnitudes whose bfloat16 bit pattern is i."""
    bins, counts = np.array(histogram).T
    below = np.cumsum(np.bincount(bins.astype(np.intp), counts))
    pattern = np.searchsorted(below, (below[-1] + 1) // 2)
    return float(np.array(pattern << 16, dtype=np.uint32).view(np.float32))
