"""FSDP2 on four ranks, first with tensor parallelism and then with a pipeline."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

from report import POINTS, record


def new_block(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def train(model, mesh, step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs in POINTS.view(2, 3, 16, 8)[mesh["dp"].get_local_rank()]:
        optimizer.zero_grad()
        step(inputs, inputs.sin())
        optimizer.step()
    return model[2].weight.full_tensor()[0].tolist()


def with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(new_block(0), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    return train(model, mesh, lambda inputs, targets: mse_loss(model(inputs), targets).backward())


def with_a_pipeline():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    index = mesh["pp"].get_local_rank()
    model = fully_shard(new_block(index), mesh=mesh["dp"])
    schedule = Schedule1F1B(PipelineStage(model, index, 2, torch.device("cpu"), group=mesh["pp"].get_group()), 4, mse_loss)
    return train(model, mesh, lambda inputs, targets: schedule.step(target=targets) if index else schedule.step(inputs))


dist.init_process_group("gloo")
record(with_tensor_parallelism(), with_a_pipeline())
dist.barrier()
dist.destroy_process_group()
