"""Finds the padding mask among a module's arguments, and fits it to an activation.

The compiler traces all of this but `MaskArguments.__init__`, so nothing here reads a value.
"""

import inspect
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

#: For each mask in scope: whether it is the decoder's (None if it is the only kind), and a
#: (batch, tokens) tensor that is True at real tokens.
Masks = tuple[tuple[bool | None, Tensor], ...]

_KEEP_NAMES = ("attention_mask", "decoder_attention_mask")
_PAD_NAME = re.compile(r"(?!memory).*pad(ding)?_mask")
_DECODER = re.compile(r"(^|[._])(dec|tgt|trg|target|self_attn_pad)")
_ENCODER = re.compile(r"(^|[._])(enc|src|source)")


def decoder_side(name: str) -> bool | None:
    """Whether the name belongs to a decoder or to an encoder, if it tells."""
    return True if _DECODER.search(name) else False if _ENCODER.search(name) else None


def argument_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(type(module).forward).parameters)[1:]
    except ValueError:
        return []


class MaskArguments:
    """The arguments by which one module takes padding masks."""

    def __init__(self, module: nn.Module, *, is_block: bool) -> None:
        declared = argument_names(module)
        # What a block calls `attention_mask` is over pairs of tokens.
        names = [
            n for n in declared if _PAD_NAME.fullmatch(n) or (n in _KEEP_NAMES and not is_block)
        ]
        self.declared = bool(names)
        if not names and not is_block:
            names = ["attention_mask"]  # It may pass through **kwargs.
        sides = [bool(decoder_side(name)) for name in names]
        self.arguments = tuple(
            (
                name,
                declared.index(name) if self.declared else None,
                side if len({*sides}) > 1 else None,
            )
            for name, side in zip(names, sides, strict=True)
        )

    def masks(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Masks, known: Masks
    ) -> Masks:
        """The masks in force inside this call. It may inherit `outer`, or get `known` ones."""
        found = []
        inherits = not self.declared
        for name, position, side in self.arguments:
            by_position = position is not None and position < len(args)
            mask = args[position] if position is not None and by_position else kwargs.get(name)
            if isinstance(mask, Tensor) and mask.dim() == 2:
                found.append((side, _real_tokens(name, mask, [*args, *kwargs.values()], known)))
            elif mask is not None:
                inherits = True  # The outer mask, expanded for attention.
        return tuple(found) if found else outer if inherits else ()


def _real_tokens(name: str, mask: Tensor, inputs: list[Any], known: Masks) -> Tensor:
    real = mask != 0 if name in _KEEP_NAMES else mask == 0
    if mask.is_floating_point():
        real = torch.where((mask < 0).any(), mask == 0, real)  # An additive mask.
    elif name.endswith("key_padding_mask") or (name in _KEEP_NAMES and mask.dtype != torch.bool):
        return real
    else:
        real = real ^ _is_inverted(real, [x for x in inputs if x is not mask], known)
    if name in _KEEP_NAMES and real.shape[0] == real.shape[1]:
        # It may be a causal mask over pairs of tokens, which pads nothing.
        causal = torch.ones_like(real).tril()
        real = real | (real == causal).all() | (real != causal).all()
    return real


def _is_inverted(real: Tensor, inputs: list[Any], known: Masks) -> Tensor:
    """Libraries disagree on what True means, so the batch has to tell. Later evidence wins."""
    # A sequence of nothing but padding, and none of full length, is the usual batch inverted.
    inverted = (~real).all(1).any() & ~real.all(1).any()
    fitting = [x for x in inputs if isinstance(x, Tensor) and x.shape[:2] == real.shape]
    for x in [x for x in fitting if x.dtype != torch.bool and x.numel()][:1]:
        # Padding repeats one value, and real tokens vary.
        values = x.detach().reshape(*real.shape, -1)[..., 0].float().to(real.device)
        kept_vary, others_vary = _vary(values, real), _vary(values, ~real)
        inverted = torch.where(kept_vary != others_vary, others_vary, inverted)
    for settled in [mask.to(real.device) for _, mask in known if mask.shape == real.shape]:
        inverted = (inverted | (real != settled).all()) & (real != settled).any()
    return inverted


def _vary(values: Tensor, chosen: Tensor) -> Tensor:
    return (
        torch.where(chosen, values, -math.inf).max() > torch.where(chosen, values, math.inf).min()
    )


def fitting_masks(masks: Masks, x: Tensor, decoder: bool | None, order: str) -> list[Tensor]:
    """The masks that could apply to `x`, shaped to broadcast. More than one means doubt.

    `order` settles a batch as long as it is wide: "batch", "tokens" or "either" comes first.
    """
    fits = []
    for side, real in masks:
        if side is not None and decoder is not None and side != decoder:
            continue
        batch, tokens = real.shape
        if x.dim() == 2 and x.shape[0] == batch * tokens and tokens > 1:
            fits.append(real.reshape(-1, 1))
        elif x.dim() > 2:
            straight = x.shape[0] == batch and x.shape[1] == tokens
            turned = x.shape[0] == tokens and x.shape[1] == batch
            features = (1,) * (x.dim() - 2)
            if straight and not (turned and order == "tokens"):
                fits.append(real.reshape(batch, tokens, *features))
            if turned and not (straight and order == "batch"):
                fits.append(real.T.reshape(tokens, batch, *features))
    return [mask.to(x.device) for mask in fits]
