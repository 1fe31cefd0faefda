"""Runs on the login node. submitit's helper exports torch's variables, and refuses to if one of them is set already."""

import sys
from pathlib import Path

import submitit


def train():
    import torch
    import torch.distributed as dist

    place = submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    torch.manual_seed(place.rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.randn(8, 4)).sum().backward()
    dist.barrier()
    dist.destroy_process_group()
    return place.rank, place.world_size, model.module.weight.grad.tolist()


executor = submitit.SlurmExecutor(folder="logs")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=5)
job = executor.submit(train)
try:
    Path("results.out").write_text(repr(job.results()))
finally:
    print(job.stderr(), file=sys.stderr)
