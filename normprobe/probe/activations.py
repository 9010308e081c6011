"""Statistics of one activation. `real`, where given, broadcasts to it and is False at padding."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from normprobe.probe.tally import Statistics
from normprobe.tensors import Scalar, chunk_size, joined, l2_norm, peak

_BFLOAT16_MAGNITUDES = 1 << 15


def scale_statistics(x: Tensor, real: Tensor | None) -> Statistics:
    if real is None:
        return {"act_rms": l2_norm(x), "act_rms/n": float(x.numel()), "act_max": peak(x)}
    norms, peaks = zip(*((l2_norm(p), peak(p)) for p in _unpadded(x, real)), strict=True)
    statistics = {
        "act_rms": joined(norms, 2),
        "act_rms/n": real_elements(x, real),
        "act_max": joined(peaks, math.inf),
    }
    if not x.is_cpu or not math.isfinite(peak(x)):
        statistics["pad_nonfinite"] = nonfinite_padding(x, real)
    return statistics


def masked_norm(x: Tensor, real: Tensor | None) -> Scalar:
    return l2_norm(x) if real is None else joined([l2_norm(p) for p in _unpadded(x, real)], 2)


def real_elements(x: Tensor, real: Tensor) -> Tensor:
    return real.sum(dtype=torch.float64) * (x.numel() // real.numel())


def nonfinite_padding(x: Tensor, real: Tensor) -> Tensor:
    features = tuple(range(min(2, x.dim() - 1), x.dim()))
    peaks = torch.linalg.vector_norm(x, math.inf, features, keepdim=True)
    count: Tensor = (~peaks.isfinite() & ~real).sum(dtype=torch.float64)
    return count


def block_statistics(
    x: Tensor, real: Tensor | None, block_input: Tensor | None, tokens_first: bool
) -> Statistics:
    """The detail tier of a block's output, a few sequences at a time."""
    real = x.new_ones((), dtype=torch.bool) if real is None else real
    comparable = block_input is not None and block_input.shape == x.shape
    parts = [x, real.expand(*x.shape[:-1], 1), *([block_input] if comparable else [])]
    sequences = [_as_sequences(part, tokens_first) for part in parts if part is not None]
    rows = max(1, chunk_size(x) // sequences[0][0].numel())
    totals: dict[str, Tensor] = {}
    for pieces in zip(*(part.split(rows) for part in sequences), strict=True):
        for name, value in _sequence_statistics(*pieces).items():
            totals[name] = totals[name] + value if name in totals else value
    return dict(totals)


def _as_sequences(x: Tensor, tokens_first: bool) -> Tensor:
    """As (sequence, token, feature). In a matrix each row is a sequence of one token."""
    if x.dim() < 3:
        return x.reshape(-1, 1, x.shape[-1])
    return (x.transpose(0, 1) if tokens_first else x).flatten(1, -2)


def _sequence_statistics(
    x: Tensor, real: Tensor, before: Tensor | None = None
) -> dict[str, Tensor]:
    x = torch.where(real, x, 0)
    tokens = real.sum((1, 2), dtype=torch.float64)
    bins = x.abs().bfloat16().view(torch.int16).flatten().long() & (_BFLOAT16_MAGNITUDES - 1)
    histogram = tokens.new_zeros(_BFLOAT16_MAGNITUDES)
    histogram.scatter_add_(0, bins, tokens.new_ones(()).expand(len(bins)))
    histogram[0] -= (real.numel() - tokens.sum()) * x.shape[-1]
    x = x.double()
    unit = _directions(x)
    pair_sums = unit.sum(1).square().sum(1) - unit.square().sum((1, 2))
    statistics = {
        "act_median": histogram,
        "act_kurtosis": x.square().square().sum(),
        "token_similarity": torch.where(tokens > 1, pair_sums / (tokens**2 - tokens), 0).sum(),
        "token_similarity/n": (tokens > 1).sum(dtype=torch.float64),
    }
    if before is not None:
        cosines = unit * _directions(torch.where(real, before, 0).double())
        statistics |= {"block_cosine": cosines.sum(), "block_cosine/n": tokens.sum()}
    return statistics


def _directions(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x, dim=-1, eps=1e-300)


def _unpadded(x: Tensor, real: Tensor) -> Iterator[Tensor]:
    """Pieces of `x` with zeros for padding, so that no full copy is made."""
    if x.numel() <= chunk_size(x) or real.dim() == 1:
        yield torch.where(real, x, 0)
    elif len(x) == 1:
        yield from _unpadded(x[0], real[0])
    else:
        rows = max(1, chunk_size(x) // x[0].numel())
        real = real.expand(len(x), *real.shape[1:])
        for piece, mask in zip(x.split(rows), real.split(rows), strict=True):
            yield from _unpadded(piece, mask)
