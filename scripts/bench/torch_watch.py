"""Times what watching adds to a call of a backend that does nothing, and to a DDP step on Gloo.

Watching has costs that are the whole process's: its hooks, its threads and its daemon. So each turn has a default group
of its own, and a plain turn has none of those.
"""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ringd._torch.watch import hook
from torch_overhead import Idle
from torch_race import print_figure, slowest_mean
from torch_steps import ddp, training_step

MODES = ("plain", "behind", "before")
ROUNDS = 31


@contextlib.contextmanager
def job(mode: str, store: dist.Store, rank: int, size: int) -> Iterator[Any]:
    os.environ |= {"RINGD_WATCH": str(int(mode != "plain")), "RINGD_WATCH_COMPARE": "before" if mode == "before" else "behind"}
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    yield dist.group.WORLD
    dist.destroy_process_group()
    hook.install.cache_clear()


def idle_call() -> Callable[[], object]:
    group: Any = dist.new_group(backend="idle")
    data, options = [torch.zeros(2)], dist.AllreduceOptions()
    options.asyncOp = False
    return lambda: group.allreduce(data, options)


def turn(world: dist.ProcessGroup) -> dict[str, float]:
    step, times = training_step(ddp, world), {}
    slowest_mean(step, 2)  # DDP makes its buckets anew in the second step
    times["A DDP step on Gloo"] = slowest_mean(step, 8)
    times["8 B on a backend that does nothing"] = slowest_mean(idle_call(), 10_000)
    return times


def main() -> None:
    torch.set_num_threads(1)
    dist.Backend.register_backend("idle", lambda _, rank, size, __: Idle(rank, size), devices=["cpu"])
    store, rank, size = next(dist.rendezvous("env://"))
    times: dict[str, list[dict[str, float]]] = {mode: [] for mode in MODES}
    for round_number in range(ROUNDS):
        first = round_number % len(MODES)
        for mode in MODES[first:] + MODES[:first]:
            with job(mode, dist.PrefixStore(f"{round_number}/{mode}", store), rank, size) as world:
                times[mode].append(turn(world))
    # The machine's speed drifts, so each turn is taken against the plain one of its round.
    for row in times["plain"][0] if rank == 0 else ():
        plain = [seconds[row] for seconds in times["plain"]]
        for mode in MODES:
            ratio = statistics.median(seconds[row] / base for seconds, base in zip(times[mode], plain, strict=True))
            print_figure(f"{row}/{mode}", 0, ratio * statistics.median(plain) * 1e6)


if __name__ == "__main__":
    main()
