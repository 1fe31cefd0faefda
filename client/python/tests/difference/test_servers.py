"""A server that is no rank of the job, and has none of ringd's variables, joins rank 0 through a store of its own."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from difference.forked import ranks_in, require_mode, run_forked
from difference.harness import REPLACED, WATCHED, require_same
from ranks import free_port

TIMEOUT = timedelta(seconds=60)


def exchange(rank, group):
    weights = torch.arange(4.0) * (1 - rank)
    dist.broadcast(weights, group_src=0, group=group)
    dist.all_reduce(weights, group=group)
    print(dist.get_backend(group), weights)
    dist.destroy_process_group(group)


def join_as_default_group(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2, timeout=TIMEOUT)
    exchange(rank, None)


def join_as_side_group(rank, port):
    """This is how trainers send their weights to an inference server, as OpenRLHF does to vLLM."""
    store, *_ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", rank, 2, timeout=TIMEOUT))
    store = dist.PrefixStore("weights", store)
    group, _ = distributed_c10d._new_process_group_helper(2, rank, [], dist.Backend("gloo"), store, group_name="weights", timeout=TIMEOUT)
    distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    exchange(rank, group)


def trainer(rank, size, moment, port):
    if (rank, moment) == (0, "before"):
        join_as_default_group(0, port)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    require_mode(dist.group.WORLD)
    if (rank, moment) == (0, "beside"):
        join_as_side_group(0, port)
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    print(total)
    dist.destroy_process_group()
    if (rank, moment) == (0, "after"):
        join_as_default_group(0, port)


def server(moment, port):
    if moment == "beside":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        join_as_side_group(1, port)
        dist.destroy_process_group()
    else:
        join_as_default_group(1, port)


# With two ranks, the group with the server has the size of the job, and rank 0 has its usual place in it.
@pytest.mark.parametrize("layout", ["2", "2+1"])
@pytest.mark.parametrize("moment", ["before", "beside", "after"])
def test_a_server_is_left_alone(moment, layout):
    def run(mode):
        port = free_port()
        return run_forked([*ranks_in(mode, layout, trainer, moment, port), (server, (moment, port), {})])

    require_same(run)


def rank_with_a_bad_interface(rank, size):
    if rank == 1:
        os.environ["RINGD_INTERFACE"] = "absent0"
    os.environ["RINGD_START_TIMEOUT"] = "12s"
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    dist.all_reduce(total := torch.ones(1))
    print(total)
    dist.destroy_process_group()


@pytest.mark.long
@pytest.mark.parametrize("mode", [REPLACED, WATCHED], ids=lambda mode: mode.name)
def test_ringd_cannot_start_on_one_node(mode):
    outcome = run_forked(ranks_in(mode, "1+1", rank_with_a_bad_interface))
    assert outcome.codes == [0, 0] and "absent0" in outcome.log, outcome.log
