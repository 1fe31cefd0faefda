"""Under torchrun, ringd needs nothing that Gloo does not."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranks import free_port, run
from test_rendezvous import TRAINER

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# Agent b's worker crashes while agent a's is computing, so only b counts a restart.
CRASHES_ONCE = """
import datetime, os, pathlib, sys, time, torch, torch.distributed as dist
mark = pathlib.Path(sys.argv[1])
dist.init_process_group("ringd", timeout=datetime.timedelta(seconds=60))
first = not mark.exists()
mark.touch()
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
if first:
    time.sleep(0.5 if mark.name == "b" else 100)
    os._exit(7)
print(int(total), os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.destroy_process_group()
"""


def test_one_agent(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run(*TORCHRUN, *flags, tmp_path / "train.py", GLOO_SOCKET_IFNAME="lo").split() == ["3/2"] * 2


def test_agents_share_no_home_no_spelling_and_no_slurm_job(cluster):
    folder = cluster.folder()
    (folder / "train.py").write_text(TRAINER)

    def agent(node, master):
        (home := folder / f"home{node}").mkdir()
        flags = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={master}", "--master-port=29777"]
        job = ["srun", f"--nodelist=node0{node + 1}", "env", f"HOME={home}", "GLOO_SOCKET_IFNAME=eth0"]
        return cluster.on("head", *job, *TORCHRUN, *flags, "train.py", cwd=folder).strip()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(agent, (0, 1), ("localhost", "10.77.0.1"))) == ["3/2"] * 2
    assert not list(folder.glob("home*/.ringd"))


@pytest.mark.parametrize("own_store", ["0", pytest.param("1", marks=pytest.mark.long)])
def test_agents_whose_restart_counts_differ(tmp_path, own_store):
    (tmp_path / "train.py").write_text(CRASHES_ONCE)
    port = free_port()

    def agent(name):
        flags = f"--nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id=job --local-addr=127.0.0.1"
        flags += f" --rdzv-conf=last_call_timeout=1,is_host={int(name == 'a')}"
        return run(*TORCHRUN, *flags.split(), tmp_path / "train.py", tmp_path / name, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=own_store).split()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(agent, "ab")) == [["3", "0"], ["3", "1"]]
