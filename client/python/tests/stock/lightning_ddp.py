"""A Trainer with hooks, callbacks, workers, validation, saving and resuming.

With the argument "own-launcher", Lightning starts the second rank of each node by itself, also under Slurm.
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.functional import mse_loss

from report import DATA, new_model, record


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def prepare_data(self):
        torch.save(DATA.tensors, f"data{self.trainer.node_rank}.pt")

    def setup(self, stage):
        self.data = torch.utils.data.TensorDataset(*torch.load(f"data{self.trainer.node_rank}.pt"))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.data, 8, num_workers=1)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(self.data, 12)

    def training_step(self, batch):
        return mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def on_train_epoch_end(self):
        record(self.current_epoch, self.trainer.callback_metrics["loss"].item(), self.all_gather(self.local_rank).tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(epochs, checkpoint):
    placement = {"num_nodes": 2, "devices": 1}
    if "own-launcher" in sys.argv:
        os.environ["NODE_RANK"] = os.environ.get("SLURM_NODEID", "0")
        placement = {"num_nodes": int(os.environ.get("SLURM_NNODES", 1)), "devices": 2, "plugins": LightningEnvironment()}
    callbacks = [saver := ModelCheckpoint("saved", monitor="loss"), EarlyStopping("loss")]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(strategy="ddp", max_epochs=epochs, callbacks=callbacks, **placement, **quiet)
    trainer.fit(model := Regression(), ckpt_path=checkpoint)
    record(trainer.validate(model, ckpt_path="best", verbose=False), model.layers[2].weight.flatten().tolist())
    return saver.best_model_path


fit(4, fit(2, None))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
