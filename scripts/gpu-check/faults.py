"""One rank of a job that meets a fault. Usage: faults.py mismatch|kill|free|scope cuda|cpu BACKEND"""

import faulthandler
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import ringd
from rank import check_collectives, start, synchronize

# Stock torch may take far longer than its timeout to end a job, so each rank has a last word of its own.
TIMEOUT, GIVE_UP_SECONDS = timedelta(seconds=15), 25


def mismatch(device: torch.device, rank: int) -> None:
    """It is the job's last call."""
    dist.all_reduce(torch.ones(1000 * (1 + (rank == 1)), device=device))
    synchronize(device)


def loss(device: torch.device, rank: int, frees: bool) -> None:
    """The others are by then in a kernel that never ends. A free waits for it inside the driver, with Python's lock."""
    if rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    spare = torch.ones(8 << 20, device=device)
    dist.all_reduce(torch.ones(1 << 20, device=device))
    del spare
    torch.cuda.empty_cache() if frees else synchronize(device)
    print("The program went on past a call that has failed", flush=True)


def scope(device: torch.device, rank: int, size: int) -> None:
    try:
        with ringd.scope():
            dist.all_reduce(data := torch.ones(1000 + (rank == 1), device=device))
    except ringd.Fault as fault:
        assert fault.cause == "mismatch" and bool((data == 1).all()), fault
        check_collectives(device, rank, size)
        dist.destroy_process_group()
        print("THE SCOPE WENT ON", flush=True)


def main(task: str, device_type: str, backend: str) -> None:
    device, rank, size = start(device_type, backend, TIMEOUT)
    dist.all_reduce(torch.ones(1, device=device))
    synchronize(device)
    faulthandler.dump_traceback_later(GIVE_UP_SECONDS, exit=True)
    if task == "mismatch":
        mismatch(device, rank)
    elif task == "scope":
        scope(device, rank, size)
    else:
        loss(device, rank, task == "free")


if __name__ == "__main__":
    main(*sys.argv[1:])
