import datetime
import os
import pickle
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import on_ranks, ringd_run, run
from test_training import loss_of, new_model


def interrupt_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


@on_ranks("2+1")
def test_mismatch_names_the_rank_and_writes_nothing(rank, size):
    tensor = torch.ones(6 if rank == 2 else 3)
    with pytest.raises(ringd.Fault, match="6 float32") as caught:
        dist.all_reduce(tensor)
    fault = pickle.loads(pickle.dumps(caught.value))
    assert (fault.cause, fault.rank, fault.host) == ("mismatch", 2, "node1")
    assert tensor.eq(1).all()
    work = dist.barrier(async_op=True)
    with pytest.raises(ringd.Fault):
        work.wait()
    assert not work.is_success() and isinstance(work.exception(), ringd.Fault)
    with pytest.raises(RuntimeError, match="mismatch"):
        work.get_future().wait()


@on_ranks("3", "2+1", killed=[1])
def test_backward_raises_when_a_rank_dies(rank, size):
    model = DDP(new_model())
    loss = loss_of(model, 0, [rank])
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringd.Fault, match=r"rank 1 \(node0\)") as caught:
        loss.backward()
    assert (caught.value.cause, caught.value.ranks, caught.value.host) == ("rank-lost", (1,), "node0")


@on_ranks("2")
def test_timeouts(rank, size):
    brief = datetime.timedelta(milliseconds=200)
    for group, error, call in [
        (dist.new_group(timeout=brief), ringd.Fault, lambda group: dist.barrier(group)),
        (dist.new_group(), ringd.Fault, lambda group: dist.barrier(group, timeout=brief)),
        (dist.new_group(), dist.DistBackendError, lambda group: dist.barrier(group, async_op=True).wait(brief)),
    ]:
        if rank == 0:
            with pytest.raises(error, match="timed out"):
                call(group)
        dist.barrier()


@on_ranks("2")
def test_ctrl_c_cancels_a_blocking_call(rank, size):
    side = dist.new_group()
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            dist.all_reduce(torch.ones(1))
    dist.barrier(side)
    with pytest.raises(ringd.Fault, match="canceled") as caught:
        # Rank 0 had posted its part, so rank 1 may finish the canceled call before it hears of the fault.
        for _ in range(2):
            dist.all_reduce(total := torch.ones(1))
            assert (rank, total.item()) == (1, 2)
    assert caught.value.rank == 0


@on_ranks("2")
def test_ctrl_c_ends_backward(rank, size):
    side, model = dist.new_group(), DDP(new_model())
    if rank == 0:
        loss = loss_of(model, 0, [rank])
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            loss.backward()
    dist.barrier(side)


class Prying(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(ringd.ForkError, match="forked"):
            dist.barrier()
        return index


@on_ranks("2")
def test_forked_loader_workers(rank, size):
    pending = dist.irecv(torch.zeros(1), 1 - rank)
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(Prying(), num_workers=2, multiprocessing_context="fork"):
            index = batch.item()
            dist.all_reduce(batch)
            assert batch.item() == 2 * index
    dist.send(torch.ones(1), 1 - rank)
    assert pending.result()[0].item() == 1


def test_exit_with_work_in_flight_and_a_forked_child():
    program = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("ringd")
lonely = dist.new_group()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1 << 20), group=lonely, async_op=True).get_future().then(lambda done: done.wait())
    dist.irecv(torch.ones(1), 1).get_future()
if (child := os.fork()) == 0:
    dist.destroy_process_group()
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
dist.all_reduce(total := torch.ones(1))
os.write(1, b"%d" % total.item())
"""
    assert run(*ringd_run("-n", "2"), "-c", program) == "22"
