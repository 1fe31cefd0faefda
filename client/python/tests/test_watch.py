"""Watched jobs that are healthy, or that recover."""

import contextlib
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import finish, needs_torch, on_ranks, own_daemons, ringd_run
from ringd._torch.lookup import handle_of
from test_stalls import MESH, await_culprits, hung_job
from test_stalls import ringd as ringd_command
from test_training import check_weights, loss_of, new_model, train
from watching import BEFORE, COMPLAINT, WATCH, use_every_call, watched

# Longer than it takes to compare a call, and to end a rank for it.
SETTLE_SECONDS = 3


@watched("3", "2+1", never_logs=COMPLAINT)
def test_a_program_keeps_torchs_own_group(rank, size):
    group = dist.group.WORLD
    assert type(group) is dist.ProcessGroup and type(group._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo
    assert type(dist.barrier(async_op=True)) is dist.Work
    assert not [name for name in os.environ if name.startswith(("TORCH_NCCL", "NCCL", "MASTER_")) or name.endswith(("RANK", "WORLD_SIZE"))]
    use_every_call(rank, size)
    check_weights(train(DDP(new_model(rank), bucket_cap_mb=0.01), [rank]), train(new_model(), range(size)))


@watched("3", "2+1", environment=BEFORE, never_logs=COMPLAINT)
def test_calls_can_be_compared_before_their_launch(rank, size):
    use_every_call(rank, size)
    check_weights(train(DDP(new_model(rank)), [rank]), train(new_model(), range(size)))


@watched("2+2", never_logs=COMPLAINT)
def test_subgroups_and_fsdp2(rank, size):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")), new_model()
    check_weights(train(fully_shard(model, mesh=mesh), [rank]), train(new_model(), range(size)))
    pair = dist.new_group([0, 3])
    if rank in (0, 3):
        dist.all_reduce(data := torch.ones(1), group=pair)
        handle = handle_of(pair)
        dist.destroy_process_group(pair)
        while not handle.closed:
            time.sleep(0.01)
        assert data == 2
    dist.barrier()


@watched("2", never_logs=COMPLAINT)
def test_ddp_joins_uneven_inputs(rank, size):
    model = DDP(new_model())
    with model.join():
        for step in range(2 + rank):
            loss_of(model, step, [rank]).backward()


@watched("2", never_logs=COMPLAINT)
def test_a_call_that_the_backend_refuses_on_one_rank_is_not_counted(rank, size):
    if rank == 0:
        with pytest.raises(RuntimeError) as caught:
            dist.group.WORLD.reduce([torch.ones(1), torch.ones(1)], dist.ReduceOptions())
        assert not isinstance(caught.value, ringd.Fault)
    dist.barrier()


@watched("2+1", never_logs=COMPLAINT)
def test_a_rank_may_leave_once_it_has_done_its_part(rank, size):
    """Rank 1 is gone before its gather has been compared, and long before rank 2 makes it."""
    time.sleep(SETTLE_SECONDS * (rank == 2))
    dist.gather(torch.ones(1), [torch.zeros(1) for _ in range(size)] if rank == 0 else None)
    if rank == 1:
        handle_of(dist.group.WORLD).close()
        os._exit(0)


@watched("1+1", never_logs=COMPLAINT, environment={"RINGD_DEAD_AFTER": "2s"})
def test_a_receive_may_stand_while_nothing_else_happens(rank, size):
    standing = dist.irecv(word := torch.zeros(1), 0) if rank == 1 else None
    time.sleep(SETTLE_SECONDS)
    dist.send(torch.ones(1), 1) if rank == 0 else standing.wait()
    assert rank == 0 or word == 1


@watched("2+1", logs=[r"timed out in barrier #1, waiting for rank 2 \(node1\)"], never_logs="level=ERROR")
def test_a_program_may_catch_a_timeout_and_go_on(rank, size):
    hasty = dist.new_group(timeout=timedelta(seconds=60))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), hasty)
    if rank < 2:
        with pytest.raises(RuntimeError):
            dist.barrier(hasty)
    time.sleep(1 + SETTLE_SECONDS)
    dist.barrier()
    time.sleep(SETTLE_SECONDS * (rank == 2))


def outlive_a_daemon(rank, how):
    dist.barrier()
    if rank == 1:
        os.kill(daemon := own_daemons()[0], how)
    try:
        for _ in range(60):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.1)
        time.sleep(SETTLE_SECONDS * rank)
        dist.barrier()
    finally:
        if rank == 1:
            with contextlib.suppress(ProcessLookupError):
                os.kill(daemon, signal.SIGKILL)


@watched("1+1", logs=["no longer watches this rank.*daemon on node1.* died"], never_logs="level=ERROR")
def test_a_job_outlives_a_daemon_that_dies(rank, size):
    outlive_a_daemon(rank, signal.SIGKILL)


@watched("1+1", logs=["no longer watches this rank.*node1, with rank 1, has been silent"], never_logs="level=ERROR")
def test_a_job_outlives_a_silent_node_that_its_backend_still_reaches(rank, size):
    outlive_a_daemon(rank, signal.SIGSTOP)


@watched("2", environment={"RINGD_BINARY": "/bin/false"}, logs=["runs unwatched"])
def test_a_job_runs_although_ringd_cannot_start(rank, size):
    dist.all_reduce(data := torch.ones(1), group=dist.new_group())
    assert data == 2


