"""A snapshot of each checkpoint on one batch, joined into one run."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from normprobe.checkpoints.adapters import ADAPTER_PREFIX, adapter_norms
from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.models.subject import (
    Builder,
    CannotRunError,
    Loaded,
    Task,
    cause_of,
    mismatch,
)
from normprobe.checkpoints.scan import DISTANCES, OnProgress, dtype_name
from normprobe.errors import NormProbeError
from normprobe.probe import snapshot
from normprobe.record import METRICS, MODEL, Info, Layout, Recorder, Run, reasons
from normprobe.structure import outline_of
from normprobe.tensors import distance

_UNUSED = "not used by the loss that was chosen for this model"
_ABSENT = "not in the checkpoint"


def measure_gradients(
    builder: Builder,
    checkpoints: Mapping[int, Checkpoint | None],
    logged: Mapping[int, dict[str, float]],
    info: Info,
    device: torch.device,
    on_progress: OnProgress,
) -> Run:
    """`logged` has the Trainer's scalars by step. A checkpoint of None stands for fresh weights."""
    recorder, task = None, None
    earlier: deque[dict[str, Tensor]] = deque(maxlen=len(DISTANCES))
    for index, (step, checkpoint) in enumerate(checkpoints.items()):
        stage = "measuring checkpoints" if len(checkpoints) > 1 else None
        on_progress(stage or "loading the model", 2 * index, 2 * len(checkpoints))
        loaded = builder.load(checkpoint)
        on_progress(stage or "forward and backward", 2 * index + 1, 2 * len(checkpoints))
        with _running(loaded.model):
            loaded.model.to(device).eval()
            task = task or builder.task(loaded.model)
            # Some models draw random numbers even in eval mode. Each checkpoint must get the same.
            torch.manual_seed(info.seed or 0)
            shot = snapshot(loaded.model, task.loss)
        if recorder is None:
            layout = _as_stored(shot.layout, checkpoint)
            recorder = Recorder(layout, _described(info, shot, loaded, task))
        values = _own_values(shot)
        if checkpoint is not None:
            _drop_missing(values, loaded, checkpoint)
            values["adapter_norm"] = dict(_adapter_norms(checkpoint, shot.layout))
        if any("loss" in scalars for scalars in logged.values()):
            values["batch_loss"] = values.pop("loss", {})
        values.update({metric: {MODEL: value} for metric, value in logged.get(step, {}).items()})
        if len(checkpoints) > 1:
            now = _copy_weights(loaded.model, values["param_norm"], checkpoint)
            for metric, before in zip(DISTANCES, earlier, strict=False):
                values[metric] = {name: float(distance(now[name], before[name])) for name in now}
            earlier.appendleft(now)
        for entry in shot.unmeasured:
            unused = builder.stock and entry.reason == reasons.NO_GRADIENT
            recorder.explain(entry.site, entry.metric, _UNUSED if unused else entry.reason, step)
        for name in loaded.missing:
            recorder.explain(name, "*", _ABSENT, step)
        unknown = [(e.metric, e.site) for e in shot.unmeasured if e.reason == reasons.INCOMPLETE]
        recorder.add_step(step, values, unknown)
        del loaded  # The next model must not be built while this one is held.
    assert recorder is not None
    return recorder.run()


@contextmanager
def _running(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except NormProbeError:
        raise
    except Exception as error:  # Model code may raise anything at a batch that it does not expect.
        raise CannotRunError(
            f"{type(model).__name__} failed on its batch ({cause_of(error)})"
        ) from error


def _copy_weights(
    model: nn.Module, names: Iterable[str], checkpoint: Checkpoint | None
) -> dict[str, Tensor]:
    """What the next checkpoints are compared with. An adapter's base is no part of them."""
    weights = outline_of(model).parameters()
    if checkpoint is not None and checkpoint.adapter:
        names = [name for name in names if weights[name].requires_grad]
    return {name: weights[name].detach().to("cpu", copy=True) for name in names}


def _own_values(shot: Run) -> dict[str, dict[str, float]]:
    """The snapshot's values, without those that a recorder pools or a run derives."""
    values = {}
    for name in shot.metrics:
        metric = METRICS.get(name)
        if metric is None or metric.tier != "derived":
            values[name] = {
                site: value
                for site, value in shot.table(name).at(0).items()
                if not (metric and metric.pool) or shot.layout.sites[site].kind == "parameter"
            }
    return values


def _drop_missing(
    values: dict[str, dict[str, float]], loaded: Loaded, checkpoint: Checkpoint
) -> None:
    """A parameter that the file lacks holds random values. Nothing may rest on them."""
    parameters = outline_of(loaded.model).parameters()
    if used := [
        name
        for name in loaded.missing
        if name in values.get("grad_norm", {})
        or name not in parameters
        or not parameters[name].requires_grad
    ]:
        raise mismatch(checkpoint, "the file lacks", used)
    for by_site in values.values():
        for name in loaded.missing:
            by_site.pop(name, None)


def _adapter_norms(checkpoint: Checkpoint, layout: Layout) -> Iterator[tuple[str, float]]:
    """On disk a name has PEFT's prefix, and lacks the adapter's name."""
    norms = adapter_norms(checkpoint)
    for name in layout.sites:
        if (stored := ADAPTER_PREFIX + name.replace(".default", "")) in norms:
            yield name, norms[stored]


def _as_stored(layout: Layout, checkpoint: Checkpoint | None) -> Layout:
    """The model runs in float32, but the stored type decides which updates are rounded away."""
    weights = {} if checkpoint is None or checkpoint.adapter else checkpoint.weights
    if len(dtypes := {dtype_name(tensor) for tensor in weights.values()}) != 1:
        return layout
    stored = {s.name: replace(s, dtype=min(dtypes)) for s in layout.of_kind("parameter")}
    return Layout(layout.stacks, layout.sites | stored)


def _described(info: Info, shot: Run, loaded: Loaded, task: Task) -> Info:
    own = [note for note in shot.info.notes if task.may_be_padded or "padding mask" not in note]
    notes = [*info.notes, *loaded.notes, *own]
    if task.synthetic:
        notes.append(
            "The batch is synthetic, so gradients and activations on real data may differ."
        )
    if loaded.missing:
        names = ", ".join(loaded.missing)
        notes.append(f"Not in the checkpoint and not used by the loss, so left out: {names}.")
    return replace(
        info,
        model=type(loaded.model).__name__,
        data=task.description,
        classes=shot.info.classes,
        notes=notes,
        versions=shot.info.versions,
    )
