import datetime
import itertools
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from ranks import on_ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def data(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in every type."""
    numbers = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(seed))
    return (numbers + 1j * numbers.flip(0) if dtype.is_complex else numbers).to(dtype)


def strided(tensor):
    room = torch.zeros(*reversed(tensor.shape), 2, dtype=tensor.dtype)
    return room[..., 1].permute(*reversed(range(tensor.dim()))).copy_(tensor)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def finish(work):
    if work is not None:
        work.wait()


@on_ranks("1", "3", "2+1")
def test_every_type_and_op(rank, size):
    for dtype, (op, fold) in itertools.product([*FLOATS, *INTEGERS, torch.bool], FOLDS.items()):
        tensor = data(rank, 37, dtype=dtype)
        if dtype in FLOATS and "bitwise" in fold.__name__:
            with pytest.raises(TypeError, match="cannot reduce"):
                dist.all_reduce(tensor, op)
            continue
        dist.all_reduce(tensor, op)
        wanted = data(0, 37, dtype=dtype)
        for peer in range(1, size):
            wanted = fold(wanted, data(peer, 37, dtype=dtype))
        same(tensor, wanted)
    tensor = torch.full((5,), 2.0 * rank)
    dist.all_reduce(tensor, ReduceOp.AVG)
    same(tensor, torch.full((5,), size - 1.0))


def check_collectives(rank, size, dtype, shape, form, background):
    def own(peer, to=0):
        return data(peer * 10 + to, *shape, dtype=dtype)

    def blank(*outer):
        return form(torch.zeros(*outer, *shape, dtype=dtype))

    def total(to=0):
        return sum((own(peer, to) for peer in range(1, size)), own(0, to))

    root, peers, how = size - 1, range(size), {"async_op": background}
    rows = [form(own(rank, to)) for to in peers]
    stacked = form(torch.stack(rows))

    finish(dist.all_reduce(tensor := form(own(rank)), **how))
    same(tensor, total())
    finish(dist.broadcast(tensor := form(own(rank)), root, **how))
    same(tensor, own(root))
    finish(dist.reduce(tensor := form(own(rank)), root, **how))
    same(tensor, total() if rank == root else own(rank))
    finish(dist.all_gather(listed := [blank() for _ in peers], rows[0], **how))
    same(listed, [own(peer) for peer in peers])
    finish(dist.all_gather_single(tensor := blank(size), rows[0], **how))
    same(tensor, torch.stack(listed))
    finish(dist.reduce_scatter(tensor := blank(), rows, **how))
    same(tensor, total(rank))
    finish(dist.reduce_scatter_single(tensor := blank(), stacked, **how))
    same(tensor, total(rank))
    finish(dist.gather(rows[0], listed := [blank() for _ in peers] if rank == root else None, root, **how))
    same(listed, [own(peer) for peer in peers] if rank == root else None)
    finish(dist.scatter(tensor := blank(), rows if rank == root else None, root, **how))
    same(tensor, own(root, rank))
    finish(dist.all_to_all(listed := [blank() for _ in peers], rows, **how))
    same(listed, [own(peer, rank) for peer in peers])
    finish(dist.all_to_all_single(tensor := blank(size), stacked, **how))
    same(tensor, torch.stack(listed))
    finish(dist.barrier(**how))
    tensor, before = blank(), (rank - 1) % size
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, rows[0], (rank + 1) % size), dist.P2POp(dist.irecv, tensor, before)]):
        work.wait()
    same(tensor, own(before))
    same(stacked, torch.stack([own(rank, to) for to in peers]))


@on_ranks("3", "2+1")
def test_every_collective(rank, size):
    for dtype, form, background in itertools.product([torch.float32, torch.bool, torch.complex64], [torch.clone, strided], [False, True]):
        check_collectives(rank, size, dtype, (3, 5), form, background)
    check_collectives(rank, size, torch.int64, (0, 5), torch.clone, False)
    check_collectives(rank, size, torch.bfloat16, (700, 1001), torch.clone, True)


@on_ranks("2+1")
def test_uneven_pieces(rank, size):
    def piece(sender, receiver):
        return torch.full((sender * receiver + receiver, 2), 10.0 * sender + receiver)

    sent, wanted = [piece(rank, peer) for peer in range(size)], [piece(peer, rank) for peer in range(size)]
    taken = torch.empty_like(torch.cat(wanted))
    dist.all_to_all_single(taken, torch.cat(sent), list(map(len, wanted)), list(map(len, sent)))
    same(taken, torch.cat(wanted))
    dist.all_gather(listed := [torch.empty(peer) for peer in range(size)], torch.ones(rank) * rank)
    same(listed, [torch.ones(peer) * peer for peer in range(size)])
    dist.reduce_scatter(mine := torch.empty(rank), listed)
    same(mine, torch.ones(rank) * rank * size)


@on_ranks("2")
def test_unusual_tensors(rank, size):
    weight = torch.nn.Parameter(torch.full((3, 2), rank + 1.0).T)
    dist.all_reduce(weight, async_op=True).get_future().wait()
    same(weight.detach(), torch.full((2, 3), 3.0))
    with torch.inference_mode():
        frozen = torch.ones(4, 2)[:, 0]
        dist.all_reduce(frozen, async_op=True).get_future().wait()
    same(frozen, torch.full((4,), 2.0))
    dist.group.WORLD.broadcast(conjugate := torch.tensor([1 + 2j]).conj() if rank == 0 else torch.tensor([0j]), 0).wait()
    assert conjugate.item() == 1 - 2j
    dist.broadcast(tiny := torch.tensor([1.5 + rank]).to(torch.float8_e4m3fn), 0)
    assert tiny.float().item() == 1.5
    dist.all_reduce(scalar := torch.tensor(2.0))
    assert scalar.item() == 4
    sparse = torch.sparse_coo_tensor([[0, 2 + rank][: rank + 1]], torch.ones(rank + 1, 2), (5, 2), check_invariants=True)
    dist.all_reduce(sparse)
    same(sparse.to_dense()[:, 0], torch.tensor([2.0, 0, 0, 1, 0]))


@on_ranks("2")
def test_refusals_leave_the_group_working(rank, size):
    one = torch.ones(2)
    for error, text, call in [
        ((TypeError, NotImplementedError), "sparse_coo|SparseCPU", lambda: dist.broadcast(one.to_sparse(), 0)),
        (TypeError, "cannot reduce float8", lambda: dist.all_reduce(one.to(torch.float8_e5m2))),
        (TypeError, "cannot reduce bool with avg", lambda: dist.all_reduce(one.bool(), ReduceOp.AVG)),
        (TypeError, "int32 with PREMUL_SUM", lambda: dist.all_reduce(one.int(), dist._make_nccl_premul_sum(2.0))),
        (ValueError, "expanded", lambda: dist.all_reduce(torch.ones(1).expand(3))),
        (ValueError, "need 4 in all, not 5", lambda: dist.all_gather_single(torch.ones(5), one)),
        (ValueError, "must be alike", lambda: dist.all_gather_single(torch.ones(4).double(), one)),
        (ValueError, "must be alike", lambda: dist.group.WORLD.allgather([one, torch.ones(3).int()][:: 1 - 2 * rank], one)),
        (ValueError, "each of 2 ranks", lambda: dist.all_gather([one], one)),
        (ValueError, "cannot split 3 rows", lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3))),
        (ValueError, "no rank 7", lambda: dist.group.WORLD.broadcast(one, 7)),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.all_reduce(one)
    same(one, torch.full((2,), 2.0))


@on_ranks("2", "1+1")
def test_work_is_asynchronous(rank, size):
    tensors, gate = [torch.full((1000,), float(n)) for n in range(20)], torch.zeros(1)
    if rank == 1:
        dist.recv(gate, 0)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    futures = [work.get_future().then(lambda done: done.value()[0][0].item()) for work in works]
    if rank == 0:
        assert not works[0].is_completed() and not futures[0].done()
        dist.send(gate, 1)
    assert [future.wait() for future in futures] == [2 * n for n in range(20)]

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    same(dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait(), torch.tensor([4.0]))
    dist.all_gather(listed := [torch.zeros(1), torch.zeros(1)], torch.ones(1), async_op=True)
    dist.barrier()
    same(listed, [torch.ones(1)] * 2)


@on_ranks("1")
def test_a_work_is_let_go_once_it_has_been_waited_for(rank, size):
    for claim in "wait", "get_future":
        alive = weakref.ref(tensor := torch.ones(2))
        getattr(dist.all_reduce(tensor, async_op=True), claim)()
        del tensor
        dist.barrier()
        assert alive() is None


@on_ranks("2+1")
def test_messages(rank, size):
    if rank:
        dist.isend(torch.full((1 << 20,), float(rank)), 0, tag=5)  # dropped, with its tensor
        dist.send(torch.tensor([rank]), 0, tag=6)
    else:
        small, large = torch.zeros(1, dtype=torch.int64), torch.zeros(1 << 20)
        assert sorted((dist.recv(small, tag=6), small.item()) for _ in range(2)) == [(1, 1), (2, 2)]
        for peer in (2, 1):
            assert dist.irecv(large, peer, tag=5).get_future().wait()[0].eq(peer).all()
    dist.barrier()


@on_ranks("2+2")
def test_subgroups_run_side_by_side(rank, size):
    rows, columns = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])], [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    calls = [(rows[rank // 2], torch.tensor([1 << rank])), (columns[rank % 2], torch.tensor([1 << rank]))]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in calls[:: 1 if rank % 3 else -1]]:
        work.wait()
    assert [tensor.item() for _, tensor in calls] == [3 << rank // 2 * 2, 5 << rank % 2]
    dist.destroy_process_group(rows[rank // 2])
    dist.barrier()


@on_ranks("2", timeout=3)
def test_a_subgroup_may_wait_longer_than_the_world(rank, size):
    patient = dist.new_group(timeout=datetime.timedelta(minutes=1))
    time.sleep(3.5 * rank)
    dist.all_reduce(tensor := torch.ones(1), group=patient)
    assert tensor.item() == 2


@on_ranks("2+1")
def test_objects_coalescing_and_functional_forms(rank, size):
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * peer} for peer in range(size)]
    dist.broadcast_object_list(objects := [rank, None], 1)
    assert objects == [1, None]
    dist.scatter_object_list(objects := [None], ["a", "b", "c"], 0)
    assert objects == ["abc"[rank]]
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.int32)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert [tensor.tolist() for tensor in tensors] == [[3, 3], [3, 3, 3]]
    world, mine = dist.group.WORLD, torch.full((3,), float(rank))
    assert functional.all_reduce(mine, "sum", world).tolist() == [3, 3, 3]
    assert functional.all_gather_single(mine[:1], 0, world).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_single(mine, "sum", 0, world).tolist() == [3]
    assert functional.all_to_all_single(mine, None, None, world).tolist() == [0, 1, 2]
