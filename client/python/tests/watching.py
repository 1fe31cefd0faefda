"""What the tests of watching share. Gloo stands in NCCL's place."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from ranks import needs_torch, on_ranks

WATCH = {"RINGD_WATCH": "1", "RINGD_DEAD_AFTER": "2s", "RINGD_LOG_LEVEL": "info", "GLOO_SOCKET_IFNAME": "lo"}
BEFORE = {"RINGD_WATCH_COMPARE": "before"}
COMPLAINT = "level=(WARN|ERROR)"


def watched(*layouts, environment=None, backend="gloo", logs=(), **options):
    """Is on_ranks for a job that must say that it is watched."""
    # A wait of --dead-after is worth a warning, and on a busy machine a healthy job may have one of seconds.
    patience = {"RINGD_DEAD_AFTER": "30s"} if options.get("never_logs") == COMPLAINT else {}
    on_job = on_ranks(
        *layouts, environment=WATCH | patience | (environment or {}), backend=backend, logs=["ringd watches", *logs], **options
    )
    return lambda body: needs_torch("2.10")(on_job(body))


def use_every_call(rank, size):
    def tensor(value=rank, count=2):
        return torch.full((count,), float(value))

    everyone, total = torch.arange(float(size)).repeat_interleave(2), sum(range(size))
    dist.all_reduce(data := tensor(), dist.ReduceOp.MAX)
    assert data[0] == size - 1
    assert dist.all_reduce(tensor(), async_op=True).get_future().wait()[0][0] == total
    assert functional.all_reduce(tensor(), "sum", dist.group.WORLD)[0] == total
    dist.broadcast(data := tensor(), 1)
    assert data[0] == 1
    dist.reduce(data := tensor(), 1)
    assert rank != 1 or data[0] == total
    dist.all_gather_single(data := tensor(0, 2 * size), tensor())
    assert data.equal(everyone)
    dist.reduce_scatter_single(data := tensor(), everyone.clone())
    assert data[0] == size * rank
    dist.gather(tensor(), pieces := [tensor() for _ in range(size)] if rank == 0 else None, 0)
    assert rank != 0 or torch.cat(pieces).equal(everyone)
    dist.scatter(data := tensor(-1), list(everyone.chunk(size)) if rank == 0 else None, 0)
    assert data[0] == rank
    dist.all_to_all_single(data := tensor(0, total), tensor(rank, rank * size), list(range(size)), [rank] * size)
    assert data.sum() == sum(peer * peer for peer in range(size))
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * peer for peer in range(size)]
    calls = [dist.P2POp(dist.isend, tensor(), (rank + 1) % size), dist.P2POp(dist.irecv, data := tensor(-1), (rank - 1) % size)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert data[0] == (rank - 1) % size
    if rank == 0:
        assert dist.recv(tensor(), tag=7) == 1
    elif rank == 1:
        dist.send(tensor(), 0, tag=7)
    dist.monitored_barrier()
    dist.barrier()
