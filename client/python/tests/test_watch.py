"""Gloo stands in NCCL's place, through the same code."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import finish, needs_torch, on_ranks, ringd_run
from test_stalls import MESH, await_culprits, hung_job
from test_stalls import ringd as ringd_command
from test_training import check_weights, loss_of, new_model, train

WATCH = {"RINGD_WATCH": "1", "RINGD_DEAD_AFTER": "2s"}
BEHIND = WATCH | {"RINGD_WATCH_COMPARE": "behind"}


def watched(*layouts, environment=WATCH, backend="gloo", **options):
    return lambda body: needs_torch("2.8")(on_ranks(*layouts, environment=environment, backend=backend, **options)(body))


def use_every_call(rank, size):
    def tensor(value=rank, count=2):
        return torch.full((count,), float(value))

    everyone, total = torch.arange(float(size)).repeat_interleave(2), sum(range(size))
    dist.all_reduce(data := tensor(), dist.ReduceOp.MAX)
    assert data[0] == size - 1
    assert dist.all_reduce(tensor(), async_op=True).get_future().wait()[0][0] == total
    assert functional.all_reduce(tensor(), "sum", dist.group.WORLD)[0] == total
    dist.broadcast(data := tensor(), 1)
    assert data[0] == 1
    dist.reduce(data := tensor(), 1)
    assert rank != 1 or data[0] == total
    dist.all_gather_single(data := tensor(0, 2 * size), tensor())
    assert data.equal(everyone)
    dist.reduce_scatter_single(data := tensor(), everyone.clone())
    assert data[0] == size * rank
    dist.gather(tensor(), pieces := [tensor() for _ in range(size)] if rank == 0 else None, 0)
    assert rank != 0 or torch.cat(pieces).equal(everyone)
    dist.scatter(data := tensor(-1), list(everyone.chunk(size)) if rank == 0 else None, 0)
    assert data[0] == rank
    dist.all_to_all_single(data := tensor(0, total), tensor(rank, rank * size), list(range(size)), [rank] * size)
    assert data.sum() == sum(peer * peer for peer in range(size))
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * peer for peer in range(size)]
    calls = [dist.P2POp(dist.isend, tensor(), (rank + 1) % size), dist.P2POp(dist.irecv, data := tensor(-1), (rank - 1) % size)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert data[0] == (rank - 1) % size
    if rank == 0:
        assert dist.recv(tensor(), tag=7) == 1
    elif rank == 1:
        dist.send(tensor(), 0, tag=7)
    dist.monitored_barrier()
    dist.barrier()


@watched("3", "2+1")
def test_a_program_keeps_its_backend(rank, size):
    assert dist.get_backend() == "gloo" and isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    use_every_call(rank, size)
    check_weights(train(DDP(new_model(rank), bucket_cap_mb=0.01), [rank]), train(new_model(), range(size)))


@watched("3", "2+1", environment=BEHIND)
def test_calls_can_be_compared_behind_their_launch(rank, size):
    use_every_call(rank, size)
    check_weights(train(DDP(new_model(rank)), [rank]), train(new_model(), range(size)))
    with pytest.raises(ringd.Fault, match=r"rank 2 \(node\d\) called broadcast of 1 float32 with root 2"):
        dist.broadcast(torch.ones(1), 2 if rank == 2 else 0)
        dist.barrier()


@watched("2+2")
def test_subgroups_and_fsdp2(rank, size):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")), new_model()
    check_weights(train(fully_shard(model, mesh=mesh), [rank]), train(new_model(), range(size)))
    pair = dist.new_group([0, 3])
    if rank in (0, 3):
        dist.all_reduce(data := torch.ones(1), group=pair)
        assert data == 2
        dist.destroy_process_group(pair)
    dist.barrier()


@watched("2")
def test_ddp_joins_uneven_inputs(rank, size):
    model = DDP(new_model())
    with model.join():
        for step in range(2 + rank):
            loss_of(model, step, [rank]).backward()


@watched("3", "2+1")
def test_a_mismatch_is_named_before_the_launch(rank, size):
    odd = rank == 2
    for words, call in [
        ("all-reduce of 5 float32", lambda data: dist.all_reduce(data[: 4 + odd])),
        ("all-reduce of 6 int32", lambda data: dist.all_reduce(data.view(torch.int32) if odd else data)),
        (r"\(max\)", lambda data: dist.all_reduce(data, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, async_op=True)),
        ("called barrier", lambda data: dist.barrier() if odd else dist.broadcast(data, 0)),
        ("sent [13] float32", lambda data: dist.all_to_all_single(data, torch.zeros(6), [2, 2, 2], [1, 2, 3] if odd else [2, 2, 2])),
    ]:
        with pytest.raises(ringd.Fault, match=words) as caught, ringd.scope():
            call(data := torch.full((6,), rank + 1.0))
        assert caught.value.cause == "mismatch" and 2 in caught.value.ranks and (data == rank + 1).all()
    use_every_call(rank, size)


@watched("2+1")
def test_a_scope_goes_on_with_new_communicators(rank, size):
    pair, model = dist.new_group([0, 2]), DDP(new_model(), bucket_cap_mb=0.01)
    for _ in range(2):
        before = dist.group.WORLD._get_backend(torch.device("cpu"))
        with pytest.raises(ZeroDivisionError), ringd.scope():
            loss = loss_of(model, 0, [rank])
            1 / (rank != 1)
            loss.backward()
        assert dist.group.WORLD._get_backend(torch.device("cpu")) is not before
    check_weights(train(model, [rank]), train(new_model(), range(size)))
    if rank != 1:
        dist.all_reduce(data := torch.ones(1), group=pair)
        assert data == 2
        with pytest.raises(ValueError, match="default group"):
            ringd.scope(pair)


def is_tcp(descriptor):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        return link.family != socket.AF_UNIX
    return False


def lose_a_rank(rank, how, call):
    """Rank 1 goes once the others have launched the call, if they do so before it is compared."""
    dist.barrier()
    if rank == 1:
        time.sleep(0.5)
        if how == signal.SIGSTOP:
            subprocess.Popen(["sh", "-c", f"sleep 8; kill -9 {os.getpid()}"])
        os.kill(os.getpid(), how)
    with pytest.raises(ringd.Fault, match="stopped for 2s" if how == signal.SIGSTOP else r"rank 1 \(node0\)") as caught:
        call()
        dist.barrier()
    assert (caught.value.cause, caught.value.ranks) == ("rank-lost", (1,))
    with pytest.raises(ringd.Fault, match="rank 1"):
        dist.barrier()


@watched("2+1", killed=[1])
def test_a_killed_rank_is_named_in_a_backward_pass(rank, size):
    model = DDP(new_model())
    lose_a_rank(rank, signal.SIGKILL, lambda: loss_of(model, 0, [rank]).backward())


@watched("2+1", killed=[1], environment=BEHIND)
def test_a_backend_that_waits_for_a_frozen_rank_is_aborted(rank, size):
    model = DDP(new_model())
    lose_a_rank(rank, signal.SIGSTOP, lambda: loss_of(model, 0, [rank]).backward())


@watched("2+1", killed=[1])
def test_a_receive_from_a_frozen_rank_is_aborted(rank, size):
    lose_a_rank(rank, signal.SIGSTOP, lambda: dist.recv(torch.ones(1), 1))


@watched("2+1", killed=[1])
def test_a_rank_that_freezes_after_the_comparison_is_named(rank, size):
    dist.barrier()
    if rank == 1:
        subprocess.Popen(["sh", "-c", f"sleep 8; kill -9 {os.getpid()}"])
        dist.group.WORLD._launch = lambda *_: os.kill(os.getpid(), signal.SIGSTOP) or time.sleep(60)
    with pytest.raises(ringd.Fault, match=r"rank 1 \(node0\) has been stopped for 2s"):
        dist.all_reduce(torch.ones(9))


@watched("2+1", killed=[1])
def test_a_rank_that_is_killed_after_the_comparison_is_named(rank, size):
    dist.barrier()
    if rank == 1:
        dist.group.WORLD._launch = lambda *_: time.sleep(0.3) or os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringd.Fault, match=r"^rank 1 \(node0\) was killed"):
        dist.all_reduce(torch.ones(9))


@watched("2+1", killed=[1])
def test_a_killed_rank_is_named_although_its_connections_stay_open(rank, size):
    """So they seem to NCCL."""
    dist.all_gather_object(pids := [0] * size, os.getpid())
    if rank == 1:
        links = [int(path.name) for path in Path("/proc/self/fd").iterdir() if is_tcp(int(path.name))]
        # The holder outlasts the others, unless they wait for it.
        subprocess.Popen(["tail", "-f", "/dev/null", f"--pid={pids[0]}"], pass_fds=links)
        dist.group.WORLD._launch = lambda *_: time.sleep(0.3) or os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringd.Fault, match=r"^rank 1 \(node0\) was killed"):
        dist.all_reduce(torch.ones(9))


@watched("2+1")
def test_a_fault_in_a_subgroup_reaches_the_ranks_outside_it(rank, size):
    pair = dist.new_group([0, 1])
    with pytest.raises(ringd.Fault, match="of the subgroup of ranks 0-1 mismatch") as caught:
        if rank < 2:
            dist.all_reduce(torch.ones(1 + rank), group=pair)
        dist.barrier()
    assert caught.value.cause == ("mismatch" if rank < 2 else "aborted")


@watched("2", environment={}, backend="cpu:gloo,cuda:ringd")
def test_the_other_half_of_a_group_is_watched_unasked(rank, size):
    with pytest.raises(ringd.Fault, match="mismatch"), ringd.scope():
        dist.all_reduce(torch.ones(1 + rank))
    dist.all_reduce(data := torch.ones(1))
    assert data == 2


@watched("2", environment={"RINGD_WATCH": "0"}, backend="cpu:gloo,cuda:ringd")
def test_watching_can_be_refused(rank, size):
    assert not hasattr(dist.group.WORLD, "_watcher")


@watched("2")
def test_a_batch_that_fails_leaves_later_calls_working(rank, size):
    group = dist.group.WORLD
    group._get_backend = lambda _: SimpleNamespace(supports_coalescing=True)
    group._start_coalescing = lambda _: None
    with pytest.raises(ValueError, match="rank"):
        call = dist.P2POp(dist.isend, torch.ones(1), 1 - rank)
        call.group_peer = 7
        dist.batch_isend_irecv([call])
    dist.all_reduce(data := torch.ones(1))
    assert data == 2


@watched("2")
def test_a_call_that_the_backend_refuses_is_no_fault(rank, size):
    with pytest.raises(RuntimeError) as caught:
        dist.group.WORLD.reduce([torch.ones(1), torch.ones(1)], dist.ReduceOptions())
    assert not isinstance(caught.value, ringd.Fault)
    dist.barrier()


STUCK = """
import os, sys, time, torch, torch.distributed as dist
from ringd._torch import watcher
dist.init_process_group("gloo")
if sys.argv[1] == "abort":
    watcher._time_out = lambda backend: time.sleep(1000)
