"""POT's earth mover's distance as a DDP loss: srun -N2 --ntasks-per-node=2 ringd run --bind-gpu -- python with_pot.py"""

import ot
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringd

dist.init_process_group("ringd")
rank, device = dist.get_rank(), ringd.device()

torch.manual_seed(0)
generator = DistributedDataParallel(nn.Linear(2, 2).to(device))
optimizer = torch.optim.SGD(generator.parameters(), lr=0.1)
masses = torch.full((64,), 1 / 64, device=device)

torch.manual_seed(1 + rank)
for step in range(30):
    noise, samples = torch.randn(64, 2).to(device), (torch.randn(64, 2) / 2 + 3).to(device)
    optimizer.zero_grad()
    loss = ot.emd2(masses, masses, ot.dist(generator(noise), samples))
    loss.backward()
    optimizer.step()
    if step in (0, 29):
        print(f"rank {rank} on {device}: loss {loss.item():.4f}")

torch.save(generator.module.state_dict(), f"weights{rank}.pt")
dist.destroy_process_group()
