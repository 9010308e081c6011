"""A run that learns and then diverges, its diagnosis, and the fix.

docs/diverging-run.md walks through it. Usage: python diverging_run.py [FOLDER]
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import normprobe
from normprobe.diagnosis import divergence

WIDTH, DEPTH, LENGTH, BATCH, CHARACTERS = 48, 6, 24, 8, 128
STEPS, WARM_UP, PEAK_RATE = 400, 400, 2e-2
TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class CharacterModel(nn.Module):
    def __init__(self, norm_first: bool) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=norm_first
            )
            for _ in range(DEPTH)
        )
        self.norm = nn.LayerNorm(WIDTH) if norm_first else nn.Identity()
        self.head = nn.Linear(WIDTH, CHARACTERS)

    def forward(self, ids: Tensor) -> Tensor:
        stream = self.characters(ids) + self.positions(torch.arange(LENGTH))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            stream = layer(stream, mask, is_causal=True)
        return self.head(self.norm(stream))


def train(norm_first: bool, out: Path) -> normprobe.Run:
    torch.manual_seed(0)
    model = CharacterModel(norm_first)
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    with normprobe.Probe(model, optimizer, out=out) as probe:
        for _ in range(STEPS):
            ids = TEXT[torch.randint(len(TEXT) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])
            probe.log(loss=loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return probe.run


def explain(run: normprobe.Run) -> None:
    losses = run.select("loss")["value"].rolling(20).mean()
    print(f"{run.info.name}: loss {losses.min():.2f} at best, {losses.iloc[-1]:.2f} at the end")
    for finding in normprobe.diagnose(run):
        print(f"  {finding}")


folder = Path(sys.argv[1] if sys.argv[1:] else "runs/diverging")
broken = train(norm_first=False, out=folder / "post-ln")
explain(broken)
fixed = train(norm_first=True, out=folder / "pre-ln")
explain(fixed)
if parting := divergence(broken, fixed):
    print(parting.message)
print(normprobe.write_report([broken, fixed], folder))
