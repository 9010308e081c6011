"""Norms that equal their float64 value over the whole range of any float type.

`Tensor.norm()` does not: on a CPU its float32 sum drifts by 0.2% over 4e7 elements, and
anywhere the squares of 1e20 overflow and those of 1e-30 vanish.

Inputs are dense tensors that need no gradient. A CPU tensor gives a float. Any other gives a
0-d float64 tensor on its device, so that the host never waits.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Scalar = float | Tensor

# Rows this short sum accurately in float32, and their norms are then summed in float64.
_ROW = 256
# Up to this size, converting to float64 costs less than the extra calls of the row method.
_SMALL = 8192
# Elements converted at a time: within the cache on a CPU, 128 MB of float64 on a device.
_CPU_CHUNK = 1 << 19
_DEVICE_CHUNK = 1 << 24
# A float32 norm above this lost nothing that matters to underflow.
_SAFE_FLOOR = 1e-12


def chunk_size(tensor: Tensor) -> int:
    """How many elements to work on at a time, where a temporary copy is needed."""
    return _CPU_CHUNK if tensor.is_cpu else _DEVICE_CHUNK


def chunks(tensor: Tensor, limit: int | None = None) -> Iterator[Tensor]:
    """Views that cover `tensor`, cut along leading dimensions to at most `limit` elements."""
    limit = limit or chunk_size(tensor)
    if tensor.numel() <= limit:
        yield tensor
    elif (slices := limit // (tensor.numel() // len(tensor))) > 0:
        yield from tensor.split(slices)
    else:
        for piece in tensor.unbind():
            yield from chunks(piece, limit)


def l2_norm(tensor: Tensor) -> Scalar:
    if not tensor.is_cpu:
        return _device_norms([tensor])[0]
    if tensor.numel() > _SMALL and tensor.dtype != torch.float64:
        whole = tensor.dtype == torch.float32 and tensor.is_contiguous()
        pieces = [tensor] if whole else chunks(tensor)
        norm = math.hypot(*(_norm_by_rows(piece.float().reshape(-1)) for piece in pieces))
        if _SAFE_FLOOR < norm < math.inf:
            return norm
    return joined([torch.linalg.vector_norm(piece.double()) for piece in chunks(tensor)], 2)


def l2_norms(tensors: Sequence[Tensor]) -> list[Scalar]:
    """`l2_norm` of each tensor, with many tensors to a call."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    norms: list[Scalar] = [0.0] * len(tensors)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu and (tensor.numel() > _SMALL or tensor.itemsize == 1):
            norms[index] = l2_norm(tensor)
        else:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    for (device, _), indices in groups.items():
        group = [tensors[index] for index in indices]
        if device.type == "cpu":
            results = torch.stack(torch._foreach_norm(group, 2, torch.float64)).tolist()
        else:
            results = _device_norms(group)
        for index, result in zip(indices, results, strict=True):
            norms[index] = result
    return norms


def l1_norm(tensor: Tensor) -> Scalar:
    return joined([piece.double().abs().sum() for piece in chunks(tensor)], 1)


def distance(first: Tensor, second: Tensor) -> Scalar:
    """‖first − second‖₂. The difference is taken in float32 or wider, a chunk at a time."""
    wide = torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32
    pairs = zip(chunks(first), chunks(second), strict=True)
    return joined([l2_norm(a.to(wide) - b.to(wide)) for a, b in pairs], 2)


def peak(tensor: Tensor) -> Scalar:
    """The largest magnitude, or NaN if there is one. The tensor must not be empty."""
    if not tensor.is_cpu:
        largest: Tensor = torch.linalg.vector_norm(tensor, math.inf)
        return largest
    # On a CPU this is many times faster than the infinity norm.
    low, high = torch.aminmax(tensor)
    return max(float(high), -float(low))


def row_norms(matrix: Tensor) -> Tensor:
    """The float64 norm of each slice along the first dimension."""
    if matrix[0].numel() > chunk_size(matrix):
        return torch.stack([torch.as_tensor(n, dtype=torch.float64) for n in l2_norms([*matrix])])
    rows = (piece.reshape(len(piece), -1).double() for piece in chunks(matrix))
    return torch.cat([torch.linalg.vector_norm(piece, dim=1) for piece in rows])


def _norm_by_rows(flat: Tensor) -> float:
    spare = len(flat) % _ROW
    if spare:
        tail = float(torch.linalg.vector_norm(flat[-spare:], dtype=torch.float64))
        return math.hypot(_norm_by_rows(flat[:-spare]), tail)
    rows = torch.linalg.vector_norm(flat.view(-1, _ROW), dim=1)
    return float(torch.linalg.vector_norm(rows, dtype=torch.float64))


def joined(parts: Sequence[Scalar], power: float) -> Scalar:
    """The Lp norm of a whole from those of its parts."""
    on_device = [part for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    if len(parts) == 1:
        return on_device[0] if on_device else float(parts[0])
    whole: Tensor = torch.linalg.vector_norm(
        torch.stack(on_device) if on_device else torch.tensor(parts, dtype=torch.float64), power
    )
    return whole if on_device else float(whole)


def _device_norms(tensors: Sequence[Tensor]) -> list[Scalar]:
    """One copy into float64 scratch and one reduction for each `_DEVICE_CHUNK` elements."""
    batches: list[list[tuple[int, Tensor]]] = [[]]
    room = _DEVICE_CHUNK
    for index, tensor in enumerate(tensors):
        for piece in chunks(tensor, _DEVICE_CHUNK):
            if piece.numel() > room:
                batches.append([])
                room = _DEVICE_CHUNK
            batches[-1].append((index, piece))
            room -= piece.numel()
    parts: list[list[Scalar]] = [[] for _ in tensors]
    for batch in batches:
        pieces = [piece for _, piece in batch]
        scratch = [torch.empty_like(piece, dtype=torch.float64) for piece in pieces]
        torch._foreach_copy_(scratch, pieces)
        for (index, _), norm in zip(batch, torch._foreach_norm(scratch), strict=True):
            parts[index].append(norm)
        del scratch
    return [joined(norms, 2) for norms in parts]
