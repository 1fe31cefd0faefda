"""A loop with accumulation, loader workers, evaluation, saving and resuming."""

import torch
from accelerate import Accelerator
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Subset

from report import DATA, new_model, record

accelerator, model = Accelerator(gradient_accumulation_steps=2), new_model()
loaders = DataLoader(DATA, 8, num_workers=1), DataLoader(Subset(DATA, range(21)), 4)
model, optimizer, training, evaluation = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), *loaders)


def train():
    for inputs, targets in training:
        with accelerator.accumulate(model):
            accelerator.backward(loss := mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
        record(accelerator.gather(loss.detach()).tolist())
    with torch.no_grad():
        record([accelerator.gather_for_metrics(model(inputs)).flatten().tolist() for inputs, _ in evaluation])


record(accelerator.distributed_type, accelerator.num_processes, accelerator.local_process_index, torch.distributed.get_backend())
train()
accelerator.save_state("saved")
accelerator.wait_for_everyone()
train()
accelerator.load_state("saved")
train()
accelerator.end_training()
