"""Training losses, and the corruptions of text that they learn to undo."""

import torch
from torch import Generator, Tensor
from torch.nn import functional

IGNORED = -100
#: The share of tokens that BERT and T5 hide.
_HIDDEN = 0.15
_SPAN = 3
# High enough that the loss of a trained encoder does not vanish on a few easy pairs.
_TEMPERATURE = 0.2


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        logits.float().flatten(0, -2), targets.flatten().to(logits.device)
    )


def next_tokens(ids: Tensor) -> Tensor:
    """The target at each position. The last has none."""
    return functional.pad(ids[:, 1:], (0, 1), value=IGNORED)


def mask_tokens(ids: Tensor, mask: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The inputs and targets of masked language modelling. The ends of a row stay visible."""
    inner = torch.rand(ids[:, 1:-1].shape, generator=generator).argsort(dim=1) + 1
    chosen = inner[:, : max(1, round(_HIDDEN * ids.shape[1]))]
    hidden = torch.zeros_like(ids, dtype=torch.bool).scatter(1, chosen, True)
    return ids.masked_fill(hidden, mask), ids.masked_fill(~hidden, IGNORED)


def corrupt_spans(ids: Tensor, sentinels: list[int], generator: Generator) -> tuple[Tensor, Tensor]:
    """T5's inputs and targets: a sentinel replaces each span, and leads it in the target."""
    count = min(len(sentinels), max(1, round(_HIDDEN * ids.shape[1] / _SPAN)))
    inputs, targets = [], []
    for row in ids:
        kept, removed = [], []
        for sentinel, part in zip(sentinels, row[:-1].tensor_split(count), strict=False):
            at = int(torch.randint(1, len(part) - _SPAN + 1, (), generator=generator))
            kept += [*part[:at].tolist(), sentinel, *part[at + _SPAN :].tolist()]
            removed += [sentinel, *part[at : at + _SPAN].tolist()]
        # The last token ends the sequence.
        inputs.append([*kept, int(row[-1])])
        targets.append([*removed, int(row[-1])])
    return torch.tensor(inputs), torch.tensor(targets)


def random_label_loss(logits: Tensor, seed: int) -> Tensor:
    """Cross-entropy against labels that depend on `seed` alone, or squared error for one output."""
    if logits.shape[-1] == 1:
        return random_target_loss(logits, seed)
    if logits.ndim == 4:
        logits = logits.movedim(1, -1)  # A segmentation map has its classes before its pixels.
    generator = Generator().manual_seed(seed)
    labels = torch.randint(logits.shape[-1], logits.shape[:-1], generator=generator)
    return token_loss(logits.unsqueeze(0), labels)


def random_target_loss(output: Tensor, seed: int) -> Tensor:
    """Squared error against noise. A plain mean or square would give a final norm no gradient."""
    target = torch.randn(output.shape, generator=Generator().manual_seed(seed))
    return functional.mse_loss(output.float(), target.to(output.device))


def contrastive_loss(states: Tensor) -> Tensor:
    """InfoNCE on mean-pooled states: each even row is to find the row after it, and back."""
    if states.ndim == 4:
        states = states.flatten(2).transpose(1, 2)
    pooled = functional.normalize(states.float().reshape(len(states), -1, states.shape[-1]).mean(1))
    scores = pooled[0::2] @ pooled[1::2].T / _TEMPERATURE
    partners = torch.arange(len(scores), device=scores.device)
    return (token_loss(scores, partners) + token_loss(scores.T, partners)) / 2
