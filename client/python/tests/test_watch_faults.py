"""Watched jobs that are lost: each is named, and ends."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringd
from ranks import needs_torch
from test_training import loss_of, new_model
from watching import BEFORE, watched

# Gloo aborts a rank that gets more data than it has asked for.
FAILED = (1, -signal.SIGABRT)
STUCK = "ringd ends this rank with code 1, since its backend holds it up"
LINGERS = "ringd ends this rank with code 1, since it has not ended by itself"


def ignore_errors():
    """A job must fail for a mismatch, even if its program sees no error, or ignores it."""
    return contextlib.suppress(RuntimeError)


def await_fault(group=None):
    """Makes calls that never hold the program up, until one raises."""
    while True:
        try:
            dist.barrier(group, async_op=True)
        except ringd.Fault as fault:
            return fault
        time.sleep(0.1)


def sleep_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)


@watched(
    "3", "2+1", codes=FAILED, logs=[r"mismatch: rank 2 \(node\d\) called all-reduce of 400 float32.*called from \S*test_watch_faults.py"]
)
def test_a_mismatch_is_named_although_gloo_aborts(rank, size):
    with ignore_errors():
        dist.all_reduce(torch.ones(400 if rank == 2 else 4))


@watched("2+1", codes=[1], logs=[r"rank 2 \(node1\) called all-reduce of 4 float32 \(max\)", "its results may be wrong"])
def test_a_mismatch_in_the_last_call_fails_the_job(rank, size):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)


@watched("2+1", codes=FAILED, logs=[r"all-to-all #1 mismatch: rank 2 \(node1\) sent [13] float32; rank [01] \(node0\) expected 2"])
def test_the_splits_of_an_all_to_all_are_compared(rank, size):
    with ignore_errors():
        dist.all_to_all_single(torch.zeros(6), torch.zeros(6), [2, 2, 2], [1, 3, 2] if rank == 2 else [2, 2, 2])


@watched("1+1", codes=FAILED, logs=[r"send with tag 3 mismatch: rank 0 \(node0\) sent 9 float32; rank 1 \(node1\) expected 3"])
def test_a_send_that_is_longer_than_its_receive_is_named(rank, size):
    with ignore_errors():
        dist.recv(torch.ones(3), 0, tag=3) if rank else dist.send(torch.ones(9), 1, tag=3)
    await_fault()


@watched("2", codes=[1], logs=["rank 1 .* called broadcast", STUCK])
def test_a_rank_that_is_stuck_with_the_gil_is_ended(rank, size):
    _work = dist.broadcast(torch.ones(1), 0, async_op=True) if rank else dist.barrier(async_op=True)
    sleep_with_the_gil()


@watched("2+1", codes=[0, 1], logs=["of the subgroup of ranks 0-1 mismatch", "rank 2 heard of aborted: .*another of its groups.* mismatch"])
def test_a_mismatch_in_a_subgroup_reaches_the_ranks_outside_it(rank, size):
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, pair)
        time.sleep(1000)
    fault = await_fault()
    print(f"rank 2 heard of {fault.cause}: {fault}", file=sys.stderr, flush=True)
    os._exit(0)


@watched("2", environment=BEFORE, logs=["all-reduce #1 mismatch"], never_logs="level=ERROR")
def test_a_mismatch_that_was_never_launched_is_the_programs_to_catch(rank, size):
    with pytest.raises(ringd.Fault, match="mismatch"):
        dist.all_reduce(data := torch.ones(1 + rank))
    assert (data == 1).all()


def die_soon(how=signal.SIGKILL):
    time.sleep(0.5)
    if how == signal.SIGSTOP:
        subprocess.Popen(["sh", "-c", f"sleep 9; kill -9 {os.getpid()}"])
    os.kill(os.getpid(), how)


@watched("2+1", killed=[1], codes=[0, 1], logs=[r"rank 1 \(node0\) was killed by signal 9"])
def test_a_killed_rank_is_named_in_a_backward_pass(rank, size):
    model = DDP(new_model())
    if rank == 1:
        die_soon()
    with pytest.raises(RuntimeError):
        loss_of(model, 0, [rank]).backward()


@watched("2+1", killed=[1], environment={"RINGD_DEAD_AFTER": "30s"})
def test_a_call_that_starts_after_a_loss_raises_it(rank, size):
    model = DDP(new_model())
    loss = loss_of(model, 0, [rank])
    if rank == 1:
        die_soon()
    time.sleep(3)
    for call in loss.backward, dist.barrier:
        with pytest.raises(ringd.Fault, match=r"^rank 1 \(node0\) was killed") as caught:
            call()
        assert (caught.value.cause, caught.value.ranks) == ("rank-lost", (1,))


@watched("2+1", killed=[1], codes=[1], logs=[r"rank 1 \(node0\) has been stopped for 2s", STUCK])
def test_ranks_that_wait_for_a_frozen_one_are_ended(rank, size):
    model = DDP(new_model())
    if rank == 1:
        die_soon(signal.SIGSTOP)
    with ignore_errors():
        loss_of(model, 0, [rank]).backward()
    time.sleep(1000)


@watched("1+1", killed=[1], codes=[1], logs=[r"rank 1 \(node1\) has been stopped for 2s", STUCK])
def test_a_receive_from_a_frozen_rank_is_ended(rank, size):
    dist.barrier()
    die_soon(signal.SIGSTOP) if rank == 1 else dist.recv(torch.ones(1), 1)


def launch_in_vain():
    """Has ringd see an all-reduce that Gloo never gets, as when a rank is lost in the middle of one."""
    from ringd._torch.watch import hook, signatures

    call = signatures.Signature(0, 9, ringd._library.FLOAT32)
    hook.orders[id(dist.group.WORLD)]["cpu"]._note(call)


@watched("2+1", killed=[1], codes=[1], logs=[r"rank 1 \(node0\) has been stopped for 2s", STUCK])
def test_a_rank_that_freezes_after_its_launch_is_named(rank, size):
    if rank == 1:
        launch_in_vain()
        die_soon(signal.SIGSTOP)
    with ignore_errors():
        dist.all_reduce(torch.ones(9))
    time.sleep(1000)


def is_tcp(descriptor):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        return link.family != socket.AF_UNIX
    return False


@watched("3", killed=[1], codes=[1], logs=[r"rank 1 \(node0\) was killed by signal 9 \(SIGKILL\) after 3 calls", STUCK])
def test_a_killed_rank_is_named_although_its_connections_stay_open(rank, size):
    """So they seem to NCCL."""
    dist.all_gather_object(pids := [0] * size, os.getpid())
    if rank == 1:
        links = [int(path.name) for path in Path("/proc/self/fd").iterdir() if is_tcp(int(path.name))]
        subprocess.Popen(["tail", "-f", "/dev/null", f"--pid={pids[0]}"], pass_fds=links)
        launch_in_vain()
        die_soon()
    with ignore_errors():
        dist.all_reduce(torch.ones(9))
    time.sleep(1000)


@watched(
    "2+1", timeout=4, codes=[0, 1], logs=[r"timed out in barrier #1, waiting for rank 2 \(node1\); culprit: .* in load_batch", LINGERS]
)
def test_a_late_rank_is_named_at_the_backends_own_timeout_and_ended(rank, size):
    def load_batch():
        time.sleep(1000 * (rank == 2))

    load_batch()
    with pytest.raises(RuntimeError):
        try:
            dist.barrier()
        finally:
            dist.destroy_process_group()


@watched("2", "1+1", timeout=2, logs=["waiting for rank 0", "the late rank has saved"], never_logs="ringd ends")
def test_a_late_rank_goes_on_if_the_others_have_caught_the_timeout(rank, size):
    if rank == 1:
        with pytest.raises(RuntimeError):
            dist.barrier()
    else:
        time.sleep(7)
        print("the late rank has saved", file=sys.stderr, flush=True)


@watched("2", environment={"RINGD_TIMEOUT": "1s"}, never_logs="ringd ends|timed out")
def test_a_wait_in_the_store_is_not_taken_for_the_backends(rank, size):
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        dist.send(torch.ones(1), 0)
        time.sleep(5)
        store.set("word", "")
    else:
        dist.recv(torch.ones(1), 1)
        store.wait(["word"])


@watched("2", codes=[0], logs=["mismatch"])
def test_destroying_the_group_raises_a_mismatch_in_the_last_call(rank, size):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    with pytest.raises(ringd.Fault):
        dist.destroy_process_group()
    os._exit(0)


@watched("1+1", codes=FAILED, logs=[r"SIGABRT\) after 1 calls, \ds into call #1, waiting for rank 1 \(node1\); culprit", LINGERS])
def test_a_late_rank_is_named_when_a_watchdog_ends_the_one_that_waits(rank, size):
    if rank == 1:
        time.sleep(1000)
    threading.Timer(3, os.abort).start()
    dist.barrier()


@watched("2", environment={"RINGD_TIMEOUT": "2s"}, codes=[1], logs=[r"rank 0 \(node0\) timed out in barrier #1, waiting for rank 1"])
def test_the_users_timeout_ends_a_wait_before_the_backends(rank, size):
    with ignore_errors():
        time.sleep(1000) if rank else dist.barrier()
    time.sleep(1000)


@watched("3", killed=[1], codes=[0, 1], logs=["the save has ended", LINGERS])
def test_a_rank_of_a_lost_job_gets_to_finish_its_save(rank, size):
    dist.barrier()
    if rank == 1:
        die_soon()
    if rank == 2:
        with ignore_errors():
            dist.barrier()
        return
    with open(Path(os.environ["SCRATCH"], "checkpoint"), "wb", buffering=0) as checkpoint:
        for _ in range(60):
            checkpoint.write(bytes(1 << 18))
            time.sleep(0.1)
    print("the save has ended", file=sys.stderr, flush=True)
    time.sleep(1000)


@watched("2", killed=[1], codes=[1], logs=["the upload has ended", LINGERS])
def test_a_rank_of_a_lost_job_gets_to_finish_its_upload(rank, size):
    dist.barrier()
    if rank == 1:
        die_soon()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as upload:
        receiver, _ = server.accept()
        with ignore_errors():
            dist.barrier()
        for _ in range(300):
            upload.sendall(bytes(1 << 15))
            receiver.recv(1 << 15, socket.MSG_WAITALL)
            time.sleep(0.02)
    print("the upload has ended", file=sys.stderr, flush=True)
    time.sleep(1000)


@watched("2", codes=[0, 1], logs=["a scope failed with a send or receive pending"])
def test_a_scope_cannot_go_on_with_a_receive_that_it_has_posted(rank, size):
    with pytest.raises((ZeroDivisionError, ringd.Fault)), ringd.scope():
        _posted = dist.irecv(torch.ones(1), 0) if rank else None
        dist.barrier()
        1 / rank
    assert await_fault().cause == "aborted"


@needs_torch("2.8")
def test_a_script_whose_last_call_is_mismatched_fails_under_srun(cluster):
    (script := cluster.folder() / "train.py").write_text(
        "import atexit, torch, torch.distributed as dist\n"
        "atexit.register(print, 'cleaned up')\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if dist.get_rank() == 2 else dist.ReduceOp.SUM)\n"
    )
    own_meeting = "MASTER_ADDR=node01 MASTER_PORT=29517 RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec $0 $1"
    line = f"RINGD_WATCH=1 srun -N3 sh -c '{own_meeting}' {sys.executable} {script} 2>&1 || echo failed"
    output = cluster.on("head", "sh", "-c", line)
    assert re.search(r"all-reduce #1 mismatch: rank 2 \(node03\)", output) and output.count("cleaned up") == 3, output
    assert output.endswith("failed\n"), output


@needs_torch("2.8")
def test_a_node_that_is_cut_off_is_named_and_all_ranks_end(cluster):
    (script := cluster.folder() / "train.py").write_text(
        "import pathlib, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "pathlib.Path('training').touch()\n"
        "while True:\n"
        "    dist.all_reduce(torch.ones(1))\n"
    )
    folder = script.parent
    rank = f"ringd run --watch --dead-after 2s -- {sys.executable} {script} 2>>log; echo $? >>codes"
    cluster.on("head", "sh", "-c", f"srun -N3 sh -c '{rank}' >/dev/null 2>&1 &", cwd=folder)
    while not (folder / "training").exists():
        time.sleep(0.1)
    cluster.control("cut", "node03")
    try:
        while not (folder / "codes").exists() or len((folder / "codes").read_text().split()) < 3:
            time.sleep(0.1)
    finally:
        cluster.control("heal", "node03")
    assert (folder / "codes").read_text().split() == ["1"] * 3
    assert "node03, with rank 2, has been silent for 2s" in (folder / "log").read_text()
