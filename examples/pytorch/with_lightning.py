"""Lightning: srun -N2 --ntasks-per-node=2 python with_lightning.py"""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_end(self) -> None:
        loss = self.trainer.callback_metrics["loss"]
        print(f"rank {self.global_rank}: mean loss {loss:.6f} over {torch.distributed.get_backend()}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


nodes, ranks = int(os.environ["SLURM_NNODES"]), int(os.environ["SLURM_NTASKS"])
trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="ringd"),
    accelerator="cpu",
    num_nodes=nodes,
    devices=ranks // nodes,
    max_epochs=5,
    logger=False,
    enable_progress_bar=False,
)

torch.manual_seed(0)
points = torch.randn(480, 8)
model = Regression()
trainer.fit(model, DataLoader(TensorDataset(points, points.sum(1, keepdim=True).sin()), batch_size=48 // ranks, shuffle=True))
torch.save(model.net.state_dict(), f"weights{trainer.global_rank}.pt")
