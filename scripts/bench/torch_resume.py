"""A stock DDP loop that says when it has finished its first step. It ends after that step once the file $1 is there."""

import os
import sys
import time

import torch
import torch.distributed as dist

is_restarted = os.path.exists(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1 if is_restarted else 100_000):
    optimizer.zero_grad()
    model(torch.ones(8, 256)).square().mean().backward()
    optimizer.step()
    if step == 0:
        print(f"{time.time()} {dist.get_rank()} {os.getpid()}\n", end="", flush=True)
    time.sleep(0.01)
dist.destroy_process_group()
