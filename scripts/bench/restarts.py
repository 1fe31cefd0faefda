"""How long a job with a spare takes from a loss until all its new ranks have started, and until they have made a step."""

import tempfile
import time
from pathlib import Path

from daemons import Job, start
from hosts import BUILD, NODES, RINGD, TESTCLUSTER, Hosts, ranks_per_node, run

# Like many frameworks' ranks, this one does not end on TERM. All hosts share their pids.
RANK = f"""echo "$(date +%s.%N) $RANK $$"; trap '' TERM
[ $RINGD_RESTART_COUNT = 2 ] || {{ {RINGD} bench --sizes=8 --idle=1h >&2; sleep 60; }}"""


def await_ranks(job: Job, count: int) -> tuple[float, str]:
    """Returns when the last has started, and the pid of rank 1."""
    lines = [job.line().split() for _ in range(count)]
    return max(float(line[0]) for line in lines), next(line[2] for line in lines if line[1] == "1")


def times(hosts: Hosts, layout: str) -> dict[str, float]:
    ranks = ranks_per_node(layout)
    srun = ["srun", "--quiet", "--overcommit", "--no-kill", "-K0", f"-N{len(ranks) + 1}", f"--ntasks-per-node={ranks[0]}"]
    with start(hosts.on("head", [*srun, RINGD, "run", "--spares=1", "--", "sh", "-c", RANK]), hosts.env) as job:
        _, pid = await_ranks(job, sum(ranks))
        time.sleep(2)
        killed = float(run(hosts.on("head", ["sh", "-c", f"date +%s.%N; kill -KILL {pid}"]), hosts.env))
        after_kill = await_ranks(job, sum(ranks))[0] - killed
        time.sleep(2)
        cut = time.time()
        run([TESTCLUSTER, "cut", NODES[0]], hosts.env)
        try:
            after_cut = await_ranks(job, sum(ranks))[0] - cut
        finally:
            run([TESTCLUSTER, "heal", NODES[0]], hosts.env)
        if job.process.wait() != 0:
            raise job.fail("the job failed")
    return {"A rank is killed (s)": after_kill, "The first node is cut off (s)": after_cut}


def first_steps(hosts: Hosts, layout: str, python: str) -> dict[str, float]:
    """Kills rank 1 of a DDP job. torchrun runs on two nodes as its manual says, and ringd has a spare too."""
    ranks = ranks_per_node(layout)
    allocation = ["salloc", "--quiet", "--overcommit", "--no-kill", f"-N{len(ranks) + 1}", f"--ntasks-per-node={ranks[0]}"]
    torchrun = [python, "-m", "torch.distributed.run", f"--nnodes={len(ranks)}", f"--nproc-per-node={ranks[0]}", "--max-restarts=10"]
    launchers = {
        "ringd, replaced (s)": [*allocation, RINGD, "run", "--spares=1", "--replace-backend", "--", python],
        "ringd, watched (s)": [*allocation, RINGD, "run", "--spares=1", "--watch", "--", python],
        "torchrun (s)": ["srun", "--quiet", f"-N{len(ranks)}", *torchrun, "--rdzv-backend=c10d", f"--rdzv-endpoint={NODES[0]}"],
    }
    return {name: first_step(hosts, launcher, sum(ranks)) for name, launcher in launchers.items()}


def first_step(hosts: Hosts, launcher: list[str], size: int) -> float:
    BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        command = [*launcher, str(Path(__file__).with_name("torch_resume.py")), f"{folder}/struck"]
        with start(hosts.on("head", command), hosts.env | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}) as job:
            _, pid = await_ranks(job, size)
            time.sleep(6)
            Path(folder, "struck").touch()
            killed = float(run(hosts.on("head", ["sh", "-c", f"date +%s.%N; kill -KILL {pid}"]), hosts.env))
            stepped, _ = await_ranks(job, size)
            job.process.wait()
    return stepped - killed
