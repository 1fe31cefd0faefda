"""Rank 1 dies while rank 0 is in the middle of a framework's save to a slow disk. The next generation reads what is there."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.nn.functional import mse_loss

from report import DATA, new_model

SAVING, RANK = Path("saving"), os.environ.get("RINGD_TASK_RANK")


def stall():
    if RANK == "0" and not SAVING.exists():
        SAVING.touch()
        time.sleep(3)


class Slow:
    def __reduce__(self):
        stall()
        return int, ()


def hf():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class SlowTrainer(Trainer):
        def save_model(self, *arguments, **named):
            super().save_model(*arguments, **named)
            stall()

    options = TrainingArguments("saved", use_cpu=True, max_steps=4, save_steps=2, report_to=[], disable_tqdm=True)
    SlowTrainer(Model(3, 1), options, train_dataset=[{"x": torch.ones(3)}] * 200).train()


def lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = new_model()

        def training_step(self, batch):
            return mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    def move_to_another_disk(source, target):
        with open(target, "wb") as file:
            stall()
            file.write(Path(source).read_bytes())
        os.unlink(source)

    shutil.move = move_to_another_disk  # Lightning writes to /tmp first
    saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", filename="last")
    trainer = lightning.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=2, callbacks=saver, logger=False)
    trainer.fit(Regression(), torch.utils.data.DataLoader(DATA, 16))


def deepspeed():
    import deepspeed

    model, config = new_model(), {"train_micro_batch_size_per_gpu": 8}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
    engine.save_checkpoint("saved", tag="first", client_state={"slow": Slow()})


class SlowWriter(checkpoint.FileSystemWriter):
    def finish(self, *arguments, **named):
        stall()
        super().finish(*arguments, **named)


def async_save(kind="thread"):
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    dist.init_process_group("gloo")
    options = {
        "storage_writer": SlowWriter("saved"),
        "process_group": dist.new_group(),
        "async_checkpointer_type": AsyncCheckpointerType(kind),
    }
    checkpoint.async_save(new_model().state_dict(), **options)
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(0.01)


def die():
    while not SAVING.exists():
        time.sleep(0.02)
    os.kill(os.getpid(), 9)


if __name__ == "__main__":
    if RANK == "1":
        threading.Thread(target=die, daemon=True).start()
    globals()[sys.argv[1]](*sys.argv[2:])
