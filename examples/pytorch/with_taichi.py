"""A Taichi kernel in a DDP model: srun -N2 --ntasks-per-node=2 ringd run --bind-gpu -- python with_taichi.py

Taichi always takes GPU 0. With --bind-gpu that is this rank's own.
"""

from typing import Any

import taichi as ti
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ringd

dist.init_process_group("ringd")
rank, device = dist.get_rank(), ringd.device()
ti.init(arch=ti.cuda if device.type == "cuda" else ti.cpu, cpu_max_num_threads=torch.get_num_threads())
Matrix = ti.types.ndarray(ti.f32, ndim=2)


@ti.kernel
def snake(x: Matrix, y: Matrix, slope: Matrix):
    for i in ti.grouped(x):
        y[i] = x[i] + ti.sin(x[i]) ** 2
        slope[i] = 1 + ti.sin(2 * x[i])


class SnakeFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y, context.slope = torch.empty_like(x), torch.empty_like(x)
        snake(x.detach(), y, context.slope)
        ti.sync()
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.slope


class Snake(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return SnakeFunction.apply(x)


torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), Snake(), nn.Linear(16, 1)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

torch.manual_seed(1 + rank)
for step in range(30):
    inputs = torch.randn(64, 4).to(device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    if step in (0, 29):
        print(f"rank {rank} on {device}: loss {loss.item():.4f}")

torch.save(model.module.state_dict(), f"weights{rank}.pt")
dist.destroy_process_group()
