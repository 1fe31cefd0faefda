"""Times each torch.distributed collective, and a DDP model's step, on Gloo and on ringd. Prints Markdown tables.

    bin/ringd run -n 2 -- python scripts/bench/torch_collectives.py
    bin/ringd run -n 4 --nodes 2 -- python scripts/bench/torch_collectives.py

Both backends run in the same processes and take turns. A time is the median over the batches of the slowest rank's mean.
A size is that of the largest buffer that a rank holds.
"""

import argparse
import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ringd

Step = Callable[[], object]
UNITS = {"K": 1 << 10, "M": 1 << 20}
BATCH_SECONDS = 0.03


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
        "all_reduce, async": lambda: dist.all_reduce(whole, group=group, async_op=True).get_future().wait(),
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


def slowest_mean(step: Step, repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(steps: list[Step], batches: int) -> list[float]:
    repeats = [max(1, min(100, int(BATCH_SECONDS / slowest_mean(step, 3)))) for step in steps]
    times = [[slowest_mean(step, count) for step, count in zip(steps, repeats, strict=True)] for _ in range(batches)]
    return [float(median) for median in torch.tensor(times, dtype=torch.float64).median(0).values]


def training_step(group: dist.ProcessGroup, *, hook: bool = False, alone: bool = False) -> Step:
    """A 4-layer transformer encoder with 12.6 million parameters, on 2 sequences of 32 tokens per rank."""
    torch.manual_seed(0)
    model: nn.Module = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True), 4)
    if not alone:
        model = replica = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        if hook:
            replica.register_comm_hook(group, ringd.shared_memory_hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(2, 32, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def row(*cells: str) -> None:
    if dist.get_rank() == 0:
        print(f"| {' | '.join(cells)} |" if cells else "", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", default="8,4K,256K,4M,25M", help="in bytes, with K or M (default: %(default)s)")
    parser.add_argument("--batches", type=int, default=9)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text, such as gather or DDP")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("ringd")
    gloo, ours = groups = [dist.new_group(backend="gloo"), dist.new_group()]

    row("Call", "Bytes", "Gloo, µs", "ringd, µs", "Speed-up")
    row("---", *["---:"] * 4)
    for name in [name for name in collectives(ours, 0, torch.zeros)[0] if options.only in name]:
        for label in ["0"] if name == "barrier" else options.sizes.split(","):
            size = int(label.rstrip("KM")) * UNITS.get(label[-1], 1)
            check(name, size, groups)
            theirs, mine = race([collectives(group, size, torch.zeros)[0][name] for group in groups], options.batches)
            row(name, label, f"{theirs * 1e6:.1f}", f"{mine * 1e6:.1f}", f"{theirs / mine:.2f}")

    if options.only in "DDP":
        steps = {
            "Gloo": training_step(gloo),
            "ringd": training_step(ours),
            "ringd with shared_memory_hook": training_step(ours, hook=True),
            "no communication": training_step(ours, alone=True),
        }
        row()
        row("DDP transformer, 12.6 M parameters", "Step, ms")
        row("---", "---:")
        for name, seconds in zip(steps, race(list(steps.values()), options.batches), strict=True):
            row(name, f"{seconds * 1e3:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
