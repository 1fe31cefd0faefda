"""RINGD_REPLACE_BACKEND, and the variables that frameworks read."""

import json
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringd
from cluster import need_tools
from ranks import finish, on_ranks, ringd_run, run
from ringd._torch.lookup import handle_of
from test_stalls import hung_job
from test_stalls import ringd as ringd_command

REPLACE = {"RINGD_REPLACE_BACKEND": "1", "GLOO_SOCKET_IFNAME": "lo", "RINGD_DEAD_AFTER": "2s"}

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# Like a framework, it reads the variables before it makes a group.
ASKS_FOR_OTHERS = f"""
import json, os, torch, torch.distributed as dist
from ringd._torch.lookup import handle_of
seen = [os.environ[name] for name in {NAMES}]
master = f"tcp://{{os.environ['MASTER_ADDR']}}:{{os.environ['MASTER_PORT']}}"
stated = dict(backend="gloo", init_method=master, rank=int(seen[0]), world_size=int(seen[1]))
for way in stated, dict(backend="gloo"), dict(backend="mpi"), {{}}:
    dist.init_process_group(**way)
    for group in dist.group.WORLD, dist.new_group(backend="gloo"):
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total.item() == int(seen[1]) and handle_of(group) is not None
    assert dist.get_backend() == way.get("backend", "undefined")
    dist.barrier()
    dist.destroy_process_group()
os.write(1, b"seen %s\\n" % json.dumps(seen).encode())
"""


@pytest.mark.parametrize("launcher", ["srun -N2 -n3", "mpirun.openmpi --host node01:2,node02 -x RINGD_REPLACE_BACKEND"])
def test_under_a_bare_launcher(cluster, launcher):
    need_tools(launcher.split()[0])
    (script := cluster.folder() / "train.py").write_text(ASKS_FOR_OTHERS)
    log = cluster.on("head", "sh", "-c", f"RINGD_REPLACE_BACKEND=1 {launcher} {sys.executable} {script} 2>&1", cwd=script.parent)
    seen = sorted(json.loads(line.removeprefix("seen ")) for line in log.splitlines() if line.startswith("seen "))
    assert seen == [["0", "3", "0", "2"], ["1", "3", "1", "2"], ["2", "3", "0", "1"]]
    assert [log.count(f"collectives in place of {asked}") for asked in ("Gloo", "MPI")] == [1, 1] and "WARN" not in log, log


def test_without_the_setting_importing_torch_changes_nothing():
    script = """
import os, sys
before = dict(os.environ)
import torch.distributed as dist
changed = {name for name in os.environ if os.environ[name] != before.get(name) and not name.startswith(("KMP_", "TORCH", "CUDA_"))}
assert not changed, changed
assert "libringd" not in open("/proc/self/maps").read()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    done = finish(sys.executable, "-c", script, OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.splitlines()[-1:] == ["gloo"] and "ringd" not in done.stderr.lower(), done.stderr


def test_a_named_backend_sets_only_the_variables_that_are_unset(cluster):
    script = f"""
import os, torch.distributed as dist
dist.init_process_group("ringd")
os.write(1, "/".join(os.environ[name] for name in {(*NAMES, "MASTER_ADDR")}).encode() + b" ")
"""
    output = cluster.on("head", "env", "LOCAL_WORLD_SIZE=7", "srun", "-N2", sys.executable, "-c", script, cwd=cluster.folder())
    assert sorted(output.split()) == ["0/2/0/7/node01", "1/2/0/7/node01"]


def test_a_script_may_restore_the_variables_and_give_defaults():
    script = """
import os, unittest.mock, torch.distributed as dist
os.environ.setdefault("MASTER_PORT", "1")
if os.environ["RANK"] == "0":
    with unittest.mock.patch.dict(os.environ, OTHER="1"):
        pass
dist.init_process_group("gloo")
dist.barrier()
os.write(1, os.environ["MASTER_PORT"].encode() + b" ")
"""
    first, second = run(*ringd_run("-n", "2", "--replace-backend"), "-c", script).split()
    assert first == second != "1"


def test_a_child_in_the_background_is_no_rank():
    script = """
