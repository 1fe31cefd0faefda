"""Trains with a stock wrapper: ddp, fsdp, lightning or trainer. The last rank kills itself once, in its fourth step."""

import gc
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

KIND, FIRST_LIFE = sys.argv[1], os.environ["RINGD_RESTART_COUNT"] == "0"
SIZE = int(os.environ["WORLD_SIZE"])


class Net(nn.Linear):
    """Each weight's gradient is 1."""

    steps = 0

    def forward(self, x):
        self.steps += 1
        if FIRST_LIFE and dist.get_rank() == SIZE - 1 and self.steps == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": super().forward(x).sum()}


def watched(optimizer):
    def show(*_):
        gradient = optimizer.param_groups[0]["params"][0].grad
        os.write(1, b"gradient %f\n" % (gradient.to_local() if KIND == "fsdp" else gradient)[0, 0].item())

    optimizer.register_step_post_hook(show)
    return optimizer


net = Net(6, 6, bias=False)
if KIND == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return self.net(x)["loss"]

        def configure_optimizers(self):
            return watched(torch.optim.SGD(self.parameters(), 0.1))

    module = Module()
    module.net = net
    trainer = lightning.Trainer(strategy="ddp", num_nodes=SIZE, devices=1, max_steps=8, logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(99, 6)))
elif KIND == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", max_steps=8, per_device_train_batch_size=1, max_grad_norm=100, report_to=[], disable_tqdm=True)
    optimizers = watched(torch.optim.SGD(net.parameters(), 0.1)), None
    Trainer(net, arguments, train_dataset=[{"x": torch.ones(6)}] * 99, optimizers=optimizers).train()
else:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group()
    model = fully_shard(net) if KIND == "fsdp" else nn.parallel.DistributedDataParallel(net)
    optimizer = watched(torch.optim.SGD(model.parameters(), 0.1))
    gc.freeze()  # as many trainers do
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.ones(1, 6))["loss"].backward()
        optimizer.step()
