"""Normalizers of a (batch, time, width) tensor that torch does not ship in that form."""

import math

import torch
from torch import Tensor, nn

EPS = 1e-5


class Scale(nn.Module):
    """Multiplies by a number, or by a learned tensor of the given shape."""

    def __init__(self, value: float, shape: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self.weight = value if shape is None else nn.Parameter(torch.full(shape, value))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


class ScaledLayerNorm(nn.LayerNorm):
    def __init__(self, width: int, factor: float) -> None:
        super().__init__(width)
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor * super().forward(x)


class ScaleNorm(nn.Module):
    """g·x/‖x‖ with one learned g, which starts at √width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(math.sqrt(width)))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * nn.functional.normalize(x, dim=-1, eps=EPS)


class CompressedRMSNorm(nn.Module):
    """RMSNorm of a zero-mean vector whose last coordinate, −Σz, is not stored."""

    def forward(self, z: Tensor) -> Tensor:
        squares = z.square().sum(-1, keepdim=True) + z.sum(-1, keepdim=True).square()
        return z * torch.rsqrt(squares / (z.shape[-1] + 1) + EPS)


class SimpleNorm(nn.Module):
    """(x − μ)/(σ + ε) with no gain or bias. Backward can treat μ or σ as a constant.

    As in Xu et al.'s code, and unlike `nn.LayerNorm`, σ is the unbiased deviation.
    """

    def __init__(self, *, detach_mean: bool = False, detach_std: bool = False) -> None:
        super().__init__()
        self.detach_mean = detach_mean
        self.detach_std = detach_std

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        length: Tensor = torch.linalg.vector_norm(x - mean, dim=-1, keepdim=True)
        std = length / math.sqrt(x.shape[-1] - 1)
        mean = mean.detach() if self.detach_mean else mean
        std = std.detach() if self.detach_std else std
        return (x - mean) / (std + EPS)


class AdaNorm(SimpleNorm):
    """C·(1 − y/10)·y of the normalized y, where backward treats the bracket as a constant."""

    def __init__(self, scale: float = 2.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return self.scale * (1 - 0.1 * y.detach()) * y


class DynamicTanhNorm(nn.Module):
    """γ·tanh(αx) + β. It stands where a norm would, but takes no statistics."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.5))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * torch.tanh(self.alpha * x) + self.bias


class TokenBatchNorm(nn.BatchNorm1d):
    """Statistics of each channel over batch and time."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class TokenGroupNorm(nn.GroupNorm):
    """Statistics of each group of channels within a token. The usual call would pool over time."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class SequenceInstanceNorm(nn.InstanceNorm1d):
    """Statistics of each channel over the time of one sequence."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT
