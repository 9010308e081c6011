"""Norms and distances from the weights alone, a few rows of one tensor at a time."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from os import PathLike

import torch
from torch import Tensor

from normprobe.checkpoints.adapters import adapter_norms
from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.locate import Source
from normprobe.checkpoints.series import Series, logged_scalars, open_series
from normprobe.checkpoints.stored import Stored, identical, slabs
from normprobe.record import MODEL, Info, Layout, Recorder, Run, Site
from normprobe.structure import layout_from_names
from normprobe.tensors import distance, l2_norm, row_norms

#: Called with what is being done, how much is finished, and how much there is.
OnProgress = Callable[[str, int, int], None]
#: The distance to the checkpoint before, and to the one before that.
DISTANCES = ("distance", "skip_distance")
_NEED_A_MODEL = ("grad_norm", "act_rms")


def scan_checkpoints(
    paths: Source | Iterable[Source],
    *,
    steps: Sequence[int] | None = None,
    on_progress: OnProgress | None = None,
) -> Run:
    """A run with one step for each checkpoint, from the weights alone.

    Each path is a weights file, a model folder, a folder of checkpoints or a hub id. Checkpoints
    are ordered by the step in their contents, else in their names, unless `steps` gives one for
    each. No code in a file is run, and no more than a few rows of a tensor are in memory.
    """
    sources = [paths] if isinstance(paths, str | PathLike) else list(paths)
    return scan_series(open_series(sources, steps), "only the weights were read", on_progress)


def scan_series(series: Series, why_no_model: str, on_progress: OnProgress | None) -> Run:
    layout, versions = _lay_out(series)
    values: dict[int, dict[str, dict[str, float]]] = {
        step: defaultdict(dict) for step in series.checkpoints
    }
    done, total = 0, sum(site.numel for site in layout.of_kind("parameter"))
    for name, tensors in versions.items():
        site = layout.sites[name]
        measured = _measure(tensors, _counted_rows(site, series.first))
        for step, own in zip(series.checkpoints, measured, strict=True):
            for metric, value in own.items():
                values[step][metric][name] = value
        done += site.numel
        if on_progress:
            on_progress("reading weights", done, total)

    recorder = Recorder(layout, describe(series))
    for note in _notes(series):
        recorder.note(note)
    for metric in _NEED_A_MODEL:
        recorder.explain(MODEL, metric, why_no_model)
    for step, scalars in logged_scalars(series).items():
        values[step].update({metric: {MODEL: value} for metric, value in scalars.items()})
        norms = adapter_norms(series.checkpoints[step])
        values[step]["adapter_norm"] = {name: norms[name] for name in norms if name in versions}
        recorder.add_step(step, values[step])
    return recorder.run()


def describe(series: Series) -> Info:
    step = next(iter(series.checkpoints))
    config = series.first.config
    info = Info(series.name, "checkpoints", notes=list(series.notes))
    info.model = str(config.get("model_type") or "")
    if series.real_steps:
        info.weights = "trained" if step else "initial"
    elif series.first.hub:
        info.weights = "trained"
    if len(series.checkpoints) > 1 and step:
        info.notes.append(f"Growth is measured from the first checkpoint, at step {step:,}.")
    if any(logged_scalars(series).values()):
        info.notes.append(
            "The loss and the learning rate are the last that trainer_state.json logs up to each "
            "checkpoint."
        )
    return info


def _notes(series: Series) -> Iterable[str]:
    weights = series.first.weights
    if buffers := [name for name in series.first.tensors if name not in weights]:
        yield f"Left out as buffers: {len(buffers):,} of the tensors, such as {buffers[0]}."
    if series.first.adapter:
        yield "This is an adapter. The base model's weights are not in it."


def _lay_out(series: Series) -> tuple[Layout, dict[str, list[Stored]]]:
    """The layout, and each weight's tensor in every checkpoint. A tied one is there once."""
    weights = [checkpoint.weights for checkpoint in series.checkpoints.values()]
    named: dict[tuple[Stored, ...], list[str]] = defaultdict(list)
    everywhere = [name for name in weights[0] if all(name in own for own in weights)]
    for name in everywhere:
        named[tuple(own[name] for own in weights)].append(name)
    versions = {names[0]: list(tensors) for tensors, names in named.items()}
    aliases = {names[0]: names[1:] for names in named.values()}
    # A name that only some formats keep is the second name of a tied tensor.
    for index, own in enumerate(weights):
        for name in own.keys() - set(everywhere):
            for first in (first for first in versions if versions[first][index] == own[name]):
                aliases[first] += [name] if name not in aliases[first] else []

    guess = layout_from_names({name: weights[0][name].shape for name in everywhere})
    tables = [guess.sites[name] for name in versions if _is_table(guess.sites[name])]
    # A tie does not survive a copy, such as `.cpu()` on each tensor or a distributed save.
    for kept, copy in combinations(sorted(tables, key=lambda site: site.role), 2):
        both = kept.name in versions and copy.name in versions
        if both and _same_table(versions[kept.name], versions[copy.name]):
            del versions[copy.name]
            aliases[kept.name] += [copy.name, *aliases[copy.name]]
    sites = {
        name: replace(
            guess.sites[name], dtype=dtype_name(tensors[-1]), aliases=tuple(aliases[name])
        )
        for name, tensors in versions.items()
    }
    return Layout(guess.stacks, sites), versions


