"""The parts of a page that are not curves: structure, coverage, caveats and provenance."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from normprobe.diagnosis.words import listing
from normprobe.record import Unmeasured, metric_label
from normprobe.report.document import Facts, Folded, Grid, Part
from normprobe.report.subject import MOST_STACKS, Subject
from normprobe.report.theme import count

_PLACEMENTS = {
    "pre": "pre: x + f(norm(x))",
    "post": "post: norm(x + f(x))",
    "branch-output": "branch-output: x + norm(f(x))",
    "sandwich": "sandwich: x + norm(f(norm(x)))",
}
_MOST_LISTED = 6
_MOST_ROWS = 200


def extent(subject: Subject) -> str:
    """Such as "300 training steps, 0 to 299"."""
    steps, kind = subject.run.steps, subject.run.info.kind
    if not len(steps):
        return "no steps yet"
    if kind == "snapshot":
        return "one forward and backward pass"
    amount = count(len(steps), "checkpoint" if kind == "checkpoints" else "training step")
    return f"{amount}, {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else amount


def parameter_count(subject: Subject) -> int:
    return sum(site.numel for site in subject.run.layout.of_kind("parameter"))


def caveats(subject: Subject) -> list[str]:
    """What a reader must know in order to read the numbers rightly."""
    run = subject.run
    told = list(run.info.notes)
    if run.info.update_norm_estimated:
        told.append(
            "Update norms and ratios are estimates, from a fixed sample of each large tensor."
        )
    if run.abandoned_steps:
        told.append(
            f"The run was rewound, which abandoned {count(run.abandoned_steps, 'step')}. The "
            "report leaves out what was abandoned, and run.abandoned keeps it."
        )
    if skipped := int((subject.series("skipped")[1] > 0).sum()):
        told.append(
            f"The loss scaler skipped {count(skipped, 'step')} of {len(run.steps):,}. The "
            "gradients of such a step are inf or NaN, and the weights do not move."
        )
    if len(run.layout.stacks) > MOST_STACKS:
        told.append(
            f"Figures show {MOST_STACKS} of the {len(run.layout.stacks)} stacks: those with a "
            "finding, then the deepest. All were checked, and an export gives them all."
        )
    return told


def structure(subject: Subject) -> list[Part]:
    layout = subject.run.layout
    if not layout.stacks:
        return ["No stack of blocks was found, so this report goes by parameter."]
    sizes: Counter[str | None] = Counter()
    roles: dict[str | None, dict[str, None]] = defaultdict(dict)
    for site in layout.sites.values():
        if site.kind in ("parameter", "module"):
            sizes[site.stack] += site.numel
            roles[site.stack][site.role.replace("_", "-").replace("ffn", "FFN")] = None
    rows: list[list[str | float]] = [
        [
            s.name,
            len(s.blocks),
            _PLACEMENTS.get(s.placement, s.placement),
            ", ".join(roles[s.name]),
            sizes[s.name],
        ]
        for s in layout.stacks[:_MOST_ROWS]
    ]
    if sizes[None]:
        rows.append(["outside the blocks", "", "", ", ".join(roles[None]), sizes[None]])
    return [Grid(["stack", "blocks", "norm placement", "parts", "parameters"], rows)]


def unmeasured_by_reason(subject: Subject) -> dict[str, list[Unmeasured]]:
    grouped: dict[str, list[Unmeasured]] = defaultdict(list)
    for entry in subject.run.unmeasured:
        grouped[entry.reason].append(entry)
    return dict(sorted(grouped.items(), key=lambda item: -len(item[1])))


def missing_metrics(entries: Sequence[Unmeasured]) -> str:
    labels = ("everything" if e.metric == "*" else metric_label(e.metric) for e in entries)
    return listing(list(dict.fromkeys(labels)), _MOST_LISTED)


def unmeasured(subject: Subject) -> list[Part]:
    grouped = unmeasured_by_reason(subject)
    rows: list[list[str | float]] = []
    for reason, entries in list(grouped.items())[:_MOST_ROWS]:
        sites = list(dict.fromkeys(entry.site for entry in entries))
        steps = [entry.step for entry in entries if entry.step is not None]
        rows.append(
            [
                reason,
                missing_metrics(entries),
                len(sites),
                listing(sites, _MOST_LISTED),
                min(steps, default=""),
            ]
        )
    header = ["not measured, because", "metrics", "sites", "which", "from step"]
    caption = "These have no value, which is not to say 0. run.unmeasured lists them all."
    grid = Grid(header, rows, caption)
    if len(rows) > _MOST_LISTED:
        return [Folded(f"Not measured, for {len(grouped):,} reasons", [grid])]
    return [grid] if rows else []


def provenance(subject: Subject) -> Facts:
    info = subject.run.info
    return Facts(
        {
            "Model": info.model,
            "Weights at the start": "" if info.weights == "unknown" else info.weights,
            "Measured": extent(subject),
            "Data": info.data,
            "Seed": "" if info.seed is None else str(info.seed),
            "Command": info.command,
            "Versions": ", ".join(f"{name} {version}" for name, version in info.versions.items()),
        }
    )
