"""One rank of a job that meets a fault. Usage: faults.py mismatch|kill|abort|free cuda|cpu BACKEND"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import ringd
from rank import check_collectives, start, synchronize

VERDICT = "THE FAULT WAS NAMED"


def mismatch(device: torch.device, rank: int, size: int) -> ringd.Fault:
    """The scope goes on with new communicators."""
    try:
        with ringd.scope():
            dist.all_reduce(data := torch.ones(1000 + (rank == 1), device=device))
    except ringd.Fault as fault:
        assert fault.cause == "mismatch" and bool((data == 1).all()), fault
        check_collectives(device, rank, size)
        dist.destroy_process_group()
        return fault
    sys.exit("ranks that disagree were not stopped")


def loss(device: torch.device, rank: int, task: str) -> ringd.Fault:
    """Unless the task is kill, the others are by then in a kernel that only an abort can end. A free waits for it inside the driver."""

    def die(*_: object) -> None:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 1:
        die() if task == "kill" else vars(dist.group.WORLD).update(_launch=die)
    began = time.monotonic()
    try:
        while True:
            spare = torch.ones(8 << 20, device=device)
            dist.all_reduce(torch.ones(1 << 20, device=device))
            del spare
            torch.cuda.empty_cache() if task == "free" else synchronize(device)
    except ringd.Fault as fault:
        assert (fault.cause, fault.ranks) == ("rank-lost", (1,)), fault
        print(f"It took {time.monotonic() - began - 1:.2f} s. The GPU still works: {float(torch.ones(3, device=device).sum()) == 3}")
        return fault


def main(task: str, device_type: str, backend: str) -> None:
    device, rank, size = start(device_type, backend)
    dist.all_reduce(torch.ones(1, device=device))
    synchronize(device)
    fault = mismatch(device, rank, size) if task == "mismatch" else loss(device, rank, task)
    print(f"{VERDICT}: {fault}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
