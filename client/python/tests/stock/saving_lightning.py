"""Saves about half of the time."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import mse_loss

from report import DATA, digest, note_step, report


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1))

    def training_step(self, batch):
        note_step(self.global_step)
        return mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


saver = ModelCheckpoint("saved", save_last=True)
trainer = lightning.Trainer(
    strategy="ddp", num_nodes=2, devices=1, max_epochs=100, callbacks=saver, logger=False, enable_progress_bar=False
)
trainer.fit(model := Regression(), torch.utils.data.DataLoader(DATA, 24), ckpt_path="last")
report(digest(model))
