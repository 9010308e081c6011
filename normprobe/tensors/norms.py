"""Norms that equal their float64 value over the whole range of any float type.

`Tensor.norm()` does not: on a CPU its float32 sum drifts by 0.2% over 4e7 elements, and
anywhere the squares of 1e20 overflow and those of 1e-30 vanish.

Inputs are dense tensors that need no gradient. A CPU tensor gives a float. Any other gives a
0-d float64 tensor on its device, so that the host never waits.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Scalar = float | Tensor

# Rows this short sum accurately in float32, and their norms are then summed in float64.
_ROW = 256
# Up to this size, converting to float64 costs less than the extra calls of the row method.
_SMALL = 8192
# Up to this size, a copy into a stack costs less than calls for the tensor alone.
_STACKABLE = 1 << 15
# Up to this many numbers, Python sums them sooner than another call would.
_FEW = 128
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
    if _fits_device_kernel(tensor):
        return _device_norms([tensor])[0]
    if tensor.is_cpu and tensor.numel() > _SMALL and tensor.dtype != torch.float64:
        if tensor.dtype == torch.float32 and tensor.is_contiguous():
            norm = _norm_by_rows(tensor)
        else:
            norm = math.hypot(*(_norm_by_rows(p.float().contiguous()) for p in chunks(tensor)))
        if _SAFE_FLOOR < norm < math.inf:
            return norm
    return joined([torch.linalg.vector_norm(piece.double()) for piece in chunks(tensor)], 2)


def l2_norms(tensors: Sequence[Tensor]) -> list[Scalar]:
    """`l2_norm` of each tensor, with many tensors to a call."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu or not _fits_device_kernel(tensor):
            groups[tensor.is_cpu, tensor.dtype, tensor.shape].append(index)
        else:
            groups[tensor.device, tensor.dtype, None].append(index)
    norms: dict[int, Scalar] = {}
    for key, indices in groups.items():
        reduce = _device_norms if key[-1] is None else _norms_of_alike
        norms.update(zip(indices, reduce([tensors[index] for index in indices]), strict=True))
    return [norms[index] for index in range(len(tensors))]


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


def _norm_by_rows(tensor: Tensor) -> float:
    if spare := tensor.numel() % _ROW:
        flat = tensor.view(-1)
        tail = float(torch.linalg.vector_norm(flat[-spare:], dtype=torch.float64))
        return math.hypot(_norm_by_rows(flat[:-spare]), tail)
    rows = torch.linalg.vector_norm(tensor.view(-1, _ROW), dim=1)
    if rows.numel() <= _FEW:
        return math.hypot(*rows.tolist())
    return float(torch.linalg.vector_norm(rows, dtype=torch.float64))


def _norms_of_alike(tensors: list[Tensor]) -> Sequence[Scalar]:
    """Every block has tensors of the same shapes. Small ones are stacked and reduced together."""
    size = tensors[0].numel()
    if len(tensors) == 1 or not (tensors[0].is_cpu and 0 < size <= _STACKABLE):
        return [l2_norm(tensor) for tensor in tensors]
    count = _CPU_CHUNK // size or 1
    stacks = (torch.stack(tensors[i : i + count]) for i in range(0, len(tensors), count))
    return [norm for stack in stacks for norm in stack_norms(stack)]


def stack_norms(stack: Tensor) -> Sequence[Scalar]:
    """`l2_norm` of each slice of a CPU tensor along its first dimension."""
    count, size = len(stack), math.prod(stack.shape[1:])
    if size % _ROW == 0 and stack.numel() > _SMALL and stack.dtype == torch.float32:
        rows = torch.linalg.vector_norm(stack.reshape(count, -1, _ROW), dim=2)
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).tolist()
        return [n if _SAFE_FLOOR < n < math.inf else l2_norm(stack[i]) for i, n in enumerate(norms)]
    if size > _SMALL or stack.numel() > _CPU_CHUNK:
        return [l2_norm(tensor) for tensor in stack]
    return list(torch.linalg.vector_norm(stack.reshape(count, size).double(), dim=1).tolist())


def joined(parts: Sequence[Scalar], power: float) -> Scalar:
    """The Lp norm of a whole from those of its parts."""
    on_device = [part for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    if len(parts) == 1:
        return on_device[0] if on_device else float(parts[0])
    whole: Tensor = torch.linalg.vector_norm(
        torch.stack(on_device) if on_device else torch.tensor(parts, dtype=torch.float64), power
    )
    return whole if on_device else float(whole)


def _fits_device_kernel(tensor: Tensor) -> bool:
    """Given any other, `_foreach_norm` would copy each whole tensor to float64, or refuse."""
    return not tensor.is_cpu and tensor.itemsize > 1 and tensor.is_contiguous()


def _device_norms(tensors: list[Tensor]) -> Sequence[Scalar]:
    """CUDA's kernel reads each tensor once, many to a launch, and squares in float64."""
    return torch._foreach_norm(tensors, 2, torch.float64)
