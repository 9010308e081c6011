"""Runs the user's own `file.py:build`, and loads checkpoints into the model that it returns."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normprobe.checkpoints.checkpoint import Checkpoint, is_buffer
from normprobe.checkpoints.models.guess import guess_task
from normprobe.checkpoints.models.inputs import Materials
from normprobe.checkpoints.models.subject import Loaded, Task, cause_of, mismatch
from normprobe.checkpoints.stored import Stored, identical, whole
from normprobe.errors import NormProbeError
from normprobe.structure import strip_wrappers


class Custom:
    stock = False

    def __init__(self, spec: str, materials: Materials) -> None:
        self._materials = materials
        path, name = parse_spec(spec)
        # As for a script, the file's neighbours can be imported.
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        with _users_code(spec):
            namespace = runpy.run_path(str(path), run_name=path.stem)
            if not callable(build := namespace.get(name)):
                raise NormProbeError(f"{path} defines no function named {name}.")
            built = build()
        paired = isinstance(built, tuple) and len(built) == 2
        self._model: nn.Module = built[0] if paired else built
        self._loss: Callable[[Any], Tensor] | None = built[1] if paired else None
        if not isinstance(self._model, nn.Module) or not (
            self._loss is None or callable(self._loss)
        ):
            raise NormProbeError(
                f"{spec} returned {type(built).__name__}. It must return an nn.Module, or "
                "`(model, loss_fn)`."
            )

    def load(self, checkpoint: Checkpoint | None) -> Loaded:
        return Loaded(self._model) if checkpoint is None else _fill(self._model, checkpoint)

    def task(self, model: Any) -> Task:
        if self._loss is not None:
            return Task(
                self._loss, "The loss and the batch that --model returned", may_be_padded=True
            )
        if _is_from_transformers(model):
            from normprobe.checkpoints.models.tasks import choose_task

            return choose_task(model, self._materials)
        return guess_task(model, self._materials)


def parse_spec(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise NormProbeError(f"--model takes file.py:function, and got {spec}.")
    if not (path := Path(file).expanduser()).is_file():
        raise NormProbeError(f"{file} does not exist.")
    return path, name


@contextmanager
def _users_code(spec: str) -> Iterator[None]:
    try:
        yield
    except NormProbeError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(parse_spec(spec)[0])]
        line = f" at line {own[-1].lineno}" if own else ""
        raise NormProbeError(f"{spec} failed{line} with {cause_of(error)}") from error


def _is_from_transformers(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "from_pretrained")


def _fill(model: nn.Module, checkpoint: Checkpoint) -> Loaded:
    """A strict `load_state_dict` that allows for prefixes, ties and stale buffers."""
    state = {strip_wrappers(n): t for n, t in model.state_dict(keep_vars=True).items()}
    targets = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    given = _renamed(checkpoint.tensors, targets)
    sources: dict[int, Stored] = {}
    for name in targets.keys() & given.keys():
        if not identical(sources.setdefault(id(targets[name]), given[name]), given[name]):
            raise mismatch(checkpoint, "the model ties, and the file does not,", [name])
    if missing := [name for name, tensor in targets.items() if id(tensor) not in sources]:
        raise mismatch(checkpoint, "the file lacks", missing)
    buffers = {strip_wrappers(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    known = targets.keys() | buffers
    if spare := [n for n, tensor in given.items() if n not in known and not is_buffer(n, tensor)]:
        raise mismatch(checkpoint, "the model has no", spare)
    if shapes := [
        f"{name} ({list(sources[id(tensor)].shape)} against {list(tensor.shape)})"
        for name, tensor in targets.items()
        if sources[id(tensor)].shape != tensor.shape
    ]:
        raise mismatch(checkpoint, "they differ in the shape of", shapes)
    with torch.no_grad():
        for tensor in {id(tensor): tensor for tensor in targets.values()}.values():
            tensor.copy_(whole(sources[id(tensor)]))
    return Loaded(model)


def _renamed(given: dict[str, Stored], targets: dict[str, Tensor]) -> dict[str, Stored]:
    """`given` under the model's names. Either may have a prefix, as Lightning's `net.` is."""
    options = [
        {new + name.removeprefix(old): tensor for name, tensor in given.items()}
        for old, new in [
            *((prefix, "") for prefix in _prefixes(list(given))),
            *(("", prefix) for prefix in _prefixes(list(targets))),
        ]
    ]
    whole_options = (option for option in options if len(option) == len(given))
    return max(whole_options, key=lambda option: len(option.keys() & targets.keys()))


def _prefixes(names: list[str]) -> list[str]:
    """Those of the middle name, which a stray tensor at either end does not sway."""
    parts = names[len(names) // 2].split(".") if names else [""]
    return ["".join(f"{part}." for part in parts[:length]) for length in range(len(parts))]
