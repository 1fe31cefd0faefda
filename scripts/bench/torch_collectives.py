"""torch_collectives.py BYTES...: times each torch.distributed call on Gloo and on ringd.

A size is that of the largest buffer that a rank holds.
"""

import functools
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from torch_race import Step, new_group, race


def collectives(group: dist.ProcessGroup, size: int, fill: Callable[[int], Tensor]) -> tuple[dict[str, Step], list[Tensor]]:
    """Returns the calls, and the tensors that they use."""
    rank, world = group.rank(), group.size()
    count = max(1, size // 4 // world)
    whole, other, piece = fill(count * world), fill(count * world), fill(count)
    pieces, others = [fill(count) for _ in range(world)], [fill(count) for _ in range(world)]
    rooted = pieces if rank == 0 else None

    def round_trip() -> None:
        for sender, receiver in ((0, world - 1), (world - 1, 0)):
            if rank == sender:
                dist.send(whole, receiver, group)
            elif rank == receiver:
                dist.recv(whole, sender, group)

    calls: dict[str, Step] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_reduce, with a future": lambda: dist.all_reduce(whole, group=group, async_op=True).get_future().wait(),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "all_gather": lambda: dist.all_gather(pieces, piece, group),
        "all_gather_single": lambda: dist.all_gather_single(whole, piece, group),
        "reduce_scatter": lambda: dist.reduce_scatter(piece, pieces, group=group),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(piece, whole, group=group),
        "all_to_all": lambda: dist.all_to_all(others, pieces, group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda: dist.gather(piece, rooted, 0, group),
        "scatter": lambda: dist.scatter(piece, rooted, 0, group),
        "send and recv, there and back": round_trip,
        "barrier": lambda: dist.barrier(group),
    }
    return calls, [whole, other, piece, *pieces, *others]


def check(name: str, size: int, groups: list[dist.ProcessGroup]) -> None:
    """Requires the backends to give the same result."""
    results = []
    for group in groups:
        numbers = torch.Generator().manual_seed(group.rank())
        calls, tensors = collectives(group, size, functools.partial(whole_numbers, numbers))
        calls[name]()
        # Gloo's reduce leaves partial sums on the other ranks.
        results.append(tensors if name != "reduce" or group.rank() == 0 else [])
    if not all(map(torch.equal, *results)):
        raise SystemExit(f"{name} of {size} bytes gives different results on rank {dist.get_rank()}")


def whole_numbers(generator: torch.Generator, count: int) -> Tensor:
    return torch.randint(251, (count,), generator=generator, dtype=torch.float32)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringd")
    groups, sizes = {"Gloo": new_group("gloo"), "ringd": new_group("ringd")}, list(map(int, sys.argv[1:]))
    for name in collectives(groups["ringd"], 0, torch.zeros)[0]:
        for size in sizes[:1] if name == "barrier" else sizes:
            check(name, size, list(groups.values()))
            race({f"{name}/{backend}": collectives(group, size, torch.zeros)[0][name] for backend, group in groups.items()}, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