@watched("3", "2+1")
def test_a_scope_names_a_mismatch_before_the_launch(rank, size):
    odd = rank == 2
    for words, call in [
        ("all-reduce of 5 float32", lambda data: dist.all_reduce(data[: 4 + odd])),
        ("all-reduce of 6 int32", lambda data: dist.all_reduce(data.view(torch.int32) if odd else data)),
        (r"\(max\)", lambda data: dist.all_reduce(data, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, async_op=True)),
        ("called barrier", lambda data: dist.barrier() if odd else dist.broadcast(data, 0)),
        ("sent [13] float32", lambda data: dist.all_to_all_single(data, torch.zeros(6), [2, 2, 2], [1, 2, 3] if odd else [2, 2, 2])),
    ]:
        dist.barrier()
        with pytest.raises(ringd.Fault, match=words) as caught, ringd.scope():
            call(data := torch.full((6,), rank + 1.0))
        assert caught.value.cause == "mismatch" and 2 in caught.value.ranks and (data == rank + 1).all()
    use_every_call(rank, size)


@watched("2+1", never_logs=COMPLAINT)
def test_a_scope_goes_on_with_the_same_backend(rank, size):
    pair, model = dist.new_group([0, 2]), DDP(new_model(), bucket_cap_mb=0.01)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), ringd.scope():
            loss = loss_of(model, 0, [rank])
            1 / (rank != 1)
            loss.backward()
    with pytest.raises(ZeroDivisionError), ringd.scope():
        1 / (rank != 1)
        dist.recv(torch.ones(1), 1)
    assert dist.group.WORLD._get_backend(torch.device("cpu")) is backend
    check_weights(train(model, [rank]), train(new_model(), range(size)))
    if rank != 1:
        with pytest.raises(ZeroDivisionError), ringd.scope(pair):
            1 / rank
            dist.barrier(pair)
        dist.all_reduce(data := torch.ones(1), group=pair)
        assert data == 2
    use_every_call(rank, size)


@watched("2", backend="cpu:gloo,cuda:ringd")
def test_the_other_half_of_a_group_is_watched(rank, size):
    with pytest.raises(ringd.Fault, match="mismatch"), ringd.scope():
        dist.all_reduce(torch.ones(1 + rank))
    dist.all_reduce(data := torch.ones(1))
    assert data == 2


@on_ranks("2", backend="cpu:gloo,cuda:ringd", environment=WATCH | {"RINGD_WATCH": ""}, never_logs="watches|mismatch")
def test_nothing_is_watched_unasked(rank, size):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    assert "ringd-watch" not in [thread.name for thread in threading.enumerate()]


@needs_torch("2.8")
@pytest.mark.parametrize("when", ["before", "behind"])
def test_status_traces_a_stall_of_an_unchanged_script(when, tmp_path):
    (script := tmp_path / "mesh.py").write_text(MESH.replace('"ringd"', '"gloo"'))
    with hung_job(script, "-n", "4", "--nodes", "2", "--watch", "--watch-compare", when) as (name, _):
        job = await_culprits(name, [3])
        text = ringd_command("status", name)
    assert job["culprits"][0]["stack"].endswith('mesh.py", line 9, in load_batch') and "subgroup tp" in text, text
    assert "all-reduce #1 of 9 float32 (sum)" in text and "ringd watches gloo" in text


@needs_torch("2.8")
def test_a_trace_has_the_watched_calls(tmp_path):
    script = "import torch, torch.distributed as dist; dist.init_process_group('gloo'); dist.all_reduce(torch.ones(7))"
    script += "; dist.destroy_process_group()"
    done = finish(*ringd_run("-n", "2", "--watch", "--trace", tmp_path / "trace.json"), "-c", script)
    assert done.returncode == 0 and "all-reduce" in (tmp_path / "trace.json").read_text(), done.stderr


def test_an_elastic_job_cannot_be_watched():
    script = "import torch.distributed as dist; dist.init_process_group('gloo')"
    assert "RINGD_WATCH cannot go with RINGD_MIN_RANKS" in finish(*ringd_run("-n", "1", "--watch", "--min-ranks", "1"), "-c", script).stderr


def test_an_old_torch_runs_unwatched():
    script = """
import torch, torch.distributed as dist
torch.__version__ = min(torch.__version__, type(torch.__version__)("2.7.1"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
"""
    done = finish(sys.executable, "-c", script, RINGD_WATCH="1", GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, done.stderr.count("this job runs unwatched: ringd needs torch 2.8")) == (0, 1), done.stderr


@watched("2", never_logs=COMPLAINT)
def test_a_refusal_that_is_slow_on_one_rank_is_no_mismatch(rank, size):
    from ringd._torch.watch import hook, order, signatures

    def refuse():
        time.sleep(0.8 * rank)
        raise ValueError("refused")

    call = order.Call(signatures.Signature(0, 9, ringd._library.FLOAT32), dist.group.WORLD, torch.device("cpu"), False, -1)
    with pytest.raises(ValueError, match="refused"):
        hook.orders[id(dist.group.WORLD)]["cpu"].make(refuse, call)
    dist.barrier()
