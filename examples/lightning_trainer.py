"""One callback in a Lightning Trainer. Needs the `lightning` extra."""

import lightning
import torch
from training_loop import ByteModel, batches

import normprobe
from normprobe.integrations.lightning import ProbeCallback


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ByteModel()

    def training_step(self, batch):
        return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
callback = ProbeCallback(out="runs/lightning")
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=1,
    gradient_clip_val=1.0,
    callbacks=[callback],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Task(), torch.utils.data.DataLoader(list(batches(20)), batch_size=None))
print(normprobe.write_report(callback.run, "runs/lightning"))
