"""One rank of a job that check.py starts. Usage: rank.py train|extras|time cuda|cpu BACKEND NAME"""

import contextlib
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ringd

SIZES = (4 << 10, 1 << 20, 25 << 20, 100 << 20)
WIDTH = 512


def contexts() -> list[int]:
    ordinals = range(torch.cuda.device_count())
    return [ordinal for ordinal in ordinals if torch._C._cuda_hasPrimaryContext(ordinal)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def on_a_side_stream(device: torch.device) -> Iterator[None]:
    synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        yield
    synchronize(device)


def late(values: Tensor) -> Tensor:
    """A copy that the current stream makes only after some milliseconds."""
    copy = torch.zeros_like(values)
    if values.is_cuda:
        torch.cuda._sleep(20_000_000)
    return copy.copy_(values)


def expect(what: str, got: Tensor, want: Tensor) -> None:
    torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


def check_collectives(device: torch.device, rank: int, size: int) -> None:
    base = (torch.arange(WIDTH * WIDTH, device=device) % 3).float().view(WIDTH, WIDTH)
    everyone = torch.stack([base + peer for peer in range(size)])
    own, total = everyone[rank], everyone.sum(0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        dist.all_reduce(data := late(own.to(dtype)))
        expect(f"all-reduce of {dtype}", data, total.to(dtype))

    work: Any = dist.all_reduce(late(own), async_op=True)
    doubled = work.get_future().then(lambda future: late(future.value()[0] * 2))
    expect("a callback's result", doubled.wait(), 2 * total)
    # Only ringd takes outputs with strides.
    pieces = [torch.empty_like(own).T if dist.get_backend() == "ringd" else torch.empty_like(own) for _ in range(size)]
    work = dist.all_gather(pieces, late(own), async_op=True)
    work.get_future().wait()
    expect("all-gather", torch.stack(pieces), everyone)
    dist.broadcast(data := late(own), size - 1)
    expect("broadcast", data, everyone[-1])
    dist.reduce_scatter(data := torch.empty_like(own), list(late(everyone)))
    expect("reduce-scatter", data, size * own)
    dist.all_to_all_single(data := torch.empty_like(everyone), late(own.repeat(size, 1, 1)))
    expect("all-to-all", data, everyone)
    if rank == 0:
        dist.send(late(own), size - 1)
    elif rank == size - 1:
        dist.recv(data := torch.empty_like(own), 0)
        expect("receive", data, everyone[0])


def new_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)).to(device)


def run_steps(model: nn.Module, device: torch.device, ranks: Sequence[int]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(6):
        rows = torch.cat([torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(100 * step + rank)) for rank in ranks]).to(device)
        optimizer.zero_grad()
        (model(rows) - rows[:, :1]).square().mean().backward()
        optimizer.step()


def train(model: nn.Module, device: torch.device, ranks: Sequence[int]) -> Tensor:
    """Returns how far each weight has moved."""
    first = nn.utils.parameters_to_vector(model.parameters()).detach()
    run_steps(model, device, ranks)
    return nn.utils.parameters_to_vector(model.parameters()).detach() - first


def check_training(device: torch.device, rank: int, size: int) -> None:
    want = train(new_model(device), device, range(size))
    variants: list[tuple[dict[str, Any], Any, float]] = [
        ({}, None, 1e-3),
        ({"gradient_as_bucket_view": True, "find_unused_parameters": True}, None, 1e-3),
        ({}, default_hooks.fp16_compress_hook, 2e-2),
    ]
    for options, hook, tolerance in variants:
        model = DistributedDataParallel(new_model(device), bucket_cap_mb=1, **options)
        if hook:
            model.register_comm_hook(None, hook)
        got = train(model, device, [rank])
        error = float((got - want).norm() / want.norm())
        assert error < tolerance, f"DDP with {options} and {hook} is off by {error:.1e} from one process"
        dist.broadcast(first := got.clone(), 0)
        expect("rank 0's weights", got, first)


