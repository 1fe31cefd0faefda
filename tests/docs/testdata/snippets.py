"""Runs the blocks in SNIPPETS as one rank. They share a process because torch is slow to start."""

import json
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringd


def taken_for_granted(comm: ringd.Comm) -> dict[str, Any]:
    model, dataset = nn.Linear(8, 1), TensorDataset(torch.randn(16, 8), torch.randn(16, 1))
    sampler = DistributedSampler(dataset, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    return {
        "dist": dist,
        "nn": nn,
        "ringd": ringd,
        "DistributedDataParallel": DistributedDataParallel,
        "comm": comm,
        "gradients": np.ones(8, np.float32),
        "loss": model(torch.ones(8)).sum(),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
        "sampler": sampler,
        "loader": DataLoader(dataset, batch_size=4, sampler=sampler),
    }


for block in json.loads(os.environ["SNIPPETS"]):
    if "init_process_group" not in block["Text"]:
        dist.init_process_group("ringd")
    # The blank lines give a traceback the page's line numbers.
    with ringd.connect() as comm:
        exec(compile("\n" * (block["Line"] - 1) + block["Text"], block["Page"], "exec"), taken_for_granted(comm))
    dist.barrier()
    dist.destroy_process_group()
    os.write(1, f"{block['Page']}:{block['Line']}\n".encode())
