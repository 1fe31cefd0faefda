import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import mse_loss

from report import DATA, await_strike, new_model, report


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def on_train_epoch_start(self):
        await_strike(self.current_epoch)

    def training_step(self, batch):
        return mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)


saver = ModelCheckpoint("saved", every_n_epochs=2, save_last=True)
trainer = lightning.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=10, callbacks=saver, logger=False, enable_progress_bar=False)
trainer.fit(model := Regression(), torch.utils.data.DataLoader(DATA, 16), ckpt_path="last")
report(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
