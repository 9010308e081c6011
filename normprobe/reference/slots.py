"""The modules and constants that rows of the variant table put into the formula's slots."""

import math

from torch import nn

from normprobe.reference import norms
from normprobe.reference.design import Branch, Place, Slot, empty
from normprobe.reference.presets import Matrix

_GROUPS = 4
# These set the size of a branch. Q and K only move the attention weights.
_SIZING: tuple[Matrix, ...] = ("value", "output", "up", "down")


def only(slot: Slot, *branches: Branch) -> Slot:
    return lambda place: slot(place) if place.branch in branches else empty(place)


def layer_norm(place: Place) -> nn.Module:
    return nn.LayerNorm(place.width, eps=norms.EPS)


def zeroed_layer_norm(place: Place) -> nn.Module:
    norm = nn.LayerNorm(place.width, eps=norms.EPS)
    nn.init.zeros_(norm.weight)
    return norm


def depth_scaled_layer_norm(place: Place) -> nn.Module:
    return norms.ScaledLayerNorm(place.width, (place.block + 1) ** -0.5)


def rms_norm(place: Place) -> nn.Module:
    return nn.RMSNorm(place.width, eps=norms.EPS)


def group_norm(place: Place) -> nn.Module:
    return norms.TokenGroupNorm(math.gcd(_GROUPS, place.width), place.width)


def mix_ln(*, lower: bool) -> Slot:
    """A LayerNorm in the lowest quarter of the blocks only, or in the others only."""

    def slot(place: Place) -> nn.Module:
        is_lower = place.block < max(1, place.config.depth // 4)
        return layer_norm(place) if is_lower == lower else empty(place)

    return slot


def learned_ones(place: Place) -> nn.Module:
    return norms.Scale(1.0, (place.width,))


def layer_scale(place: Place) -> nn.Module:
    depth = place.config.depth
    return norms.Scale(0.1 if depth <= 18 else 1e-5 if depth <= 24 else 1e-6, (place.width,))


def _deepnorm_constants(place: Place) -> tuple[float, float]:
    """α and β, for stacks of equal depth."""
    if place.stack == "encoder" and place.config.has_decoder:
        root = place.config.depth ** (5 / 16)
        return 0.81 * root, 0.87 / root
    return place.sublayers**0.25, (4 * place.sublayers) ** -0.25


def deepnorm_alpha(place: Place) -> nn.Module:
    return norms.Scale(_deepnorm_constants(place)[0])


def deepnorm_gain(place: Place, matrix: Matrix) -> float:
    return _deepnorm_constants(place)[1] if matrix in _SIZING else 1.0


def sub_ln_gain(place: Place, matrix: Matrix) -> float:
    if matrix not in _SIZING or place.branch == "cross_attention":
        return 1.0
    if place.stack == "encoder" and place.config.has_decoder:
        return math.sqrt(math.log(3 * place.config.depth) * math.log(place.sublayers) / 3)
    return math.sqrt(math.log(place.sublayers))


def gpt2_gain(place: Place, matrix: Matrix) -> float:
    return place.sublayers**-0.5 if matrix in ("output", "down") else 1.0


def b2t_gain(place: Place, matrix: Matrix) -> float:
    return 1 / math.sqrt(place.config.depth)
