"""gloobench.py BYTES...: what "ringd bench --json" measures, for Gloo through torch.distributed."""

import json
import sys
import time

import torch
import torch.distributed as dist

BATCHES = 9
BYTES_PER_BATCH = 32 << 20
# Fewer than the others make, since even Gloo's smallest calls can take milliseconds.
MAX_ITERATIONS = 20


def measure(size: int) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32) % 251).float()
    data = pattern + rank
    dist.all_reduce(data)
    if not torch.equal(data, pattern.mul_(world).add_(world * (world - 1) // 2)):
        sys.exit(f"gloobench: rank {rank}: wrong result")
    data.zero_()

    iterations = max(1, min(MAX_ITERATIONS, BYTES_PER_BATCH // size))
    times = torch.zeros(BATCHES, dtype=torch.float64)
    for batch in range(BATCHES):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(iterations):
            dist.all_reduce(data)
        times[batch] = (time.perf_counter() - start) / iterations
    dist.all_reduce(times, op=dist.ReduceOp.MAX)
    return times.median().item()


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for size in map(int, sys.argv[1:]):
        seconds = measure(size)
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size, "time_us": seconds * 1e6}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
