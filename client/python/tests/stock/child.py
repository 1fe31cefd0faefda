"""A program that a rank starts, with all its variables. The arguments say what it does."""

import os
import sys

import torch
import torch.distributed as dist

from report import POINTS, new_model, record

if "evaluate" in sys.argv:
    from accelerate import Accelerator

    accelerator = Accelerator()
    outputs = accelerator.gather(accelerator.prepare(new_model())(POINTS[:2]))
    record(accelerator.distributed_type, accelerator.num_processes, outputs.tolist(), name="evaluation")

if "read-store" in sys.argv:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    record(store.get("word1"), name="store")

if "own-world" in sys.argv:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(total := torch.ones(1))
    record(dist.get_backend(), dist.get_world_size(), total, name="world")
    dist.destroy_process_group()