if dist.get_rank() == 1:
    time.sleep(0.5)
    dist.group.WORLD._handle.abort("on purpose")
    time.sleep(3)
    os._exit(0)
work = dist.all_reduce(torch.ones(1), async_op=True)
work.wait() if sys.argv[1] == "abort" else time.sleep(2)
"""


@needs_torch("2.8")
@pytest.mark.parametrize(("how", "why"), [("abort", "has not aborted within 10 s"), ("unheard", "the program has not heard of it")])
def test_the_process_ends_with_the_fault_if_nothing_else_can(how, why, tmp_path):
    (script := tmp_path / "stuck.py").write_text(STUCK)
    done = finish(*ringd_run("-n", "2", "--watch", "--watch-compare", "behind"), script, how, limit=60)
    assert done.returncode == 1 and f"{why}, so this process ends. The fault was: rank 1" in done.stderr, done.stderr


@needs_torch("2.8")
@pytest.mark.parametrize("when", ["before", "behind"])
def test_status_traces_a_stall_of_an_unchanged_script(when, tmp_path):
    (script := tmp_path / "mesh.py").write_text(MESH.replace('"ringd"', '"gloo"'))
    with hung_job(script, "-n", "4", "--nodes", "2", "--watch", "--watch-compare", when) as (name, _):
        job = await_culprits(name, [3])
        text = ringd_command("status", name)
    assert job["culprits"][0]["stack"].endswith('mesh.py", line 9, in load_batch') and "subgroup tp" in text, text
    assert "all-reduce #1 of 9 float32 (sum)" in text


@needs_torch("2.8")
def test_a_trace_has_the_watched_calls(tmp_path):
    script = "import torch, torch.distributed as dist; dist.init_process_group('gloo'); dist.all_reduce(torch.ones(7))"
    done = finish(*ringd_run("-n", "2", "--watch", "--trace", tmp_path / "trace.json"), "-c", script)
    assert done.returncode == 0 and "all-reduce" in (tmp_path / "trace.json").read_text(), done.stderr


def test_an_elastic_job_cannot_be_watched():
    script = "import torch.distributed as dist; dist.init_process_group('gloo')"
    assert "RINGD_WATCH cannot go with RINGD_MIN_RANKS" in finish(*ringd_run("-n", "1", "--watch", "--min-ranks", "1"), "-c", script).stderr


@needs_torch("2.8")
def test_an_unchanged_script_is_watched_under_srun(cluster):
    (script := cluster.folder() / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "try:\n"
        "    dist.all_reduce(torch.ones(1 + dist.get_rank() // 2))\n"
        "except RuntimeError as fault:\n"
        "    print(fault)\n"
    )
    own_meeting = "MASTER_ADDR=node01 MASTER_PORT=29517 RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec $0 $1"
    output = cluster.on("head", "env", "RINGD_WATCH=1", "srun", "-N3", "sh", "-c", own_meeting, sys.executable, script)
    assert len(re.findall(r"(?m)^all-reduce #\d+ mismatch: rank 2 \(node03\)", output)) == 3, output
