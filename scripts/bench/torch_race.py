"""How the torch benchmarks time their contenders, which take turns in the same processes."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import cast

import torch
import torch.distributed as dist

Step = Callable[[], object]
BATCHES = 9
BATCH_SECONDS = 0.03
# The language reference, which comes with every Python.
TEXT = " ".join(dict.fromkeys(" ".join(line.split()) for line in "\n".join(topics.values()).splitlines()))


def new_group(backend: str) -> dist.ProcessGroup:
    """A group of all ranks."""
    return cast(dist.ProcessGroup, dist.new_group(backend=backend))


def group_for_each_mode(modes: Iterable[str]) -> dict[str, dist.ProcessGroup]:
    """A mode is Gloo, ringd, or a format for --compress, which a group reads as it is made."""
    groups = {}
    for mode in modes:
        os.environ["RINGD_COMPRESS"] = "" if mode in ("Gloo", "ringd") else mode
        groups[mode] = new_group("gloo" if mode == "Gloo" else "ringd")
    return groups


def print_figure(series: str, size: int, value: float) -> None:
    """Writes the line that TorchScript reads."""
    print(json.dumps({"series": series, "size": size, "value": value}), flush=True)


def slowest_mean(step: Step, repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(steps: dict[str, Step], size: int = 0, batches: int = BATCHES, most_repeats: int = 100) -> None:
    """Prints a line of JSON for each step: the median over the batches of the slowest rank's mean."""
    repeats = [max(1, min(most_repeats, int(BATCH_SECONDS / slowest_mean(step, 2)))) for step in steps.values()]
    times = [[slowest_mean(step, count) for step, count in zip(steps.values(), repeats, strict=True)] for _ in range(batches)]
    if dist.get_rank() == 0:
        for name, seconds in zip(steps, torch.tensor(times, dtype=torch.float64).median(0).values.tolist(), strict=True):
            print_figure(name, size, seconds * 1e6)
