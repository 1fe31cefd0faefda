"""Trains until the file "stop" exists. Each step of each rank leaves a line of JSON in the file log-RANK."""

import hashlib
import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ringd.elastic import DistributedDataParallel

FOR_EVER = 10**9

dist.init_process_group("ringd")
rank = dist.get_rank()
points = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(points, points[:, :2].prod(1, keepdim=True))
loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset), drop_last=True)

# No seed: every process starts from other weights.
net = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
model = DistributedDataParallel(net, bucket_cap_mb=0.001)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

with open(f"log-{rank}", "a", buffering=1) as log:
    for _ in model.epochs(FOR_EVER, optimizer, scheduler):
        for inputs, targets in model.batches(loader):
            digest = hashlib.sha256(b"".join(value.numpy().tobytes() for value in net.state_dict().values())).hexdigest()[:16]
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            entry = {"step": model.step, "members": model.members, "digest": digest, "loss": loss.item()}
            log.write(json.dumps({**entry, "rank": rank, "pid": os.getpid(), "time": time.time()}) + "\n")
            time.sleep(0.02)  # leaves some CPU to the ranks that are importing torch
        scheduler.step()
        dist.all_reduce(stop := torch.tensor([os.path.exists("stop")], dtype=torch.uint8), dist.ReduceOp.MAX)
        if stop:
            model.epoch = FOR_EVER

torch.save(net.state_dict(), f"weights{rank}.pt")
dist.destroy_process_group()
