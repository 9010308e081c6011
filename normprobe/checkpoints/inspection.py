"""Decides how much can be measured of a source, and measures it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.locate import find_checkpoints, find_config
from normprobe.checkpoints.models.custom import Custom, parse_spec
from normprobe.checkpoints.models.inputs import Corpus, Materials
from normprobe.checkpoints.models.subject import Builder, CannotRunError, cause_of
from normprobe.checkpoints.scan import OnProgress, describe, scan_series
from normprobe.checkpoints.series import Series, logged_scalars, open_series
from normprobe.errors import NormProbeError
from normprobe.record import Info, Run

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GIVE_A_LOSS = " The function can return `(model, loss_fn)`, where `loss_fn(model)` is the loss."


@dataclass(frozen=True)
class Request:
    """The arguments of `normprobe inspect`."""

    sources: Sequence[str] = ()
    init: bool = False
    weights_only: bool = False
    model: str | None = None
    text: Path | None = None
    tokenizer: str | None = None
    steps: Sequence[int] | None = None
    device: str = "cpu"
    seed: int = 0
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if not self.sources and not self.model:
            raise NormProbeError("Give a hub id, a model folder, checkpoint files or --model.")
        needs_model = {"init": self.init, "model": self.model, "text": self.text}
        for option, given in {**needs_model, "tokenizer": self.tokenizer}.items():
            if given and self.weights_only:
                raise NormProbeError(f"--weights-only builds no model, so it excludes --{option}.")
        if self.init and len(self.sources) != (0 if self.model else 1):
            raise NormProbeError(
                "--init makes fresh weights from one config, or from --model alone."
            )
        if self.steps is not None and (self.init or not self.sources):
            raise NormProbeError("--steps needs checkpoints.")
        if self.model:
            parse_spec(self.model)


def inspect_model(request: Request, on_progress: OnProgress | None = None) -> Run:
    """Gradients and activations where the model can be built, and weights in any case."""
    progress = on_progress or (lambda stage, done, total: None)
    device = usable_device(request.device)
    materials = Materials(Corpus.read(request.text), request.seed)
    progress("finding the model", 0, 1)
    series = open_series(request.sources, request.steps) if _has_weights(request) else None
    if series is not None and request.weights_only:
        return scan_series(series, "only the weights were read", progress)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(request.seed)
            return _measure(request, series, materials, device, progress)
    except CannotRunError as error:
        # These options ask for the model, so weights alone would be the wrong answer.
        if series is None or request.model or request.text or request.tokenizer:
            raise NormProbeError(f"{error}.{_GIVE_A_LOSS if request.model else ''}") from error
        series.notes.insert(0, f"Only the weights were read. {error}.")
        return scan_series(series, "the model could not be run", progress)


def _has_weights(request: Request) -> bool:
    return bool(request.sources) and not request.init


def _measure(
    request: Request,
    series: Series | None,
    materials: Materials,
    device: torch.device,
    progress: OnProgress,
) -> Run:
    from normprobe.checkpoints.gradients import measure_gradients

    if request.tokenizer:
        _require("transformers")
        from normprobe.checkpoints.models.tokenizers import named_tokenizer

        materials.corpus.tokenizer = named_tokenizer(request.tokenizer, request.trust_remote_code)
    builder: Builder
    if request.model:
        builder = Custom(request.model, materials)
        info = Info(parse_spec(request.model)[0].stem)
    else:
        origin = series.first if series else find_config(request.sources[0])
        count = len(series.checkpoints) if series else 1
        builder = _stock_builder(origin, count, request, materials)
        info = Info(origin.name if origin.hub else origin.folder.absolute().name)
    if series is not None:
        info = describe(series)
    elif request.init:
        info.name, info.weights = f"{info.name} at initialization", "initial"
    info.seed = request.seed
    if series is None or len(series.checkpoints) == 1:
        info.kind = "snapshot"
    if series is None:
        return measure_gradients(builder, {0: None}, {}, info, device, progress)
    logged = logged_scalars(series)
    return measure_gradients(builder, series.checkpoints, logged, info, device, progress)


def _stock_builder(
    origin: Checkpoint, count: int, request: Request, materials: Materials
) -> Builder:
    if not origin.adapter and "model_type" not in origin.config:
        raise CannotRunError(
            "There is no config.json that names the model. For gradients and activations, give "
            "its code with --model file.py:build"
        )
    _require("transformers")
    from normprobe.checkpoints.models.pretrained import Pretrained

    def build(weights: Checkpoint, copies: int) -> Pretrained:
        builder = Pretrained(weights, materials, request.trust_remote_code)
        stored = sum(math.prod(tensor.shape) for tensor in set(weights.weights.values()))
        _require_memory(stored or builder.count_parameters(), copies)
        return builder

    if not origin.adapter:
        # The weights, their gradients on a CPU, and for distances up to three more copies.
        return build(origin, 1 + (request.device == "cpu") + (min(count, 3) if count > 1 else 0))
    _require("peft")
    from normprobe.checkpoints.models.adapted import Adapted, with_trained_head

    base = with_trained_head(_base_of(origin), origin)
    return Adapted(build(base, copies=1), base, origin)


def _base_of(adapter: Checkpoint) -> Checkpoint:
    if not (name := adapter.adapter.get("base_model_name_or_path")):
        raise CannotRunError("The adapter does not name its base model")
    revision = adapter.adapter.get("revision")
    try:
        base, *others = find_checkpoints(f"{name}@{revision}" if revision else name)
    except NormProbeError as error:
        raise CannotRunError(f"The base model cannot be read: {error}".rstrip(".")) from error
    if others or base.adapter:
        raise CannotRunError(f"The base model, {name}, is not one model")
    return base


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise CannotRunError(f"{package} is not installed. Install `normprobe[transformers]`")


def _require_memory(parameters: int, copies: int) -> None:
    """Running out would end in the system killing the process, with no message."""
    needed, present = 4 * parameters * copies, _memory()
    if needed > 0.8 * present:
        raise CannotRunError(
            f"Running the model needs over {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{present / 1e9:,.1f} GB"
        )


def _memory() -> float:
    """The machine's bytes of memory, or the container's where that is less."""
    if not hasattr(os, "sysconf"):
        return math.inf
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    return present if limit == "max" else min(present, int(limit))


def usable_device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # Each backend that is absent raises its own kind.
        raise NormProbeError(f"Cannot compute on {name} ({cause_of(error)}).") from error
    return torch.device(name)
