"""What torch offers on top of a backend: compiling, profiling, timeouts, coalescing and splitting."""

import datetime
import os
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import needs_torch, on_ranks

GLOO = {"GLOO_SOCKET_IFNAME": "lo"}


@needs_torch("2.14")
@on_ranks("2")
def test_the_group_is_torchs_own(rank, size):
    assert type(dist.group.WORLD) is dist.ProcessGroup
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), torch._C._distributed_c10d.Backend)


def train_compiled(group, compiler):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    compiled, optimizer = torch.compile(DDP(model, process_group=group), backend=compiler), torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        compiled(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@on_ranks("2", environment=GLOO)
def test_compiled_ddp_gives_gloos_weights(rank, size):
    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(train_compiled(None, "aot_eager"), train_compiled(gloo, "aot_eager"), rtol=0, atol=0)


@on_ranks("2")
def test_calls_in_compiled_code(rank, size):
    @torch.compile(backend="aot_eager")
    def step(values):
        sent, summed, blocking = values + rank, values * (rank + 1), values - rank
        dist.broadcast(sent, 1)
        dist.all_reduce(summed, async_op=True).wait()
        dist.all_reduce(blocking)
        return sent + 10 * summed + 100 * blocking + 1000 * functional.all_reduce(values, "sum", dist.group.WORLD)

    for value in range(3):
        assert step(torch.full((3,), float(value))).tolist() == [value + 1 + 30 * value + 100 * (2 * value - 1) + 2000 * value] * 3


@on_ranks("2", environment={"KINETO_LOG_LEVEL": "6"})
def test_the_profiler_shows_each_collective(rank, size):
    with torch.profiler.profile() as profile:
        for _ in range(3):
            dist.all_reduce(torch.ones(1000))
        dist.broadcast(torch.ones(1), 0)
        dist.barrier()
    counts = {event.key.split(":")[-1].rstrip("_"): event.count for event in profile.key_averages()}
    assert (counts["allreduce"], counts["broadcast"], counts["barrier"]) == (3, 1, 1)


@needs_torch("2.15")
@on_ranks("2")
def test_the_flight_recorder_has_each_collective(rank, size):
    dist.all_reduce(torch.ones(1000))
    dist.all_reduce(torch.ones(7), async_op=True).wait()
    dist.barrier()
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend="ringd"))["entries"]
    assert [entry["profiling_name"] for entry in entries] == ["ringd:all_reduce", "ringd:all_reduce", "ringd:barrier"]
    assert [entry["input_sizes"] for entry in entries[:2]] == [[[1000]], [[7]]]


@needs_torch("2.11")
@on_ranks("2", timeout=2)
def test_a_breakpoint_may_outlast_the_timeout(rank, size):
    keyboard, typist = os.pipe()
    os.dup2(keyboard, 0)
    threading.Timer(3, os.write, (typist, b"continue\n")).start()
    began = time.monotonic()
    dist.breakpoint(0)
    dist.barrier()
    assert time.monotonic() - began > 2


@on_ranks("2")
def test_a_timeout_can_be_shortened(rank, size):
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(milliseconds=100))
    with pytest.raises(ringd.Fault, match=r"rank 0 .* timed out"):
        dist.recv(torch.ones(1), 1 - rank)


@on_ranks("2+1")
def test_monitored_barrier_names_the_missing_rank(rank, size):
    dist.monitored_barrier()
    with pytest.raises(ringd.Fault, match="waiting for rank 2"):
        if rank == 2:
            dist.recv(torch.ones(1), 0)
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=60 if rank else 1))


@needs_torch("2.11")
@on_ranks("2+1")
def test_coalescing_on_a_device(rank, size):
    sent, taken, ones = torch.tensor([rank]), torch.tensor([-1]), [torch.ones(2), torch.ones(3)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as messages:
        dist.isend(sent, (rank + 1) % size)
        dist.irecv(taken, (rank - 1) % size)
    messages.wait()
    with dist._coalescing_manager(device=torch.device("cpu")):
        for tensor in ones:
            dist.all_reduce(tensor)
    assert (taken.item(), [tensor.tolist() for tensor in ones]) == ((rank - 1) % size, [[3, 3], [3, 3, 3]])


@needs_torch("2.15")
@on_ranks("2+2")
def test_split_group(rank, size):
    half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    dist.all_reduce(total := torch.tensor(1 << rank), group=half)
    assert (total.item(), dist.get_process_group_ranks(half)) == (5 << rank % 2, [rank % 2, rank % 2 + 2])
    few = dist.split_group(split_ranks=[[1, 2]])
    if rank in (1, 2):
        dist.all_reduce(total := torch.tensor(rank), group=few)
        assert total.item() == 3
    dist.barrier()


@on_ranks("2+1")
def test_premul_sum(rank, size):
    for factor in (0.5, torch.tensor([0.5])):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(total := torch.full((4,), rank + 1.0), op)
        dist.reduce_scatter_single(piece := torch.empty(2), whole := torch.arange(6.0), op)
        assert (total.tolist(), piece.tolist()) == ([3] * 4, [3 * rank, 3 * rank + 1.5])
        assert whole.equal(torch.arange(6.0))


@on_ranks("2+1")
def test_lists_are_not_joined(rank, size):
    def pieces():
        return [torch.full((1000,), float(rank)) for _ in range(size)]

    inputs, outputs, piece = pieces(), pieces(), pieces()[0]
    with torch.profiler.profile(profile_memory=True) as profile:
        dist.all_gather(outputs, piece)
        dist.reduce_scatter(piece, inputs)
        dist.all_to_all(outputs, inputs)
        dist.gather(piece, outputs if rank == 0 else None)
        dist.scatter(piece, inputs if rank == 0 else None)
    assert [event.key for event in profile.key_averages() if event.cpu_memory_usage > 0 or event.key == "aten::copy_"] == []


@on_ranks("2+1")
def test_lists_may_overlap(rank, size):
    rows = list(torch.full((size, 2), float(rank)))
    dist.all_gather(rows, rows[0])
    assert [row[0].item() for row in rows] == [0, 1, 2]
    dist.reduce_scatter(rows[1], rows)
    assert rows[1].tolist() == [size * rank] * 2
    rows = list(torch.arange(3.0).add(10 * rank).view(3, 1))
    dist.all_to_all(rows, rows)
    assert [row.item() for row in rows] == [rank, 10 + rank, 20 + rank]


@needs_torch("2.14")
@on_ranks("2", environment={"TORCH_DISTRIBUTED_DEBUG": "DETAIL", **GLOO})
def test_torchs_debug_wrapper(rank, size):
    dist.set_debug_level_from_env()
    group = dist.new_group()
    dist.all_reduce(total := torch.ones(2), group=group)
    assert total.tolist() == [2, 2] and group._get_sequence_number_for_group() == 1
    with pytest.raises(RuntimeError, match="Detected mismatch"):
        dist.all_reduce(torch.ones(1 + rank), group=group)
