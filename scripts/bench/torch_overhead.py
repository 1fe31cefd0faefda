"""torch_overhead.py BYTES...: an all-reduce through torch.distributed on ringd, and on a backend that does nothing."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from torch_race import Step, new_group, race


class Finished(dist.Work):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.tensors)
        return future


class Idle(Backend):
    """The least that torch accepts from Python."""

    @property
    def options(self) -> Any:
        return Backend.Options("idle")

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> Finished | None:
        return Finished(tensors) if opts.asyncOp else None

    def shutdown(self) -> None:
        pass


def with_future(data: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(data, group=group, async_op=True).get_future().wait()


def main() -> None:
    torch.set_num_threads(1)
    dist.Backend.register_backend("idle", lambda _, rank, size, __: Idle(rank, size), devices=["cpu"])
    dist.init_process_group("ringd")
    groups = {"A backend that does nothing": new_group("idle"), "ringd": new_group("ringd")}
    for size in map(int, sys.argv[1:]):
        data, steps = torch.zeros(size // 4), dict[str, Step]()
        for name, group in groups.items():
            steps[f"blocking/{name}"] = functools.partial(dist.all_reduce, data, group=group)
            steps[f"asynchronous, with its future/{name}"] = functools.partial(with_future, data, group)
        race(steps, size, batches=41, most_repeats=1000)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
