"""Attention logits and entropy. Fused kernels never show them, so they are computed again."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normprobe.probe.padding import Masks
from normprobe.probe.tally import Statistics
from normprobe.tensors import chunk_size

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MHA_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
# Additive masks use -inf, the type's minimum, or in older code -10,000.
_MASKED_BELOW = -9000.0


def fused_attention(
    args: tuple[Any, ...], kwargs: dict[str, Any], masks: Masks
) -> list[Statistics]:
    """For a call of `scaled_dot_product_attention`."""
    given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
    query, key, mask = given["query"], given["key"], given.get("attn_mask")
    if not all(type(t) is Tensor and not t.is_nested for t in (query, key)):
        return []
    if mask is not None and type(mask) is not Tensor:
        return []
    query, key = _with_heads(query, masks), _with_heads(key, masks)
    if mask is not None and mask.dim() == 3 and given["query"].dim() == 3 and len(mask) > 1:
        mask = mask.unflatten(0, query.shape[:2])
    elif mask is not None and mask.dim() > 4:
        mask = mask.expand(*given["query"].shape[:-1], -1).flatten(0, -4)
    bias = None if mask is None else _additive(mask, visible=True)
    causal = bool(given.get("is_causal"))
    return list(_from_queries(query, key, [bias], causal, given.get("scale"), masks))


def multi_head_attention(
    args: tuple[Any, ...], kwargs: dict[str, Any], masks: Masks
) -> list[Statistics]:
    """For the function behind `nn.MultiheadAttention`, which projects and attends in one."""
    bound = _MHA_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    extra_keys = given["add_zero_attn"] or given["bias_k"] is not None
    if extra_keys or given["static_k"] is not None or given["query"].dim() != 3:
        return []
    if given["use_separate_proj_weight"]:
        weights = given["q_proj_weight"], given["k_proj_weight"]
    else:
        weights = given["in_proj_weight"].chunk(3)[:2]
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)[:2]
    query, key = (
        F.linear(given[name], weight, bias)
        .unflatten(-1, (given["num_heads"], -1))
        .permute(1, 2, 0, 3)
        for name, weight, bias in zip(("query", "key"), weights, biases, strict=True)
    )
    pairs, padding = given["attn_mask"], given["key_padding_mask"]
    if pairs is not None and pairs.dim() == 3:
        pairs = pairs.unflatten(0, query.shape[:2])
    hidden = [pairs, None if padding is None else padding[:, None, None]]
    offsets = [None if mask is None else _additive(mask, visible=False) for mask in hidden]
    return list(_from_queries(query, key, offsets, False, None, masks))


def written_out_attention(logits: Tensor, masks: Masks) -> list[Statistics]:
    """For the input of a softmax over keys, masks already added."""
    logits = _with_heads(logits, masks)
    real = _real_queries(logits, masks)
    return [_statistics(logits[part], real[part]) for part in _parts(logits, logits.shape[-1])]


def _from_queries(
    query: Tensor,
    key: Tensor,
    offsets: list[Tensor | None],
    causal: bool,
    scale: float | None,
    masks: Masks,
) -> Iterator[Statistics]:
    batch, heads, queries, width = query.shape
    keys = key.shape[2]
    key = key.expand(batch, -1, -1, -1)
    real = _real_queries(query, masks)
    full = [o.expand(batch, heads, queries, keys) for o in offsets if o is not None]
    for part in _parts(query, keys):
        rows, _, positions = part
        shared = key[rows].double().repeat_interleave(heads // key.shape[1], 1)
        logits = query[part].double() @ shared.mT * (width**-0.5 if scale is None else scale)
        for offset in full:
            logits = torch.where(offset[part] < _MASKED_BELOW, -math.inf, logits + offset[part])
        if causal:
            future = logits.new_ones(logits.shape[2:], dtype=torch.bool).triu(positions.start + 1)
            logits = logits.masked_fill(future, -math.inf)
        yield _statistics(logits, real[part])


def _parts(x: Tensor, keys: int) -> Iterator[tuple[slice, slice, slice]]:
    """Slices of (batch, head, query) whose logits fit one chunk."""
    batch, heads, queries = x.shape[:3]
    span = max(1, chunk_size(x) // (2 * heads * keys))
    rows = max(1, span // queries)
    for first in range(0, batch, rows):
        for start in range(0, queries, span):
            yield slice(first, first + rows), slice(None), slice(start, start + span)


def _statistics(logits: Tensor, real: Tensor) -> Statistics:
    logits = logits.double()
    largest = logits.amax(-1)
    real = real & (largest != -math.inf)
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    return {
        "attn_logit_max": torch.where(real, largest, -math.inf).max(),
        "attn_entropy": torch.where(real, entropy, 0).sum(),
        "attn_entropy/n": real.sum(dtype=torch.float64),
    }


def _with_heads(x: Tensor, masks: Masks) -> Tensor:
    """As (batch, head, token, ...), where the heads may have been folded into the batch."""
    if x.dim() > 3:
        return x.flatten(0, -4)
    x = x.reshape(-1, *x.shape[-2:])
    batch = len(masks[0][1]) if masks and len(x) % len(masks[0][1]) == 0 else len(x)
    return x.reshape(batch, -1, *x.shape[1:])


def _real_queries(x: Tensor, masks: Masks) -> Tensor:
    batch, _, queries = x.shape[:3]
    for _, real in masks:
        if real.shape == (batch, queries):
            return real[:, None].to(x.device)
    return x.new_ones((batch, 1, queries), dtype=torch.bool)


def _additive(mask: Tensor, *, visible: bool) -> Tensor:
    """`visible` is what True means in a boolean mask."""
    return mask if mask.is_floating_point() else torch.where(mask == visible, 0.0, -math.inf)
