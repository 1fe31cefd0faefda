import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ringd
from ranks import on_ranks, ringd_run, run


def data(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


@on_ranks("1", "2+1", backend=None)
def test_collectives(comm):
    rank, size, root = comm.rank, comm.size, comm.size - 1
    for dtype in ("float16", "uint32", "complex128", "bool"):
        for order in "CF":
            everyone = np.stack([data(peer, size, 4, 5, dtype=dtype) for peer in range(size)])
            total, mine = everyone.sum(0, dtype=dtype), np.array(everyone[rank], order=order)
            assert_array_equal(comm.all_reduce(mine.copy(order)), total)
            assert_array_equal(comm.all_reduce(mine, out=np.empty_like(mine)), total)
            comm.start_all_reduce(copied := mine.copy(order)).wait()
            assert_array_equal(copied, total)
            assert_array_equal(comm.broadcast(mine.copy(order), root), everyone[root])
            assert_array_equal(comm.reduce(mine.copy(order), root=root), total if rank == root else None)
            assert_array_equal(comm.all_gather(mine), everyone)
            assert_array_equal(comm.gather(mine, root), everyone if rank == root else None)
            assert_array_equal(comm.reduce_scatter(mine), total[rank])
            assert_array_equal(comm.scatter(mine, root, out=np.empty_like(mine[0])), everyone[root, rank])
            assert_array_equal(comm.all_to_all(mine), everyone[:, rank])
            assert_array_equal(mine, everyone[rank])
    taken = comm.all_to_all(np.full((sum(range(size)), 2), rank), range(size), [rank] * size)
    assert taken[:, 1].tolist() == [peer for peer in range(size) for _ in range(rank)]
    assert comm.all_gather(np.array(f"rank {rank}")).tolist() == [f"rank {peer}" for peer in range(size)]
    assert comm.all_reduce(np.array([rank, -rank]), "max").tolist() == [root, 0]
    assert comm.members == comm.contributors == list(range(size)) and comm.admit() == []


@on_ranks("1+1", backend=None)
def test_messages_and_requests(comm):
    peer, room = 1 - comm.rank, np.zeros((3, 2))
    receive = comm.start_recv(room[:, 0], peer, tag=-(1 << 40))
    with pytest.raises(TimeoutError):
        receive.wait(0.01)
    comm.barrier()
    comm.send(np.arange(3.0), peer, tag=-(1 << 40))
    receive.wait()
    assert room.tolist() == [[0, 0], [1, 0], [2, 0]] and receive.done()
    send = comm.start_send(np.ones((3, 2)), peer)
    assert comm.recv(room) == peer and room.all()
    send.wait()
    comm.barrier()
    never = comm.start_recv(room, peer, tag=9)
    if comm.rank == 0:
        never.cancel()
    with pytest.raises(ringd.Fault) as caught:
        never.wait()
    assert (caught.value.cause, caught.value.rank) == ("canceled", 0)


@on_ranks("2", backend=None)
def test_refusals(comm):
    good = np.ones(2)
    for error, text, call in [
        (TypeError, "not list", lambda: comm.all_reduce([1.0])),
        (TypeError, "Python objects", lambda: comm.broadcast(np.array([None]))),
        (TypeError, "byte order", lambda: comm.all_reduce(good.astype(">f4"))),
        (TypeError, "cannot reduce uint32 with max", lambda: comm.all_reduce(good.astype("uint32"), "max")),
        (ValueError, "no reduction 'mean'", lambda: comm.all_reduce(good, "mean")),
        (ValueError, "read-only", lambda: comm.all_reduce(np.broadcast_to(1.0, 2))),
        (ValueError, "out must hold 4 float64", lambda: comm.all_gather(good, out=np.ones(3))),
        (ValueError, "first axis", lambda: comm.reduce_scatter(np.ones(3))),
        (ValueError, "add up to 3", lambda: comm.all_to_all(good, [1, 2], [1, 1])),
        (ValueError, "out of range", lambda: comm.broadcast(good, 1 << 32)),
        (ValueError, "no rank 2", lambda: comm.send(good, 2)),
        (ValueError, "listed twice", lambda: comm.subgroup([0, 0])),
        (ValueError, "more than this node has", lambda: comm.shared_zeros(1 << 36)),
        (ValueError, "together", lambda: ringd.connect(rank=0)),
        (ringd.Error, "no unique id", lambda: ringd.connect(rank=0, size=1, unique_id="nonsense")),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert comm.all_reduce(good).tolist() == [2, 2]
    comm.close()
    with pytest.raises(ringd.Error, match="closed"):
        comm.barrier()


@on_ranks("2+1", backend=None, killed=[1])
def test_abort_death_and_recovery(comm):
    if comm.rank == 2:
        comm.abort("loss is NaN")
    with pytest.raises(ringd.Fault) as caught:
        comm.barrier()
    assert (caught.value.cause, caught.value.rank, caught.value.host, caught.value.reason) == ("aborted", 2, "node1", "loss is NaN")
    comm.recover()
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringd.Fault, match="rank 1"):
        comm.barrier()
    comm.recover()
    assert comm.members == [0, 2] and comm.all_gather(np.array(comm.rank)).tolist() == [0, 1]


@on_ranks("3", backend=None, killed=[0], environment={"RINGD_MIN_RANKS": "2"})
def test_contributors(comm):
    comm.barrier()
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    request = comm.start_all_reduce(value := np.array([float(comm.rank)]), "avg")
    request.wait()
    assert value == 1.5 and request.contributors == comm.contributors == [1, 2] and comm.size == 3
    assert comm.all_gather(np.array(comm.rank)).tolist() == [1, 2]


@on_ranks("2+1", backend=None)
def test_subgroup(comm):
    if comm.rank != 1:
        with comm.subgroup([2, 0]) as pair:
            assert pair.all_gather(np.array(comm.rank)).tolist() == pair.members == [2, 0]
    comm.barrier()


@on_ranks("2", backend=None)
def test_shared_arrays_live_as_long_as_their_views(comm):
    def is_mapped():
        return f"\n{address:x}-" in Path("/proc/self/maps").read_text()

    array = comm.shared_zeros((512, 1024), "float64")
    address = array.ctypes.data
    assert not array.any() and comm.shared_zeros(0).size == 0
    array += comm.rank + 1
    row = comm.all_reduce(array)[-1]
    comm.close()
    del array
    gc.collect()
    assert is_mapped() and (row == 3).all()
    del row
    assert not is_mapped()


def test_needs_no_torch():
    program = """
import os, sys, numpy, ringd
with ringd.connect() as comm:
    os.write(1, b"%d" % comm.all_reduce(numpy.array([comm.rank])).item())
assert "torch" not in sys.modules
"""
    assert run(*ringd_run("-n", "3", "--nodes", "2"), "-c", program) == "333"
