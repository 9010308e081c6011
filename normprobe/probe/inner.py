"""The detail tier's readings that no module's output shows: attention, and embedding lookups."""

import math
from typing import Any

import torch
from torch import Tensor

from normprobe.probe import attention
from normprobe.probe.hooks import ModuleHook
from normprobe.probe.passes import Pass
from normprobe.structure import PRODUCTS, tensors_in


class InnerReader:
    def __init__(self) -> None:
        #: Sizes of the products of two activations since the last softmax.
        self._product_sizes: set[int] = set()

    def read(
        self,
        current: Pass,
        hook: ModuleHook,
        parameter_names: dict[int, str],
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        """`hook` is that of the module in which the operation ran."""
        if op == "embedding" and len(args) > 1 and type(result) is Tensor and result.numel():
            if name := parameter_names.get(id(args[1])):
                padding_row = args[2] if len(args) > 2 else kwargs.get("padding_idx")
                smallest = _smallest_row(args[0], result, padding_row, hook.fitting_masks(result))
                current.extras.append((name, {"used_row_norm_min": smallest}))
        elif not hook.in_block or (op in _READ and next(tensors_in((args, kwargs))).is_mps):
            return
        elif op == "scaled_dot_product_attention":
            current.attentions.append(
                attention.fused_attention(args, kwargs, hook.masks_in_force())
            )
        elif op == "multi_head_attention_forward":
            masks = hook.masks_in_force()
            current.attentions.append(attention.multi_head_attention(args, kwargs, masks))
        elif op in PRODUCTS and all(tensor.dim() > 2 for tensor in tensors_in(args)):
            self._product_sizes.add(result.numel())
        elif op == "softmax" and args and self._is_attention(args[0], args, kwargs):
            self._product_sizes.clear()
            current.attentions.append(
                attention.written_out_attention(args[0], hook.masks_in_force())
            )

    def _is_attention(self, logits: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Unlike a router's softmax, it follows a product of activations."""
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        plain = type(logits) is Tensor and logits.dim() > 2
        return plain and dim in (-1, logits.dim() - 1) and logits.numel() in self._product_sizes


_READ = ("scaled_dot_product_attention", "multi_head_attention_forward", "softmax")


def _smallest_row(ids: Tensor, rows: Tensor, padding_row: int | None, fits: list[Tensor]) -> Tensor:
    used = torch.ones_like(ids, dtype=torch.bool) if padding_row is None else ids != padding_row
    if len(fits) == 1:
        used = used & fits[0][..., 0]
    if rows.is_mps:
        rows, used = rows.cpu(), used.cpu()
    norms = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)
    return torch.where(used, norms, math.inf).min()
