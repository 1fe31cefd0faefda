"""Times what watching adds: to a call of a backend that does nothing, to one of Gloo, and to a DDP step on Gloo."""

import functools
import os
from unittest import mock

import torch
import torch.distributed as dist

from torch_overhead import Idle
from torch_race import new_group, race
from torch_steps import ddp, training_step


def variants(backend: str) -> dict[str, dist.ProcessGroup]:
    with mock.patch("ringd._torch.watch._Job.is_watched", False):
        groups = {"plain": new_group(backend)}
    for when in "before", "behind":
        os.environ["RINGD_WATCH_COMPARE"] = when
        groups[when] = new_group(backend)
    return groups


def all_reduce(data: list[torch.Tensor], group: dist.ProcessGroup, options: dist.AllreduceOptions) -> None:
    if (work := group.allreduce(data, options)) is not None:
        work.wait()


def main() -> None:
    torch.set_num_threads(1)
    os.environ["RINGD_WATCH"] = "1"
    dist.Backend.register_backend("idle", lambda _, rank, size, __: Idle(rank, size), devices=["cpu"])
    dist.init_process_group("cpu:ringd,cuda:gloo")
    data, options, gloo = [torch.zeros(2)], dist.AllreduceOptions(), variants("gloo")
    options.asyncOp = False
    for row, groups in ("8 B on a backend that does nothing", variants("idle")), ("8 B on Gloo", gloo):
        race({f"{row}/{name}": functools.partial(all_reduce, data, group, options) for name, group in groups.items()}, 0, 101, 1000)
    race({f"A DDP step on Gloo/{name}": training_step(ddp, group) for name, group in gloo.items()}, batches=101)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
