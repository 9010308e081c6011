"""A batch and a loss for a model that the user gave without them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normprobe.checkpoints.models import inputs, losses
from normprobe.checkpoints.models.inputs import Materials
from normprobe.checkpoints.models.subject import CannotRunError, Task
from normprobe.structure import main_tensor

_CONTEXT_NAMES = ("block_size", "context", "context_length", "max_seq_len", "seq_len", "max_len")
# The side of a batch that reads the same with its first two dimensions swapped.
_SQUARE = 24
# A smaller table holds token types, not positions.
_FEWEST_POSITIONS = 8


def guess_task(model: nn.Module, materials: Materials) -> Task:
    """The model's layers show what it takes, and a trial pass what it gives."""
    kinds = nn.Embedding | nn.Conv2d | nn.Linear | nn.MultiheadAttention
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    if not layers:
        raise CannotRunError("Cannot tell what input the model takes")
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    generator = torch.Generator().manual_seed(materials.seed)
    if isinstance(first := layers[0], nn.Conv2d):
        size = _setting(model, ("img_size", "image_size")) or inputs.IMAGE_SIDE
        height, width = (size, size) if isinstance(size, int) else size
        batch = inputs.images(inputs.ROWS, first.in_channels, (height, width), generator)
        words = f"{len(batch)} synthetic {height} × {width} images"
    elif tables:
        batch = _tokens(model, tables, materials)
        words = materials.corpus.describe(batch)
    else:
        width = (
            first.embed_dim if isinstance(first, nn.MultiheadAttention) else first.weight.shape[1]
        )
        batch = torch.randn(_SQUARE, _SQUARE, width, generator=generator)
        words = f"{_SQUARE} × {_SQUARE} synthetic vectors of width {width}"

    with torch.no_grad():
        shape = _forward(model, batch).shape
    read: Callable[[Tensor], Tensor]
    real = False
    if not shape:
        name, read = "The model's own loss", torch.as_tensor
    elif tables and shape[:-1] == batch.shape and shape[-1] >= tables[0].num_embeddings:
        name, read = (
            "Next-token loss",
            partial(losses.token_loss, targets=losses.next_tokens(batch)),
        )
        real = materials.corpus.tokenizer is not None
    elif len(shape) == 2:
        name = "Loss against synthetic, random labels"
        read = partial(losses.random_label_loss, seed=materials.seed)
    else:
        name = "Squared error against noise"
        read = partial(losses.random_target_loss, seed=materials.seed)
    return Task(lambda model: read(_forward(model, batch)), f"{name} on {words}", not real)


def _tokens(model: nn.Module, tables: list[nn.Embedding], materials: Materials) -> Tensor:
    vocabulary, *others = (table.num_embeddings for table in tables)
    limits = [_setting(model, _CONTEXT_NAMES), *(n for n in others if n >= _FEWEST_POSITIONS)]
    length = min(limit for limit in [inputs.LENGTH, *limits] if isinstance(limit, int))
    ids = materials.corpus.rows(inputs.ROWS, length, vocabulary)
    if all(getattr(module, "batch_first", True) for module in model.modules()):
        return ids
    # Such a model may take (time, batch), or may transpose. With row i starting at token i of
    # the text, rows and columns are the same passages.
    side = min(_SQUARE, ids.shape[1])
    return ids.flatten()[: 2 * side - 1].unfold(0, side, 1).contiguous()


def _forward(model: nn.Module, batch: Tensor) -> Tensor:
    weight = next(model.parameters())
    batch = batch.to(weight.device, weight.dtype if batch.is_floating_point() else None)
    arguments = inspect.signature(model.forward).parameters
    # Without them, nanoGPT and its kin give the logits of the last position only.
    named = {"targets": batch.roll(-1, dims=1)} if "targets" in arguments else {}
    # An encoder-decoder gets the batch on both sides.
    required = sum(
        argument.default is argument.empty and argument.name not in named
        for argument in arguments.values()
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    )
    result = model(*[batch] * max(1, required), **named)
    output = result if isinstance(result, Tensor) else main_tensor(result)
    if output is None:
        raise TypeError(f"it returned {type(result).__name__}, with no tensor of outputs")
    return output


def _setting(model: nn.Module, names: tuple[str, ...]) -> Any:
    holders = (h for m in model.modules() for h in (m, getattr(m, "config", None)))
    found = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in found if isinstance(value, int | tuple)), None)
