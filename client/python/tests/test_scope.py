import contextlib
import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import on_ranks
from test_training import check_weights, loss_of, new_model, train


class Pruned(Exception):
    def __init__(self, *, step):
        super().__init__(f"pruned at step {step}")


def check_working(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor.item() == dist.get_world_size(group)


@on_ranks("3", "2+1")
def test_one_ranks_exception_is_raised_on_all(rank, size):
    dist.all_gather_object(hosts := [None] * size, os.environ["RINGD_NODE_NAME"])
    for trial, (culprit, calls) in enumerate([(0, 0), (1, 1), (2, 3), (1, 2)]):
        own = Pruned(step=trial)
        with pytest.raises(Pruned, match=f"pruned at step {trial}") as caught, ringd.scope():
            for call in range(4):
                if (rank, call) == (culprit, calls):
                    raise own
                if call < 3:
                    check_working()
        if rank == culprit:
            assert caught.value is own
        else:
            assert (caught.value.__cause__.rank, caught.value.__cause__.host) == (culprit, hosts[culprit])
        with ringd.scope():
            check_working()


@on_ranks("3")
def test_unknown_classes_and_several_exceptions(rank, size):
    class Local(Exception):
        pass

    with pytest.raises([ringd.RemoteError, Local, KeyError][rank]) as caught, ringd.scope():
        if rank:
            raise Local("\x1b[2J") if rank == 1 else KeyError("mine")
    if rank == 0:
        assert caught.value.rank == 1 and caught.value.type_name.endswith("Local") and "\x1b" not in str(caught.value)
    with pytest.raises(FileNotFoundError) as caught, ringd.scope():
        if rank == 1:
            os.stat("/no/such/file")
    assert caught.value.filename == "/no/such/file"
    with pytest.raises(StopIteration), ringd.scope():
        next(iter(range(rank)))


@on_ranks("2")
def test_skipping_ahead_is_a_mismatch(rank, size):
    with pytest.raises(ringd.Fault, match="mismatch"), ringd.scope():
        if rank == 0:
            check_working()
    check_working()


@on_ranks("2+2")
def test_ranks_blocked_in_subgroups_come_out(rank, size):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [2, 3])]
    with pytest.raises(ZeroDivisionError), ringd.scope():
        if rank == 0:
            time.sleep(0.1)
            raise ZeroDivisionError
        check_working(pairs[rank - 1])
    for pair in pairs[max(rank - 1, 0) : rank + 1]:
        check_working(pair)
    with pytest.raises(ZeroDivisionError), ringd.scope():
        if rank == 0:
            raise ZeroDivisionError
        dist.new_group()
    check_working(dist.new_group())


@on_ranks("2")
def test_nested_scopes(rank, size):
    with pytest.raises(KeyError), ringd.scope():
        with pytest.raises(IndexError), ringd.scope():
            if rank == 0:
                raise IndexError
        if rank == 1:
            raise KeyError
        with ringd.scope():
            pytest.fail("rank 1 never entered")
    check_working()


@on_ranks("2", "1+1")
def test_a_ddp_model_outlives_a_failed_step(rank, size):
    def explode(_):
        raise OverflowError

    reference = train(new_model(), range(size))
    for failing_step, point in [(0, "before"), (0, "between"), (0, "inside"), (1, "before"), (2, "inside"), (2, "between")]:
        model = DDP(new_model(), bucket_cap_mb=0.001)
        with pytest.raises(OverflowError), ringd.scope(), contextlib.ExitStack() as hooks:
            for step in range(3):
                now = point if (rank, step) == (1, failing_step) else None
                if now == "before":
                    explode(None)
                loss = loss_of(model, step, [rank])
                if now == "between":
                    explode(None)
                if now == "inside":
                    hooks.enter_context(model.module[0].weight.register_hook(explode))
                loss.backward()
        check_weights(train(model, [rank]), reference)


@on_ranks("3", killed=[1])
def test_a_lost_rank_leaves_the_group_failed(rank, size):
    with pytest.raises(ringd.Fault) as caught, ringd.scope():
        check_working()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    assert (caught.value.cause, caught.value.rank) == ("rank-lost", 1)
    with pytest.raises(ringd.Fault, match="rank 1 left"):
        check_working()


@on_ranks("2")
def test_exit_waits_for_nobody(rank, size):
    with pytest.raises(ringd.Fault if rank else SystemExit), ringd.scope():
        if rank == 0:
            raise SystemExit


def check_numpy_scope(comm):
    # One rank raises while the others may still be entering.
    for trial in range(60):
        with pytest.raises(ValueError, match="bad batch"), ringd.scope():
            if comm.rank == trial % comm.size:
                raise ValueError("bad batch")
            comm.all_reduce(np.ones(1))
    assert comm.all_reduce(np.ones(1)) == comm.size


@on_ranks("2+1", backend=None)
def test_numpy_scope(comm):
    check_numpy_scope(comm)


@on_ranks("2+1", backend=None, environment={"RINGD_MIN_RANKS": "2"})
def test_elastic_scope(comm):
    check_numpy_scope(comm)