def dtype_name(tensor: Stored) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_table(site: Site) -> bool:
    return site.role in ("embedding", "head") and len(site.shape or ()) == 2


def _same_table(first: list[Stored], second: list[Stored]) -> bool:
    # Two tables of zeros are alike without being tied.
    return all(map(identical, first, second)) and any(
        first[-1].rows(*rows).float().any() for rows in slabs(first[-1].shape)
    )


def _counted_rows(site: Site, checkpoint: Checkpoint) -> Tensor | None:
    """For an embedding table, the rows whose norms count: all but the padding token's."""
    if site.role != "embedding" or not _is_table(site) or not site.shape or "lora_" in site.name:
        return None
    rows, padding = torch.arange(site.shape[0]), checkpoint.config.get("pad_token_id")
    holds_tokens = site.shape[0] == checkpoint.config.get("vocab_size") and site.shape[0] > 1
    return rows[rows != padding] if holds_tokens and isinstance(padding, int) else rows


def _measure(tensors: list[Stored], counted_rows: Tensor | None) -> list[dict[str, float]]:
    """One weight's metrics in each checkpoint. Every byte is read once."""
    measured: list[dict[str, float]] = [defaultdict(float) for _ in tensors]
    by_row: list[list[Tensor]] = [[] for _ in tensors]
    for start, stop in slabs(tensors[0].shape):
        earlier: deque[Tensor] = deque(maxlen=len(DISTANCES))
        for tensor, norms, rows in zip(tensors, measured, by_row, strict=True):
            slab = tensor.rows(start, stop)
            if slab.itemsize < 4 and len(tensors) > 1:
                slab = slab.float()  # Once, and not again for each distance.
            parts = {m: distance(slab, old) for m, old in zip(DISTANCES, earlier, strict=False)}
            for metric, part in {"param_norm": l2_norm(slab), **parts}.items():
                norms[metric] = _joined(norms[metric], float(part))
            if counted_rows is not None:
                rows.append(row_norms(slab))
            earlier.appendleft(slab)
    if counted_rows is not None:
        for norms, rows in zip(measured, by_row, strict=True):
            counted = torch.cat(rows)[counted_rows]
            norms.update(row_norm_min=float(counted.min()), row_norm_median=float(counted.median()))
    return measured


def _joined(first: float, second: float) -> float:
    # hypot(inf, nan) is inf, and the norm of a tensor that holds a NaN is NaN.
    return math.nan if math.isnan(first + second) else math.hypot(first, second)
