"""A plain training loop with one new line, then the findings and a report."""

from pydoc_data.topics import topics

import torch
from torch import nn

import normprobe

WIDTH, DEPTH, LENGTH = 64, 6, 32


class ByteModel(nn.Module):
    """Predicts the next byte of a text."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(DEPTH)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids, targets):
        x = self.embedding(ids) + self.positions.weight
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            x = layer(x, causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).transpose(1, 2), targets)


def batches(count, size=8):
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, LENGTH + 1, LENGTH)
    for _ in range(count):
        batch = windows[torch.randint(len(windows), (size,))]
        yield batch[:, :-1], batch[:, 1:]


if __name__ == "__main__":
    torch.manual_seed(0)
    model = ByteModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with normprobe.Probe(model, optimizer, out="runs/loop") as probe:  # the only new line
        for ids, targets in batches(60):
            model(ids, targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    for finding in normprobe.diagnose(probe.run):
        print(finding)
    print(normprobe.write_report(probe.run, "runs/loop"))