import subprocess, sys, torch.distributed as dist
dist.init_process_group("gloo")
child = "import os, torch; print('child sees', os.environ.get('RANK'))"
if dist.get_rank() == 0:
    print(subprocess.check_output(["sh", "-c", '"$0" -c "$1" &', sys.executable, child], text=True))
dist.barrier()
"""
    assert "child sees None" in run(*ringd_run("-n", "2", "--replace-backend"), "-c", script)


def test_a_group_that_is_smaller_than_the_job_is_told():
    script = "import torch.distributed as dist; dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    done = finish(*ringd_run("-n", "2", "--replace-backend"), "-c", script)
    assert (done.returncode, done.stderr.count("started 2 ranks, but the default process group has only 1")) == (0, 1), done.stderr


def test_a_job_that_makes_no_group_gets_its_nodes_ranks_and_is_told():
    script = "import os, torch; os.write(1, '{RANK}/{GROUP_RANK} '.format(**os.environ).encode())"
    done = finish(*ringd_run("-n", "4", "--nodes", "2", "--replace-backend"), "-c", script)
    assert sorted(done.stdout.split()) == ["0/0", "1/0", "2/1", "3/1"], done.stderr
    assert (done.returncode, done.stderr.count("the job ran as 4 separate copies")) == (0, 1), done.stderr


def test_an_accelerator_that_was_made_too_early_is_named(cluster):
    script = "import accelerate, torch.distributed as dist; accelerate.Accelerator(); dist.init_process_group('ringd')"
    log = cluster.on("head", "sh", "-c", f'srun -N2 python -c "{script}" 2>&1', cwd=cluster.folder())
    assert "accelerate was set up before this group of 2 ranks, and will train each alone" in log


def test_a_process_on_its_own_is_not_made_to_look_distributed():
    script = "import os, torch.distributed as dist; dist.init_process_group(); print(dist.group.WORLD.name(), 'LOCAL_RANK' in os.environ)"
    assert run(sys.executable, "-c", script, RINGD_REPLACE_BACKEND="true").split() == ["gloo", "False"]


def replaced(*layouts, environment=None, **options):
    return on_ranks(*layouts, backend="gloo", environment=REPLACE | (environment or {}), **options)


@replaced("1+1", logs=["level=INFO msg=.ringd carries"], never_logs="WARN")
def test_a_receive_stands_in_silence_and_outlasts_its_partner(rank, size):
    group = dist.new_group(timeout=timedelta(seconds=1))
    assert (dist.get_backend(group), group.name(), handle_of(group) is not None) == ("gloo", "gloo", True)
    _never = dist.irecv(torch.zeros(1), 0, tag=1) if rank else None
    late = dist.irecv(word := torch.zeros(2), 0, group) if rank else None
    time.sleep(3)
    late.wait() if rank else dist.send(torch.ones(1), 1, group)
    assert not rank or word.tolist() == [1, 0]
    time.sleep(4 * rank)


@replaced("1+1")
def test_a_receives_deadline_runs_from_its_wait(rank, size):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank:
        with pytest.raises(ringd.Fault, match=r"timed out in a receive from rank 0") as caught:
            dist.recv(torch.zeros(1), 0, group)
        assert caught.value.cause == "timeout" and 0 in caught.value.ranks
    dist.barrier()


@replaced("2", "1+1")
def test_a_queue_of_calls_may_outlast_the_timeout(rank, size):
    group, works = dist.new_group(timeout=timedelta(seconds=4)), []
    for _ in range(12):
        works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        time.sleep(0.5 * rank)
    assert all(work.wait() for work in works)


@replaced(
    "2", environment={"RINGD_BINARY": "/bin/false"}, logs=["WARN.*this group keeps Gloo: ringd could not start"], never_logs="carries"
)
def test_a_job_keeps_gloo_if_ringd_cannot_start(rank, size):
    dist.all_reduce(data := torch.ones(1), group=dist.new_group())
    assert data == 2


def test_status_says_that_ringd_carries_the_calls(tmp_path):
    (script := tmp_path / "idle.py").write_text(
        "import os, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])).set('the store', 'is there')\n"
        "print('met', flush=True)\n"
        "time.sleep(100)\n"
    )
    with hung_job(script, "-n", "2", "--replace-backend") as (name, line):
        assert line == "met" and "ringd carries its calls in place of gloo" in ringd_command("status", name)