def check_fsdp2(device: torch.device, rank: int, size: int) -> None:
    def weights_after(model: nn.Module, ranks: Sequence[int]) -> Tensor:
        run_steps(model, device, ranks)
        return torch.cat([getattr(weight, "full_tensor", weight.detach)().detach().flatten() for weight in model.parameters()])

    model, mesh = new_model(device), init_device_mesh(device.type, (size,))
    for part in (*(layer for layer in model.children() if isinstance(layer, nn.Linear)), model):
        fully_shard(part, mesh=mesh)
    torch.testing.assert_close(weights_after(model, [rank]), weights_after(new_model(device), range(size)), rtol=1e-3, atol=1e-4)


def check_capture(device: torch.device, rank: int, size: int) -> None:
    """Rank 0 captures a graph while its call waits for the others, and so while ringd asks the driver about events."""
    data, counter, graph = torch.ones(WIDTH, device=device), torch.zeros(1, device=device), torch.cuda.CUDAGraph()
    synchronize(device)
    if rank > 0:
        time.sleep(0.3)
    work: Any = dist.all_reduce(late(data), async_op=True)
    # torch.cuda.graph would first wait for the whole device.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin()
        counter += 1
        time.sleep(0.6)
        graph.capture_end()
    work.wait()
    graph.replay()
    expect("a call beside a capture", work.result()[0], size * data)
    expect("the graph", counter, torch.ones_like(counter))


def microseconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median, over some batches, of the slowest rank's mean."""
    batches = torch.zeros(6, dtype=torch.float64)
    for batch in range(len(batches)):
        dist.barrier()
        synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            call()
            synchronize(device)
        batches[batch] = (time.perf_counter() - started) / repeats * 1e6
    dist.all_reduce(batches := batches.to(device), dist.ReduceOp.MAX)
    return float(statistics.median(batches[1:].tolist()))


def all_reduce(data: Tensor, group: Any) -> None:
    group.allreduce([data]).wait()


def contenders(data: Tensor, groups: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, group in groups.items():
        yield name, functools.partial(all_reduce, data, group or dist.group.WORLD)
    if "staged" in groups:
        host = torch.empty(data.shape, pin_memory=data.is_cuda)
        yield "pinned copy", lambda: data.copy_(host.copy_(data, non_blocking=True), non_blocking=True)


def time_all_reduce(device: torch.device, rank: int, name: str) -> None:
    groups: dict[str, Any] = {name: None}
    if name == "staged":
        groups["gloo"] = dist.new_group(backend="gloo")
    elif name == "watched":
        os.environ["RINGD_WATCH_COMPARE"] = "before"
        groups["before"] = dist.new_group()
    for nbytes in SIZES:
        for contender, call in contenders(torch.zeros(nbytes // 4, device=device), groups):
            taken = microseconds(call, device, max(1, min(20, (64 << 20) // nbytes)))
            if rank == 0:
                sys.stdout.write(f"\nTIME {json.dumps([contender, nbytes, taken])}\n")
                sys.stdout.flush()


def start(device_type: str, backend: str, timeout: timedelta | None = None) -> tuple[torch.device, int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if "nccl" in backend and size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
    dist.init_process_group(backend, timeout=timeout)
    if backend == "ringd":
        dist.barrier()
        dist.all_reduce(torch.ones(WIDTH))
        assert not contexts(), f"import, init, barrier and a CPU tensor made a context on GPUs {contexts()}"
    device = ringd.device(local_rank=rank) if device_type == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, rank, size


def main(task: str, device_type: str, backend: str, name: str) -> None:
    device, rank, size = start(device_type, backend)
    if task == "time":
        time_all_reduce(device, rank, name)
    elif task == "extras":
        check_collectives(device, rank, size)
        check_fsdp2(device, rank, size)
        if device.type == "cuda":
            check_capture(device, rank, size)
    else:
        check_collectives(device, rank, size)
        check_training(device, rank, size)
        with on_a_side_stream(device):
            check_collectives(device, rank, size)
            check_training(device, rank, size)
        assert backend != "ringd" or set(contexts()) <= {device.index}, f"a rank on {device} has contexts on GPUs {contexts()}"
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
