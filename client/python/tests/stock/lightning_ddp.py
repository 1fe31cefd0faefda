import lightning
import torch
from torch.nn.functional import mse_loss

from report import DATA, new_model, report


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def training_step(self, batch):
        loss = mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=2, logger=False, enable_progress_bar=False)
trainer.fit(model := Regression(), torch.utils.data.DataLoader(DATA, 8))
report([trainer.callback_metrics["loss"].item(), *model.layers[2].weight.flatten().tolist()])
