"""Batches: passages of text, and synthetic images and speech.

Rows 0 and 1, 2 and 3 and so on are related, so that a contrastive loss has pairs to match.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from normprobe.checkpoints.text import describe_text, read_text
from normprobe.errors import NormProbeError

ROWS, LENGTH = 4, 128
IMAGE_SIDE = 224
_FEWEST_TOKENS = 8
# Ample for any tokenizer, and little enough that a whole corpus is never tokenized.
_CHARACTERS_PER_TOKEN = 12


@dataclass
class Corpus:
    """Token ids of a text. Without a tokenizer, its bytes stand in for them."""

    text: str
    source: str
    tokenizer: Any = None

    @classmethod
    def read(cls, path: Path | None) -> "Corpus":
        text = read_text(path)
        # The default is wrapped and indented for a terminal, which many models have never seen.
        return cls(text if path else " ".join(text.split()), describe_text(path))

    def rows(self, count: int, length: int, vocabulary: int) -> Tensor:
        """`count` rows of `length` ids, or of fewer if the text is short."""
        starts = range(0, len(self.text), math.ceil(len(self.text) / (count // 2)))
        window = 2 * length * _CHARACTERS_PER_TOKEN
        passages = [self._encode(self.text[at : at + window], vocabulary) for at in starts]
        ids = [token for passage in passages for token in passage[: 2 * length]]
        if min(map(len, passages)) < 2 * length:
            ids = self._encode(self.text[: count * window], vocabulary)
        length = min(length, len(ids) // count)
        if len(ids) < count * _FEWEST_TOKENS and length < _FEWEST_TOKENS:
            raise NormProbeError(
                f"{self.source} is too short: a batch needs {count * _FEWEST_TOKENS} tokens, and "
                f"it has {len(ids)}."
            )
        return torch.tensor(ids[: count * length]).view(count, length)

    def describe(self, ids: Tensor) -> str:
        size = f"{len(ids)} × {ids.shape[1]}"
        if self.tokenizer is None:
            return f"{size} synthetic token ids (the bytes of {self.source}, with no tokenizer)"
        return f"{size} tokens of {self.source}"

    def _encode(self, text: str, vocabulary: int) -> list[int]:
        if self.tokenizer is None:
            # The lowest ids are usually padding and other special tokens.
            low = min(4, vocabulary - 1)
            return [low + (byte - low) % (vocabulary - low) for byte in text.encode()]
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if max(ids, default=0) >= vocabulary:
            raise NormProbeError(
                f"The tokenizer gives the id {max(ids):,}, and the model's vocabulary has "
                f"{vocabulary:,} tokens. Name the right one with --tokenizer."
            )
        return ids


@dataclass
class Materials:
    """What batches are made from."""

    corpus: Corpus
    seed: int
    #: The contents of preprocessor_config.json.
    preprocessor: dict[str, Any] = field(default_factory=dict)


def images(count: int, channels: int, size: tuple[int, int], generator: Generator) -> Tensor:
    """Standardized noise whose amplitude falls as 1/frequency, as that of photographs does."""
    height, width = size
    canvas = (height + height // 4, width + width // 4)
    noise = torch.randn(count // 2, channels + 1, *canvas, generator=generator)
    # The channels of a photograph share most of their variation.
    noise = noise[:, :1] + noise[:, 1:] / 2
    frequency = torch.hypot(torch.fft.fftfreq(canvas[0])[:, None], torch.fft.fftfreq(canvas[1]))
    scenes = torch.fft.ifft2(torch.fft.fft2(noise) / frequency.clamp(min=1 / max(canvas))).real
    crops = [scenes[..., :height, :width], scenes[..., -height:, -width:]]
    pairs = torch.stack(crops, dim=1).flatten(0, 1)
    return (pairs - pairs.mean()) / pairs.std()


def speech(count: int, samples: int, rate: int, generator: Generator) -> Tensor:
    """A voice-like sound: harmonics of a gliding pitch, in syllables, with a little noise."""
    time = torch.arange(samples) / rate
    voices = 100 + 120 * torch.rand(count // 2, 1, generator=generator)
    phases = 2 * math.pi * torch.rand(3, count, 1, generator=generator)
    pitch = voices.repeat_interleave(2, dim=0) * (1 + 0.1 * torch.sin(3 * time + phases[0]))
    formant = 1200 + 800 * torch.sin(11 * time + phases[1])
    angle = 2 * math.pi * pitch.double().cumsum(1) / rate
    sound = torch.zeros(count, samples)
    for harmonic in range(1, 25):
        loudness = 1 / harmonic + torch.exp(-(((harmonic * pitch - formant) / 300) ** 2))
        sound += loudness * torch.sin(harmonic * angle).float()
    syllables = torch.sin(2 * math.pi * 2 * time + phases[2]) ** 2
    return 0.1 * sound * syllables + 0.003 * torch.randn(count, samples, generator=generator)
