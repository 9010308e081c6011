"""The shape of a reference model: everything but its normalization design."""

from dataclasses import dataclass
from typing import Literal, get_args

from normprobe.errors import NormProbeError
from normprobe.reference.presets import PRESETS, Preset

StackKind = Literal["encoder", "decoder", "encoder-decoder"]
STACK_KINDS: tuple[StackKind, ...] = get_args(StackKind)
_LEAST = {"depth": 1, "width": 2, "heads": 1, "vocabulary": 2, "context": 1}


@dataclass(frozen=True)
class Config:
    """`depth` counts the blocks of each stack, so an encoder-decoder has twice as many."""

    stack: StackKind = "decoder"
    depth: int = 12
    width: int = 64
    heads: int = 4
    init: str | Preset = "xavier"
    vocabulary: int = 256
    #: The longest sequence.
    context: int = 64
    #: The FFN's width over the model's. Default: the preset's.
    ffn_ratio: int | None = None
    activation: Literal["relu", "gelu"] = "relu"
    #: Whether the head shares the embedding's matrix.
    tied: bool = False
    head_bias: bool = False

    def __post_init__(self) -> None:
        if self.stack not in STACK_KINDS:
            raise NormProbeError(f"No stack {self.stack!r}. Choose from: {', '.join(STACK_KINDS)}.")
        if isinstance(self.init, str) and self.init not in PRESETS:
            raise NormProbeError(f"No init {self.init!r}. Choose from: {', '.join(PRESETS)}.")
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) < least:
                raise NormProbeError(f"The {name} must be at least {least}, not {value}.")
        if self.width % self.heads:
            raise NormProbeError(
                f"The width, {self.width}, must be a multiple of the {self.heads} heads."
            )

    def __str__(self) -> str:
        depth = f"{self.depth}+{self.depth}" if self.stack == "encoder-decoder" else self.depth
        init = self.init if isinstance(self.init, str) else "custom"
        return f"{self.stack} of {depth} blocks, width {self.width}, {init} init"

    @property
    def preset(self) -> Preset:
        return PRESETS[self.init] if isinstance(self.init, str) else self.init

    @property
    def ffn_width(self) -> int:
        return self.width * (self.ffn_ratio or self.preset.ffn_ratio)

    @property
    def has_encoder(self) -> bool:
        return self.stack != "decoder"

    @property
    def has_decoder(self) -> bool:
        return self.stack != "encoder"
