"""Healthy programs of kinds that users have reported. The frameworks' own cases are in test_frameworks.py."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

from difference.forked import in_all_modes

SHORT, LONG = timedelta(seconds=0.3), timedelta(seconds=60)


def total_of(value, group=None):
    dist.all_reduce(total := torch.tensor([value]), group=group)
    return total.item()


@in_all_modes("2")
def test_a_helper_picks_its_device_from_the_backends_name(rank, size):
    for group in dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo"):
        print(dist.get_backend(group), dist.get_backend_config(group), group.name(), group._get_backend_name())
        print(dist.distributed_c10d._get_object_coll_device(group), total_of(rank + 1, group))


@in_all_modes("2", backend=None)
def test_a_program_that_names_no_backend(rank, size):
    print(dist.get_backend(), dist.get_backend_config(), total_of(rank + 1))


@in_all_modes("1+1")
def test_a_monitored_barrier_with_the_groups_own_timeout(rank, size):
    # Lightning does this round prepare_data.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=10000))
    group.monitored_barrier()
    dist.monitored_barrier(group)
    dist.monitored_barrier(wait_all_ranks=True)
    dist.destroy_process_group(group)
    print(total_of(rank))


@in_all_modes("2", "1+1")
def test_a_receive_stays_posted_for_longer_than_the_timeout(rank, size):
    control, word = dist.new_group(), torch.zeros(1)
    if rank == 1:
        dist.set_timeout(SHORT, control)
        pending = dist.irecv(word, 0, control, tag=5)
    for _ in range(10):
        print(total_of(1))
        time.sleep(SHORT.total_seconds() / 3)
    if rank == 0:
        dist.send(word + 9, 1, control, tag=5)
    else:
        pending.wait(LONG)
    print(word, total_of(1))


@in_all_modes("2", "2+1")
def test_a_wait_expires_and_the_program_waits_again(rank, size):
    total = torch.tensor([rank + 1])
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(total, async_op=True)
    if rank == 0:
        for _ in range(2):
            with pytest.raises(RuntimeError):
                work.wait(timedelta(milliseconds=50))
        print(work.is_completed())
        dist.send(torch.zeros(1), 1)
    print(work.wait(), total, total_of(rank))


@in_all_modes("1+1")
def test_a_group_waits_for_longer_than_the_default_group_would(rank, size):
    patient = dist.new_group(timeout=timedelta(days=30))
    dist.barrier()
    dist.set_timeout(SHORT)
    time.sleep(rank * 3 * SHORT.total_seconds())
    print(total_of(rank, patient))


@in_all_modes("2", "2+1")
def test_calls_on_two_groups_start_in_opposite_orders(rank, size):
    calls = [(torch.tensor([rank + 1]), dist.new_group()), (torch.full((3,), rank + 0.5), dist.new_group())]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls[:: -1 if rank else 1]]
    print([work.wait() for work in works], [tensor for tensor, _ in calls])


@in_all_modes("2", "1+1")
def test_a_send_is_needed_before_an_all_reduce_that_has_started(rank, size):
    for convert in torch.clone, torch.Tensor.to_sparse:
        if rank == 0:
            work = dist.all_reduce(total := convert(torch.ones(2)), async_op=True)
            dist.send(torch.full((2,), 7.0), 1)
            work.wait()
        else:
            dist.recv(received := torch.zeros(2), 0)
            dist.all_reduce(total := convert(received))
        print(total.to_dense())


@in_all_modes("2+1")
def test_splits_that_are_not_lists_of_ints(rank, size):
    rows = torch.arange(size * size).view(size, size) % 4
    for convert in list, np.array, lambda row: tuple(row.numpy()):
        output = torch.zeros(int(rows[:, rank].sum()))
        dist.all_to_all_single(output, torch.arange(float(rows[rank].sum())) + 10 * rank, convert(rows[:, rank]), convert(rows[rank]))
        print(output)


@in_all_modes("2")
def test_a_reduction_is_refused_and_the_program_goes_on(rank, size):
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
    print(total_of(rank))


@in_all_modes("2")
def test_calls_are_refused_while_another_thread_sends(rank, size):
    def refuse():
        for _ in range(200):
            with pytest.raises((RuntimeError, ValueError)):
                dist.all_gather_single(torch.ones(37), torch.ones(2))

    with ThreadPoolExecutor() as pool:
        refusing = pool.submit(refuse)
        for length in range(1, 200):
            dist.recv(torch.ones(length), 0) if rank else dist.send(torch.ones(length), 1)
        refusing.result()
    print(total_of(rank))


@in_all_modes("2")
def test_a_receive_is_longer_than_its_send(rank, size):
    buffer = torch.arange(6) * (rank + 1)
    print(dist.recv(buffer) if rank else dist.send(buffer[:4], 1), buffer)


@in_all_modes("2", "1+1")
def test_two_threads_are_in_two_calls(rank, size):
    first, second = dist.new_group(), dist.new_group()
    with ThreadPoolExecutor() as pool:
        for step in range(20):
            if rank == 0:
                print(list(pool.map(total_of, (step, 0.5), (first, second))))
            else:
                # So one of rank 0's calls ends while the other goes on.
                print(total_of(0.5, second), total_of(step, first))


@in_all_modes("2", backend="cpu:gloo,cuda:gloo")
def test_a_thread_saves_beside_training(rank, size):
    saving, state = dist.new_group(), {"weights": torch.zeros(1000)}
    for step in range(3):
        saved = checkpoint.async_save(state, checkpoint_id=f"step{step}", process_group=saving)
        for _ in range(20):
            dist.all_reduce(gradient := torch.full((1000,), rank + 1.0))
            state["weights"] += gradient
        saved.result()
    checkpoint.load(state, checkpoint_id="step2")
    print(state["weights"].unique())


@in_all_modes("3", "1+2")
def test_the_rank_that_has_the_store_leaves_first(rank, size):
    others = dist.new_group(range(1, size))
    print(total_of(rank))
    for _ in range(5 if rank else 0):
        time.sleep(0.2)
        print(total_of(rank, others))


@in_all_modes("2+1", code=3)
def test_a_rank_that_has_done_its_part_exits_with_a_code_of_its_own(rank, size):
    others = dist.new_group(range(size - 1))
    print(total_of(rank))
    if rank == size - 1:
        sys.exit(3)
    for _ in range(5):
        time.sleep(0.2)
        print(total_of(rank, others))


@in_all_modes("2")
def test_a_rank_gives_several_tensors_to_one_call(rank, size):
    tensors = [torch.tensor([[rank + 1, 7], [2, 5 - rank]]), torch.full((2, 2), 3 * rank + 2)]
    for op in dist.ReduceOp.SUM, dist.ReduceOp.MIN:
        dist.group.WORLD.allreduce(copies := [tensor.clone() for tensor in tensors], op).wait()
        print(copies)
    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    dist.group.WORLD.broadcast(tensors, options).wait()
    dist.broadcast(torch.empty(0, dtype=torch.int64 if rank else torch.float32), 0)
    print(tensors)


@in_all_modes("2")
def test_a_rank_has_no_children_but_its_own(rank, size):
    print(total_of(rank))
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
