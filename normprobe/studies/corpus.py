"""Text as batches of tokens, with the objective that suits each kind of stack."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from normprobe.errors import NormProbeError
from normprobe.reference import StackKind, Transformer

BYTES = 256
BATCH = 8
LENGTH = 32
OBJECTIVES: dict[StackKind, str] = {
    "encoder": "masked-token loss",
    "decoder": "next-token loss",
    "encoder-decoder": "next-token loss on the text that follows the encoder's",
}
_IGNORED = -100
_MASKED = round(0.15 * LENGTH)
# Enough for the encoder's tokens, the decoder's, and the last target.
_WINDOW = 2 * LENGTH + 1
_HELD_OUT_SHARE = 10


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    targets: Tensor
    source: Tensor | None = None

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None]:
        return self.tokens, self.source

    def to(self, device: str) -> "Batch":
        source = None if self.source is None else self.source.to(device)
        return Batch(self.tokens.to(device), self.targets.to(device), source)

    def loss(self, model: Transformer) -> Tensor:
        logits = model(*self.inputs).flatten(0, 1)
        return F.cross_entropy(logits, self.targets.flatten(), ignore_index=_IGNORED)


class Corpus:
    """The text as UTF-8 bytes or, for another `vocabulary`, as its most common words.

    The last id never occurs and serves as the mask. The last tenth of the text is held out.
    """

    def __init__(self, text: str, vocabulary: int = BYTES) -> None:
        self.vocabulary = vocabulary
        if vocabulary == BYTES:
            tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        else:
            words = re.findall(r"\w+|[^\w\s]", text)
            common = Counter(words).most_common(vocabulary - 2)
            ids = {word: rank for rank, (word, _) in enumerate(common, 1)}
            tokens = torch.tensor([ids.get(word, 0) for word in words])
        if len(tokens) < _HELD_OUT_SHARE * _WINDOW:
            raise NormProbeError(
                f"The text has {len(tokens)} tokens. Give at least {_HELD_OUT_SHARE * _WINDOW}."
            )
        cut = len(tokens) - len(tokens) // _HELD_OUT_SHARE
        self._training, self._held_out = tokens[:cut], tokens[cut:]

    def batches(
        self, stack: StackKind, size: int, seed: int, *, held_out: bool = False
    ) -> Iterator[Batch]:
        """Batches of random windows, without end."""
        generator = torch.Generator().manual_seed(seed)
        windows = (self._held_out if held_out else self._training).unfold(0, _WINDOW, 1)
        while True:
            rows = windows[torch.randint(len(windows), (size,), generator=generator)].long()
            first, second, shifted = rows[:, :LENGTH], rows[:, LENGTH:-1], rows[:, LENGTH + 1 :]
            if stack == "encoder":
                masked = torch.rand(first.shape, generator=generator).argsort(1) < _MASKED
                yield Batch(
                    first.where(~masked, self.vocabulary - 1), first.where(masked, _IGNORED)
                )
            else:
                yield Batch(second, shifted, first if stack == "encoder-decoder" else None)

    def unigram_loss(self, batch: Batch) -> float:
        """The loss of a model that knows only how common each token is."""
        counts = torch.bincount(self._training, minlength=self.vocabulary) + 1
        targets = batch.targets[batch.targets != _IGNORED].cpu()
        return float(-(counts / counts.sum()).log()[targets].mean())
