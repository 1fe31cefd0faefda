"""The parts of watching that only a GPU's backend takes. Gloo carries the calls, and the order is told that they are NCCL's."""

import ctypes
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ringd
from watching import COMPLAINT, watched

GPU = torch.device("cuda", 0)


class Event:
    """Stands in for one that CUDA records behind a blocking call."""

    has_passed = True

    def record(self, stream):
        pass

    def query(self):
        return Event.has_passed


def pretend_nccl():
    """Returns the switch that says whether a graph is being captured."""
    from ringd._torch.carry import cuda
    from ringd._torch.watch import hook

    order, capturing = hook.orders[id(dist.group.WORLD)]["cpu"], mock.Mock(return_value=False)
    order.backend, make = "nccl", order.make
    order.make = lambda launch, call: make(launch, call._replace(device=GPU))
    torch.cuda.Event, torch.cuda.current_stream, torch.cuda.is_current_stream_capturing = Event, mock.Mock(), capturing
    cuda.spare_captures, cuda.selected = mock.Mock(), mock.MagicMock()
    return capturing


def replay(data):
    """Goes past the dispatcher, as a graph does."""
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([data]).wait()


@watched("1+1", never_logs=COMPLAINT)
def test_one_rank_may_replay_a_graph_while_another_makes_the_calls(rank, size):
    capturing = pretend_nccl()
    dist.all_reduce(torch.ones(1))
    capturing.return_value = rank == 0
    dist.all_reduce(torch.ones(2))
    capturing.return_value = False
    for _ in range(35):
        dist.all_reduce(torch.ones(2)) if rank else replay(torch.ones(2))
        time.sleep(0.1)
    dist.all_reduce(data := torch.ones(3))
    assert data[0] == 2


@watched("2", killed=[1], codes=[1], logs=["not ended by itself.*rank 1 .* was killed"])
def test_a_rank_that_replays_graphs_is_ended_after_a_crash(rank, size):
    pretend_nccl().return_value = True
    dist.all_reduce(torch.ones(2))
    os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(1000)


@watched("2", killed=[1], codes=[1], logs=["backend holds it up.*rank 1 .* was killed"])
def test_a_rank_whose_stream_is_blocked_is_ended_although_it_holds_the_gil(rank, size):
    pretend_nccl()
    Event.has_passed = False
    dist.all_reduce(torch.ones(2))
    os.kill(os.getpid(), signal.SIGKILL) if rank else ctypes.PyDLL(None).sleep(1000)


@watched("2", killed=[1], never_logs=COMPLAINT)
def test_a_rank_whose_last_call_has_ended_outlives_a_crash(rank, size):
    pretend_nccl()
    dist.all_reduce(torch.ones(2))
    os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(5)


@watched("2", never_logs=COMPLAINT)
def test_rocm_is_asked_nothing(rank, size):
    pretend_nccl()
    torch.version.hip, torch.cuda.Event = "7.0", None
    dist.all_reduce(torch.ones(2))


@watched("2", never_logs=COMPLAINT)
def test_one_rank_may_estimate_the_time_of_a_call(rank, size):
    if rank == 0:
        with dist._time_estimator(mock.Mock(), GPU):
            dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
    else:
        replay(torch.ones(2))
    dist.all_reduce(torch.ones(3))


@watched("2", codes=[0, 1], logs=["a scope failed"])
def test_a_fault_in_a_batch_leaves_no_later_call_undone_in_silence(rank, size):
    with pytest.raises(ringd.Fault), ringd.scope(), dist._coalescing_manager():
        dist.broadcast(torch.ones(1 + rank), 0)
    with pytest.raises(ringd.Fault, match="aborted"):
        dist.all_reduce(torch.ones(1))
