import contextlib
import glob
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringd
from cluster import need_tools
from ranks import ROOT, clean_environment, free_port, own_daemons, ringd_run, run, run_processes
from ringd._torch.lookup import backend_of

# It does not import ringd: the entry point has registered the backend.
TRAINER = """
import os, torch, torch.distributed as dist
dist.init_process_group("ringd")
total, again = torch.tensor(dist.get_rank() + 1), torch.tensor(1)
dist.all_reduce(total)
dist.all_reduce(again, group=dist.new_group(backend="gloo"))
os.write(1, b"%d/%d " % (total, again))
dist.destroy_process_group()
"""


def listening_ports():
    """Those of this process and its daemon."""
    pids = [os.getpid(), *own_daemons()]
    sockets = set()
    for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(FileNotFoundError):  # the last group's daemon may be ending
            sockets.add(os.readlink(link))
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def train_twice(options, value=1, portless=False):
    for _ in range(2):
        dist.init_process_group("ringd", **options)
        dist.all_reduce(total := torch.tensor(value))
        assert (total.item(), dist.get_world_size()) == (2 * value, 2)
        assert not (portless and listening_ports())
        dist.barrier()
        dist.destroy_process_group()


def stated_rank(rank, method, folder):
    if method == "file":
        dist.init_process_group("ringd", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=2)
        assert not listening_ports()
        dist.barrier()
        dist.destroy_process_group()
        train_twice({"store": dist.FileStore(f"{folder}/store"), "rank": rank, "world_size": 2})
        return
    dist.init_process_group("ringd", init_method=method, rank=rank, world_size=2)
    torch.cuda.device_count = lambda: 2
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,3"
    assert ringd.device() == torch.device("cuda", rank)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:{port}", "file"])
def test_ranks_that_the_program_states(method, tmp_path):
    port = free_port()
    # As under mp.spawn in one task of a launcher: both inherit an identity that happens to fit one of them.
    inherited = clean_environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    run_processes([(stated_rank, (rank, method.format(port=port), tmp_path), inherited) for rank in range(2)])


def wrapped_environments(size):
    """The variables that ringd run gives its children, for ranks that are forked instead."""
    output = run(
        ROOT / "bin/ringd", "run", "-n", size, "--", "sh", "-c", 'printf "%s\\n" "$(env | grep -E "^(RINGD_|RANK|WORLD_SIZE)" | paste -s)"'
    )
    return [clean_environment(**dict(entry.split("=", 1) for entry in line.split("\t"))) for line in output.splitlines()]


def test_jobs_that_share_a_master_port_stay_apart():
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    run_processes([(train_twice, ({}, job, True), variables | master) for job in (1, 10) for variables in wrapped_environments(2)])


def beside_gloo():
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1), group=(group := dist.new_group(backend="ringd")))
    assert total.item() == 2 and dist.get_backend() == "gloo"
    with pytest.raises(KeyError), ringd.scope():
        if group.rank() == 0:
            raise KeyError
    dist.destroy_process_group()


def test_a_ringd_group_in_a_gloo_job():
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    run_processes([(beside_gloo, (), clean_environment(RANK=str(rank), **shared)) for rank in range(2)])


def alone():
    with pytest.raises(ValueError, match="RANK"):
        dist.init_process_group("gloo")
    with pytest.raises(ValueError, match=r"states rank 1 of 2, but its launcher \(none\)"):
        dist.init_process_group("ringd", init_method="ringd://", rank=1, world_size=2)
    dist.init_process_group("ringd")
    assert (dist.get_rank(), dist.get_world_size(), ringd.device()) == (0, 1, torch.device("cpu"))
    dist.destroy_process_group()


def test_a_process_on_its_own():
    run_processes([(alone, (), clean_environment())])


def elastic_rank(restarted):
    dist.init_process_group("ringd")
    handle, rank = backend_of(dist.group.WORLD)._handle, dist.get_rank()
    if not restarted:
        dist.barrier()
        if rank == 0:
            os._exit(0)
    while not (newcomers := handle.admit()):
        dist.barrier()
    dist.all_reduce(total := torch.ones(1))
    assert (newcomers, total.item()) == ([0], 3)
    dist.destroy_process_group()


def first_and_second_life():
    first = torch.multiprocessing.get_context("fork").Process(target=elastic_rank, args=(False,))
    first.start()
    first.join()
    os.environ["RINGD_RESTART_COUNT"] = "1"
    elastic_rank(True)


def test_a_restarted_rank_0_needs_no_store():
    environments = [variables | {"RINGD_MIN_RANKS": "2"} for variables in wrapped_environments(3)]
    run_processes([(first_and_second_life, (), own) if own["RANK"] == "0" else (elastic_rank, (False,), own) for own in environments])


def test_ringd_run():
    assert run(*ringd_run("-n", "2", "--nodes", "2"), "-c", TRAINER, GLOO_SOCKET_IFNAME="lo").split() == ["3/2"] * 2


@pytest.mark.parametrize("launcher", ["srun -N2 -n2", "mpirun.openmpi --host node01,node02"])
def test_launchers_need_no_master_addr(cluster, launcher):
    need_tools(launcher.split()[0])
    assert cluster.on("head", *launcher.split(), sys.executable, "-c", TRAINER, cwd=cluster.folder()).split() == ["3/2"] * 2
