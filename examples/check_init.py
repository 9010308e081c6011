"""Checks a deep `torch.nn.Transformer` before any training, with the norm in both places."""

import torch
from torch import nn
from training_loop import batches

import normprobe

WIDTH, DEPTH = 128, 18


class Translator(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.transformer = nn.Transformer(
            WIDTH, 4, DEPTH, DEPTH, 4 * WIDTH, dropout=0, batch_first=True, norm_first=norm_first
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, source, prefix, targets):
        causal = nn.Transformer.generate_square_subsequent_mask(prefix.shape[1])
        states = self.transformer(self.embedding(source), self.embedding(prefix), tgt_mask=causal)
        return nn.functional.cross_entropy(self.head(states).transpose(1, 2), targets)


torch.manual_seed(0)
(source, _), (prefix, targets) = batches(2)
runs = []
for name, norm_first in (("Post-LN", False), ("Pre-LN", True)):
    run = normprobe.snapshot(Translator(norm_first), lambda model: model(source, prefix, targets))
    run.info.name = name
    runs.append(run)
    for finding in normprobe.diagnose(run):
        print(f"{name}: {finding}")
print(normprobe.write_report(runs, "runs/init"))
