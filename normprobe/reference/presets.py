"""How weights are drawn. The preset is a choice apart from the variant, and part of any claim."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

Matrix = Literal["query", "key", "value", "output", "up", "down"]
_GPT_STD = 0.02
_GPT_WIDTH = 768


@dataclass(frozen=True)
class Preset:
    summary: str
    #: The variance of a matrix's entries, from its name, its fan-in and its fan-out.
    variance: Callable[[Matrix, int, int], float]
    uniform: bool = False
    #: The standard deviation of the token embedding and the head, from the width.
    embedding_std: Callable[[int], float] = lambda width: width**-0.5
    #: Whether embeddings are multiplied by √width on use.
    scale_embeddings: bool = True
    positions: Literal["sinusoids", "learned", "none"] = "sinusoids"
    ffn_ratio: int = 4
    #: Matrices whose bias is drawn as `nn.Linear` draws it. Other biases start at 0.
    drawn_biases: tuple[Matrix, ...] = ()
    #: Whether attention's output matrix starts as the identity.
    identity_output: bool = False

    def draw(self, name: Matrix, layer: nn.Linear, generator: torch.Generator) -> None:
        fan_out, fan_in = layer.weight.shape
        std = math.sqrt(self.variance(name, fan_in, fan_out))
        if name == "output" and self.identity_output:
            nn.init.eye_(layer.weight)
        elif self.uniform:
            _uniform(layer.weight, math.sqrt(3) * std, generator)
        else:
            nn.init.normal_(layer.weight, std=std, generator=generator)
        if layer.bias is not None:
            _uniform(layer.bias, fan_in**-0.5 if name in self.drawn_biases else 0.0, generator)


def _uniform(tensor: Tensor, bound: float, generator: torch.Generator) -> None:
    nn.init.uniform_(tensor, -bound, bound, generator=generator)


def _theory(name: Matrix, fan_in: int, fan_out: int) -> float:
    return 0.0 if name in ("query", "key") else 1 / fan_in


def _xavier(name: Matrix, fan_in: int, fan_out: int) -> float:
    return 2 / (fan_in + fan_out)


def _fairseq(name: Matrix, fan_in: int, fan_out: int) -> float:
    if name in ("up", "down"):
        return 1 / (3 * fan_in)
    return _xavier(name, fan_in, fan_out) / (1 if name == "output" else 2)


def _small(name: Matrix, fan_in: int, fan_out: int) -> float:
    return _xavier(name, fan_in, fan_out if name in ("up", "down") else 4 * fan_out)


def _gpt(summary: str, std: Callable[[int], float]) -> Preset:
    return Preset(
        summary,
        lambda name, fan_in, fan_out: std(min(fan_in, fan_out)) ** 2,
        embedding_std=std,
        scale_embeddings=False,
        positions="learned",
    )


PRESETS: dict[str, Preset] = {
    "theory": Preset(
        "Xiong et al.'s theory model: N(0, 1/d), Q = K = 0, W_O = I, FFN of width d, no positions",
        _theory,
        positions="none",
        ffn_ratio=1,
        identity_output=True,
    ),
    "xavier": Preset("every matrix has variance 2/(fan-in + fan-out)", _xavier, uniform=True),
    "fairseq": Preset(
        "Xavier attention with Q, K and V times 1/√2; the FFN as nn.Linear draws it",
        _fairseq,
        uniform=True,
        drawn_biases=("query", "value", "up", "down"),
    ),
    "small": Preset("SmallInit: attention has variance 2/(5d); the FFN is Xavier", _small),
    "gpt": _gpt("N(0, 0.02²), learned positions, embeddings not scaled", lambda width: _GPT_STD),
    "gpt-scaled": _gpt(
        "gpt with std 0.02·√(768/d), so that a narrow model has the branch sizes of GPT-2",
        lambda width: _GPT_STD * math.sqrt(_GPT_WIDTH / width),
    ),
}
