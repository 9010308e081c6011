"""Runs the user's own `file.py:build`, and loads checkpoints into the model that it returns."""

import inspect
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
from normprobe.checkpoints.models import inputs, losses
from normprobe.checkpoints.models.inputs import Materials
from normprobe.checkpoints.models.subject import Loaded, Task, cause_of, mismatch
from normprobe.checkpoints.stored import Stored, identical, whole
from normprobe.errors import NormProbeError
from normprobe.structure import main_tensor, strip_wrappers

_CONTEXT_NAMES = ("block_size", "context", "context_length", "max_seq_len", "seq_len", "max_len")
GIVE_A_LOSS = "Have the function return `(model, loss_fn)`, where `loss_fn(model)` gives the loss."


class Custom:
    stock = False

    def __init__(self, spec: str, materials: Materials) -> None:
        self._materials = materials
        path, name = parse_spec(spec)
        # As for a script, the file's neighbours can be imported.
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        with _users_code(spec):
            self._namespace = runpy.run_path(str(path), run_name=path.stem)
            if not callable(build := self._namespace.get(name)):
                raise NormProbeError(f"{path} defines no function named {name}.")
            built = build()
        pair = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        self._model, self._loss = pair
        if not isinstance(self._model, nn.Module) or not callable(self._loss or callable):
            raise NormProbeError(
                f"{spec} returned {type(built).__name__}. It must return an nn.Module, or "
                "`(model, loss_fn)`."
            )

    def load(self, checkpoint: Checkpoint | None) -> Loaded:
        return Loaded(self._model) if checkpoint is None else _fill(self._model, checkpoint)

    def task(self, model: Any) -> Task:
        if self._loss is not None:
            return Task(self._loss, "The loss and the batch that --model returned")
        if _is_from_transformers(model):
            from normprobe.checkpoints.models.tasks import choose_task

            return choose_task(model, self._materials)
        return _guess_task(model, self._materials)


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


def _guess_task(model: nn.Module, materials: Materials) -> Task:
    """The first layer that the model defines shows what it takes."""
    kinds = nn.Embedding | nn.Conv2d | nn.Linear | nn.MultiheadAttention
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    if not layers:
        raise NormProbeError(f"Cannot tell what input the model takes. {GIVE_A_LOSS}")
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    generator = torch.Generator().manual_seed(materials.seed)
    if isinstance(first := layers[0], nn.Conv2d):
        size = _setting(model, ("img_size", "image_size")) or inputs.IMAGE_SIDE
        height, width = (size, size) if isinstance(size, int) else size
        batch = inputs.images(inputs.ROWS, first.in_channels, (height, width), generator)
        words = f"Loss against random labels on {len(batch)} synthetic {height} × {width} images"
        return Task(_loss(batch, losses.random_label_loss, materials.seed), words, synthetic=True)
    if tables:
        return _token_task(model, tables, materials)
    width = first.embed_dim if isinstance(first, nn.MultiheadAttention) else first.weight.shape[1]
    # As many rows as positions, so that batch-first and sequence-first models read it alike.
    batch = torch.randn(16, 16, width, generator=generator)
    words = f"Squared error against noise on 16 × 16 synthetic vectors of width {width}"
    return Task(_loss(batch, losses.random_target_loss, materials.seed), words, synthetic=True)


def _token_task(model: nn.Module, tables: list[nn.Embedding], materials: Materials) -> Task:
    vocabulary, *others = (table.num_embeddings for table in tables)
    limits = [_setting(model, _CONTEXT_NAMES), *(size for size in others if size >= 8)]
    length = min(limit for limit in [inputs.LENGTH, *limits] if isinstance(limit, int))
    ids = materials.corpus.rows(inputs.ROWS, length, vocabulary)
    targets = torch.cat([ids[:, 1:], ids[:, :1]], dim=1)
    # Without them, nanoGPT and its kin give the logits of the last position only.
    extra = {"targets": targets} if "targets" in inspect.signature(model.forward).parameters else {}

    def read(output: Tensor, seed: int) -> Tensor:
        if output.ndim == 0:
            return output
        if output.shape[:-1] == ids.shape and output.shape[-1] >= vocabulary:
            return losses.token_loss(output, losses.next_tokens(ids).to(output.device))
        return losses.random_label_loss(output, seed)

    words = "Next-token loss, or without token logits a loss against random labels, on "
    loss = _loss(ids, read, materials.seed, extra)
    return Task(loss, words + materials.corpus.describe(ids), materials.corpus.tokenizer is None)


def _loss(
    batch: Tensor,
    read: Callable[[Tensor, int], Tensor],
    seed: int,
    extra: dict[str, Tensor] | None = None,
) -> Callable[[Any], Tensor]:
    def loss(model: Any) -> Tensor:
        weight = next(model.parameters())
        placed = batch.to(weight.device, weight.dtype if batch.is_floating_point() else None)
        named = {name: tensor.to(weight.device) for name, tensor in (extra or {}).items()}
        # An encoder-decoder gets the batch on both sides.
        needed = [
            parameter
            for parameter in inspect.signature(model.forward).parameters.values()
            if parameter.default is parameter.empty and parameter.name not in named
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        output = main_tensor(model(*[placed] * max(1, len(needed)), **named))
        if output is None:
            raise TypeError("the model returned no tensor")
        return read(output, seed)

    return loss


def _setting(model: nn.Module, names: tuple[str, ...]) -> Any:
    holders = (h for m in model.modules() for h in (m, getattr(m, "config", None)))
    found = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in found if isinstance(value, int | tuple)), None)
