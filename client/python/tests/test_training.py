import contextlib
import copy
import os
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import needs_torch, on_ranks


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def loss_of(model, step, ranks):
    rows = torch.cat([torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank)) for rank in ranks])
    return (model(rows) - rows.sum(1, keepdim=True)).square().mean()


def train(model, ranks, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, step, ranks).backward()
        optimizer.step()
    return model


def weights(model):
    return torch.cat([(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().flatten() for p in model.parameters()])


def check_weights(model, reference, **tolerance):
    mine = weights(model)
    torch.testing.assert_close(mine, weights(reference), **tolerance)
    dist.all_gather_single(everyone := mine.new_empty(dist.get_world_size() * len(mine)), mine)
    assert (everyone.view(-1, len(mine)) == mine).all()


@on_ranks("2", "2+1")
def test_ddp_matches_one_process(rank, size):
    reference = train(new_model(), range(size))
    for options in [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, {"static_graph": True}]:
        check_weights(train(DDP(new_model(rank), bucket_cap_mb=0.001, **options), [rank]), reference)
    model = DDP(new_model())
    check_weights(train(model, [rank], ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)), reference)


@on_ranks("2")
def test_ddp_reduces_while_backward_runs(rank, size):
    model, reduced, overlapped = DDP(new_model(), bucket_cap_mb=0.001), threading.Event(), []

    def hook(_, bucket):
        future = default_hooks.allreduce_hook(None, bucket)
        future.add_done_callback(lambda _: reduced.set())
        return future

    model.register_comm_hook(None, hook)
    train(model, [rank])
    reduced.clear()
    # Backward stands still at the first layer until a later layer's bucket has come back.
    model.module[0].weight.register_hook(lambda _: overlapped.append(reduced.wait(30)))
    loss_of(model, 0, [rank]).backward()
    assert overlapped == [True]


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:" in line
    raise AssertionError("the tensor is not mapped")


@needs_torch("2.13")
@on_ranks("2", "2+1")
def test_shared_memory_hook(rank, size):
    reference = train(new_model(), range(size))
    for as_view in (False, True):
        model = DDP(new_model(), bucket_cap_mb=0.001, gradient_as_bucket_view=as_view)
        model.register_comm_hook(None, ringd.shared_memory_hook)
        check_weights(train(model, [rank]), reference)
        assert [is_shared(p.grad) for p in model.parameters()] == [as_view] * 6


@on_ranks("2")
def test_torchs_own_hooks(rank, size):
    reference = train(new_model(), range(size))
    low_rank = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=8, start_powerSGD_iter=2)
    for state, hook in [(None, default_hooks.bf16_compress_hook), (low_rank, powerSGD_hook.powerSGD_hook)]:
        model = DDP(new_model())
        model.register_comm_hook(state, hook)
        check_weights(train(model, [rank]), reference, atol=1e-3, rtol=0)


@on_ranks("1+1")
def test_no_sync_and_join(rank, size):
    model, reference = DDP(new_model()), new_model()
    for step in range(3):
        with model.no_sync() if step < 2 else contextlib.nullcontext():
            loss_of(model, step, [rank]).backward()
        loss_of(reference, step, range(size)).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])

    def descend(model, steps):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, ranks in enumerate(steps):
            optimizer.zero_grad()
            loss_of(model, step, ranks).backward()
            optimizer.step()

    with model.join(divide_by_initial_world_size=False):
        descend(model, [[rank]] * (2 + 2 * rank))
    descend(reference, [[0, 1], [0, 1], [1], [1]])
    check_weights(model, reference)


@on_ranks("2")
def test_ddp_with_sparse_gradients(rank, size):
    reference = nn.Embedding.from_pretrained(torch.ones(6, 2), freeze=False, sparse=True)
    model = DDP(copy.deepcopy(reference))
    model(torch.tensor([0, rank + 1])).mean().backward()
    reference(torch.tensor([0, 1, 0, 2])).mean().backward()
    torch.testing.assert_close(model.module.weight.grad.to_dense(), reference.weight.grad.to_dense())


@needs_torch("2.11")  # the oldest has no FSDP2 on CPUs
@on_ranks("2", "2+2")
def test_fsdp2_and_checkpoints(rank, size):
    mesh = init_device_mesh("cpu", (2,)) if size == 2 else init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def sharded(seed):
        model = new_model(seed)
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        return model

    model, reference = train(sharded(0), [rank]), train(new_model(), range(size))
    check_weights(model, reference)
    folder = Path(os.environ["SCRATCH"])
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        restored = sharded(1)
        checkpoint.load(restored.state_dict(), checkpoint_id=folder / name)
        check_weights(restored, reference)
