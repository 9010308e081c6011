"""Scales 8-bit weights back to their values, and refuses packed ones."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normprobe.checkpoints.stored import Stored, whole
from normprobe.errors import NormProbeError

_PACKED = re.compile(
    r"(^|\.)(qweight|qzeros|weight_packed|W_q|_packed_params|weight_zero_point|quant_state"
    r"|weight\.absmax|weight\._data|\w+_proj_blocks)(\.|$)"
)
#: The name of the scale beside `weight`, and what multiplies it.
_SCALES = {
    "weight_scale": 1.0,
    "weight_scale_inv": 1.0,
    "scale_weight": 1.0,
    "scale": 1.0,
    "SCB": 1 / 127,  # bitsandbytes stores each row's largest magnitude.
}
_ACTIVATION_SCALE = re.compile(r"(^|\.)((input|activation|[qkv]|kv)_scale|scale_input)$")
_USUAL_BLOCK = 128


@dataclass(frozen=True)
class Scaled:
    """8-bit values times one scale for each block of `block` elements."""

    values: Stored
    scales: Stored
    block: tuple[int, ...]
    factor: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def rows(self, start: int, stop: int) -> Tensor:
        scales = self._grid[torch.arange(start, stop) // self.block[0]]
        for axis in range(1, len(self.shape)):
            if scales.shape[axis] > 1:
                scales = scales.index_select(
                    axis, torch.arange(self.shape[axis]) // self.block[axis]
                )
        return self.values.rows(start, stop).float() * scales

    @cached_property
    def _grid(self) -> Tensor:
        return (whole(self.scales).float() * self.factor).reshape(_padded(self.scales, self.values))


def dequantize(tensors: dict[str, Stored], config: dict[str, Any], path: Path) -> dict[str, Stored]:
    """`tensors` with each 8-bit weight and its scale joined into one."""
    block = (config.get("quantization_config") or {}).get("weight_block_size")
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if _PACKED.search(name):
            raise _packed(name, path)
        if tensor.dtype.itemsize == 1 and tensor.shape and (scale := _scale_of(name, tensors)):
            if tensor.dtype == torch.uint8:
                raise _packed(name, path)
            joined[name] = _scaled(tensor, joined.pop(scale[0]), scale, block, path)
        elif name.endswith("weight") and not _is_real_or_complex(tensor):
            raise _packed(name, path)
    if any(isinstance(tensor, Scaled) for tensor in joined.values()):
        return {name: t for name, t in joined.items() if not _ACTIVATION_SCALE.search(name)}
    return joined


def _is_real_or_complex(tensor: Stored) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _scale_of(name: str, tensors: dict[str, Stored]) -> tuple[str, float] | None:
    siblings = {f"{name}_scale": 1.0, f"{name}_scale_inv": 1.0}
    if name.endswith("weight"):
        siblings = {name.removesuffix("weight") + key: factor for key, factor in _SCALES.items()}
    return next((pair for pair in siblings.items() if pair[0] in tensors), None)


def _scaled(
    values: Stored, scales: Stored, scale: tuple[str, float], stated: list[int] | None, path: Path
) -> Scaled:
    name, factor = scale
    grid = _padded(scales, values)
    if len(grid) == len(values.shape) and 0 not in grid and scales.dtype.is_floating_point:
        even = [size // count for size, count in zip(values.shape, grid, strict=True)]
        # Blocks need not divide the matrix, so their size cannot always be told from the shapes.
        tile = stated or ([_USUAL_BLOCK] * 2 if name.endswith("_inv") else even)
        for block in ([*even[: -len(tile)], *tile], even):
            counts = (math.ceil(n / max(1, b)) for n, b in zip(values.shape, block, strict=False))
            if tuple(counts) == grid and 0 not in block:
                return Scaled(values, scales, tuple(block), factor)
    raise _packed(name, path)


def _padded(scales: Stored, values: Stored) -> tuple[int, ...]:
    return scales.shape + (1,) * (len(values.shape) - len(scales.shape))


def _packed(name: str, path: Path) -> NormProbeError:
    return NormProbeError(
        f"{path} holds packed quantized weights ({name}), and the norm of packed bytes means "
        "nothing. Inspect the model before quantization, or dequantize it and save that."
    )
