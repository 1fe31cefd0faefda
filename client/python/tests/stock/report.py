"""What the scripts of this folder share. None of them needs a line for ringd."""

import hashlib
import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

POINTS = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
DATA = torch.utils.data.TensorDataset(POINTS, POINTS.sum(1, keepdim=True).sin())


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def record(*values, name=None):
    """Adds a line to this rank's output, which must be the same with ringd as without."""
    with Path(f"{name or f'rank{dist.get_rank()}'}.out").open("a") as output:
        print(*values, file=output)


def report(numbers):
    record(dist.get_world_size(), numbers)
    # A replaced backend gives its name as gloo.
    backend = "gloo" if type(dist.group.WORLD._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo else "ringd"
    Path(f"backend{dist.get_rank()}").write_text(backend)
    dist.barrier()


def await_strike(step):
    """Holds each generation at a later step, between two checkpoints, until the test has struck it."""
    generation = int(os.environ.get("RINGD_RESTART_COUNT", 0))
    if step == 3 + 2 * generation and generation < int(os.environ.get("STRIKES", 0)):
        Path(f"generation{generation}-rank{dist.get_rank()}").write_text(f"{os.getpid()} {socket.gethostname()}\n")
        while not Path(f"struck{generation}").exists():
            time.sleep(0.05)
    with Path(f"steps{dist.get_rank()}").open("a") as steps:
        print(step, file=steps)


def note_step(step):
    with Path(f"steps{dist.get_rank()}.log").open("a") as steps:
        print(os.environ.get("RINGD_RESTART_COUNT", 0), step, file=steps)


def digest(model):
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()).hexdigest()
