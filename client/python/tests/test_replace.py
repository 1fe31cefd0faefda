"""RINGD_REPLACE_BACKEND, and the variables that frameworks read."""

import json
import sys

import pytest

from cluster import need_tools
from ranks import finish, ringd_run, run

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# Like a framework, it reads the variables before it makes a group.
ASKS_FOR_OTHERS = f"""
import json, os, torch, torch.distributed as dist
seen = [os.environ[name] for name in {NAMES}]
master = "tcp://{{MASTER_ADDR}}:{{MASTER_PORT}}".format(**os.environ)
stated = dict(backend="gloo", init_method=master, rank=int(seen[0]), world_size=int(seen[1]))
for way in stated, dict(backend="gloo"), dict(backend="mpi"), {{}}:
    dist.init_process_group(**way)
    for group in dist.group.WORLD, dist.new_group(backend="gloo"):
        dist.all_reduce(total := torch.ones(1), group=group)
        assert (total.item(), dist.get_backend(group)) == (int(seen[1]), "ringd")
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
    assert [log.count(f"in place of {asked}") for asked in ("the backend 'gloo'", "the backend 'mpi'", "torch's default")] == [1, 1, 1], log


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


def test_a_job_that_makes_no_group_is_told():
    done = finish(*ringd_run("-n", "2", "--replace-backend"), "-c", "import torch")
    assert (done.returncode, done.stderr.count("the job ran as 2 separate copies")) == (0, 1), done.stderr


def test_a_group_that_is_smaller_than_the_job_is_told():
    script = "import torch.distributed as dist; dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    done = finish(*ringd_run("-n", "2", "--replace-backend"), "-c", script)
    assert (done.returncode, done.stderr.count("started 2 ranks, but the default process group has only 1")) == (0, 1), done.stderr


def test_the_rank_of_the_node_is_set_for_lightning():
    script = "import os, torch; os.write(1, '{RANK}/{GROUP_RANK} '.format(**os.environ).encode())"
    done = finish(*ringd_run("-n", "4", "--nodes", "2", "--replace-backend"), "-c", script)
    assert sorted(done.stdout.split()) == ["0/0", "1/0", "2/1", "3/1"], done.stderr


def test_an_accelerator_that_was_made_too_early_is_named(cluster):
    script = "import accelerate, torch.distributed as dist; accelerate.Accelerator(); dist.init_process_group('ringd')"
    log = cluster.on("head", "sh", "-c", f'srun -N2 python -c "{script}" 2>&1', cwd=cluster.folder())
    assert "accelerate was set up before this group of 2 ranks, and will train each alone" in log


def test_a_process_on_its_own_is_not_made_to_look_distributed():
    script = "import os, torch.distributed as dist; dist.init_process_group(); print(dist.get_backend(), 'LOCAL_RANK' in os.environ)"
    assert run(sys.executable, "-c", script, RINGD_REPLACE_BACKEND="true").split() == ["ringd", "False"]
