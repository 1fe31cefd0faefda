"""Ranks with children of the kinds that the arguments name. It reads the launcher's own variables, as many scripts do."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from report import DATA, record

CHILD = [sys.executable, Path(__file__).with_name("child.py")]


def evaluator():
    # Only one rank starts it, so it would wait for ever if it took itself for a rank.
    if rank == 0:
        subprocess.run([*CHILD, "evaluate", "read-store", "own-world"], check=True)


def store_reader():
    if rank == size - 1:
        subprocess.run([*CHILD, "read-store"], check=True)


def loader():
    if rank == size - 1:
        batches = torch.utils.data.DataLoader(DATA, 48, num_workers=1, multiprocessing_context="spawn")
        record([targets.sum().item() for _, targets in batches])


def saver():
    """Its children, one for each rank, form a world of the job's size through MASTER_ADDR."""
    state = {f"weights{rank}": torch.full((3,), rank + 1.0)}
    saved = checkpoint.async_save(state, checkpoint_id="saved", async_checkpointer_type=AsyncCheckpointerType.PROCESS)
    saved.result()
    checkpoint.load(loaded := {f"weights{other}": torch.zeros(3) for other in range(size)}, checkpoint_id="saved")
    record(loaded)


def master_store(**options):
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), **options)


if __name__ == "__main__":
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["SLURM_NTASKS"])
    own = master_store(world_size=size, is_master=rank == 0) if "own-store" in sys.argv else None
    dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
    (store := master_store()).set(f"word{rank}", f"from rank {rank}")
    record(store.get(f"word{size - 1 - rank}"))
    for children in evaluator, store_reader, loader, saver:
        if children.__name__ in sys.argv:
            children()
    dist.all_reduce(total := torch.tensor([rank + 1]))
    record(total)
    dist.destroy_process_group()
