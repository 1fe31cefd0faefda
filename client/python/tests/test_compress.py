import contextlib
import functools
import gc
import os
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.flop_counter import FlopCounterMode

import ringd
from ranks import on_ranks

INT8 = {"RINGD_COMPRESS": "int8", "RINGD_REPLACE_BACKEND": "1"}


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


def loss_of(model, rank):
    return model(torch.randn(16, 64, generator=torch.Generator().manual_seed(rank))).square().mean()


def flat(tensors):
    return torch.cat([(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().flatten() for tensor in tensors])


def gradient(model, *ranks):
    model.zero_grad()
    (sum(loss_of(model, rank) for rank in ranks) / len(ranks)).backward()
    return flat(parameter.grad for parameter in model.parameters())


def error(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def is_rounded(got, want):
    assert error(got, want) < 0.02
    return error(got, want) > 1e-4


@on_ranks("1+1", "2+1", backend="gloo", environment=INT8, never_logs="compress")
def test_ddps_buckets_are_rounded_and_carry_their_errors(rank, size):
    exact = gradient(new_model(), *range(size))
    ways = [({}, None), ({"gradient_as_bucket_view": True}, None), ({"find_unused_parameters": True}, None), ({"static_graph": True}, None)]
    for options, hook in [*ways, ({}, default_hooks.allreduce_hook), ({}, ringd.shared_memory_hook)]:
        model = DDP(new_model(), **options)
        if hook:
            model.register_comm_hook(None, hook)
        steps = []
        for _ in range(12):
            steps.append(gradient(model, rank))
            gc.collect()
        assert all(is_rounded(step, exact) for step in steps), (options, hook)
        assert error(torch.stack(steps[3:]).mean(0), exact) < error(steps[0], exact) / 4, (options, hook)
        dist.all_gather_single(everyone := torch.empty(size * len(exact)), steps[-1])
        assert (everyone.view(size, -1) == steps[-1]).all()


@on_ranks("1+1", backend="gloo", environment=INT8)
def test_a_rank_that_has_joined_rounds_like_the_others(rank, size):
    model = DDP(new_model())
    with model.join():
        for _ in range(1 + 2 * rank):
            last = gradient(model, rank)
    assert rank == 0 or is_rounded(last, gradient(new_model(), rank) / size)


@on_ranks("1+1", backend="gloo", environment=INT8)
def test_a_mode_on_one_rank_changes_nothing(rank, size):
    hooked = DDP(new_model())
    hooked.register_comm_hook(None, default_hooks.allreduce_hook)
    for model in DDP(new_model()), hooked, fully_shard(new_model(), mesh=init_device_mesh("cpu", (size,))):
        with contextlib.ExitStack() as modes:
            for mode in [FlopCounterMode(display=False), FlopCounterMode(display=False), torch.device("cpu")] * rank:
                modes.enter_context(mode)
            loss_of(model, rank).backward()
        assert is_rounded(flat(parameter.grad for parameter in model.parameters()), gradient(new_model(), *range(size)))


@on_ranks("1+1", backend="gloo", environment=INT8 | {"RINGD_COMPRESS": "bf16"})
def test_fsdp2s_gradients_are_rounded_and_its_weights_are_not(rank, size):
    model = fully_shard(new_model(), mesh=init_device_mesh("cpu", (size,)))
    assert loss_of(model, rank) == loss_of(new_model(), rank)
    assert is_rounded(gradient(model, rank), gradient(new_model(), *range(size)))


@on_ranks("1+1", backend="gloo", environment=INT8 | {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0"})
def test_deepspeeds_gradients_are_rounded(rank, size):
    import deepspeed

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    exact = gradient(new_model(), *range(size))
    for zero in [{"stage": 0}, {"stage": 1}, {"stage": 2}, {"stage": 2, "use_multi_rank_bucket_allreduce": False}, {"stage": 3}]:
        model = new_model()
        config = {"train_micro_batch_size_per_gpu": 16, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)[0]
        engine.backward(loss_of(engine, rank))
        engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert is_rounded(flat(new_model().parameters()) - flat(model.parameters()), exact), zero


@on_ranks("1+1", backend="gloo", environment=INT8)
def test_no_other_sum_is_rounded_even_in_a_backward_pass(rank, size):
    numbers, sums = torch.linspace(0, 1, 50_000), []

    def add(*_):
        sums.append(numbers.clone())
        dist.all_reduce(sums[-1])
        dist.reduce_scatter_single(piece := torch.empty(len(numbers)), numbers.repeat(size))
        sums.append(piece)

    def add_last(_):
        sums.append(numbers.clone())
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(dist.all_reduce, sums[-1]))

    model = DDP(new_model())
    model.module[0].weight.register_post_accumulate_grad_hook(add)
    model.module[2].register_full_backward_hook(add)
    model.module[0].bias.register_hook(add_last)
    add()
    gradient(model, rank)
    assert len(sums) == 7 and all(torch.equal(total, size * numbers) for total in sums)


@on_ranks("1+1", backend="gloo", environment=INT8)
def test_a_grad_scaler_skips_the_step_that_overflows(rank, size):
    model, scaler = DDP(new_model()), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        before = flat(model.parameters())
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank) * (1e38 if (step, rank) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, flat(model.parameters())) == (step == 1)
    assert scaler.get_scale() == 512 and flat(model.parameters()).isfinite().all()


@on_ranks("1+1")
def test_ranks_with_different_settings_get_a_mismatch(rank, size):
    os.environ["RINGD_COMPRESS"] = ("bf16", "none")[rank]
    with pytest.raises(ringd.Fault, match=re.compile("mismatch.*with --compress bf16", re.DOTALL)):
        gradient(DDP(new_model(), process_group=dist.new_group()), rank)


@on_ranks("1+1", backend="gloo", environment={"RINGD_COMPRESS": "bf16"}, logs=["--compress does nothing.*needs --replace-backend"])
def test_a_job_that_ringd_does_not_carry_is_told_so(rank, size):
    assert not is_rounded(gradient(DDP(new_model()), rank), gradient(new_model(), *range(size)))


@on_ranks("1+1", backend=None)
def test_numpy_asks_on_each_call(comm):
    inputs = [np.random.default_rng(rank).standard_normal((2, 5000), np.float32) for rank in range(comm.size)]
    own, exact = inputs[comm.rank], sum(inputs)
    for form in "bf16", "int8":
        assert is_rounded(comm.all_reduce(own.copy(), compress=form), exact)
        assert is_rounded(comm.reduce_scatter(own, compress=form), exact[comm.rank])
        comm.start_all_reduce(copied := own.copy(), "avg", compress=form).wait()
        assert is_rounded(copied, exact / comm.size)
    assert not is_rounded(comm.all_reduce(own.copy()), exact)

    # A new array starts afresh, wherever it lies. One that comes again carries its error, also through a new view.
    fresh = [comm.all_reduce(own.copy(), out=np.empty_like(own), compress="int8") for _ in range(3)]
    assert (fresh[0] == fresh[1]).all() and (fresh[0] == fresh[2]).all()
    kept = own.copy()
    again = [comm.all_reduce(kept[:], out=np.empty_like(own), compress="int8") for _ in range(10)]
    assert error(np.mean(again[1:], 0), exact) < error(fresh[0], exact) / 4

    with pytest.raises(ValueError, match="compress takes 'bf16' or 'int8', not 'fp8'"):
        comm.all_reduce(own, compress="fp8")
    with pytest.raises(ValueError, match="only a sum or an average of float32"):
        comm.all_reduce(own.astype(np.float64), compress="bf16")
