"""examples/pytorch/train.py, made elastic by three lines: sbatch train.sbatch python train.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ringd.elastic import DistributedDataParallel

dist.init_process_group("ringd")

torch.manual_seed(0)
points = torch.randn(480, 8)
dataset = TensorDataset(points, points.sum(1, keepdim=True).sin())
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=48 // dist.get_world_size(), sampler=sampler)

model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for epoch in model.epochs(5, optimizer):
    sampler.set_epoch(epoch)
    for inputs, targets in model.batches(loader):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    print(f"rank {dist.get_rank()}: epoch {epoch}, loss {loss.item():.4f}")

torch.save(model.module.state_dict(), f"weights{dist.get_rank()}.pt")
dist.destroy_process_group()
