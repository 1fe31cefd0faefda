"""Stock scripts that resume from their own checkpoints, under srun and --spares."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranks import ROOT
from test_elastic_slurm import Job
from test_frameworks import STOCK


def start(cluster, pool, script, mode, strikes):
    folder = cluster.folder()
    line = f"STRIKES={strikes} srun -N3 --ntasks-per-node=1 --no-kill -K0 ringd run --spares 1 --dead-after 4s {mode} -- python {script}"
    return folder, pool.submit(cluster.on, "head", "sh", "-c", f"{line} 2>&1", cwd=folder)


def ranks_of(life, folder, job):
    """Returns the pid and host of each, once both wait for their strike."""
    paths = [folder / f"life{life}-rank{rank}" for rank in range(2)]
    while not all(path.exists() and path.read_text().endswith("\n") for path in paths):
        assert not job.done(), job.result()
        time.sleep(0.05)
    return [path.read_text().split() for path in paths]


def results(folder):
    return [json.loads((folder / f"result{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("framework", "mode"), [("fsdp2", "--watch"), ("lightning", "--replace-backend"), ("hf", "--replace-backend")])
def test_a_job_ends_with_the_weights_of_an_undisturbed_one(cluster, framework, mode):
    script = STOCK / f"resuming_{framework}.py"
    with ThreadPoolExecutor() as pool:
        calm, job = start(cluster, pool, script, mode, 0)
        assert "restart " not in job.result()
        folder, job = start(cluster, pool, script, mode, 3)
        try:
            for life, (signal, victim) in enumerate([("-KILL", 1), ("-STOP", 0)]):
                # All hosts share their pids.
                cluster.on("head", "kill", signal, ranks_of(life, folder, job)[victim][0])
                (folder / f"struck{life}").touch()
            assert [host for _, host in ranks_of(2, folder, job)] == ["node01", "node02"]
            cluster.control("cut", "node01")
            (folder / "struck2").touch()
            while not (folder / "result0.json").exists():
                assert not job.done(), job.result()
                time.sleep(0.05)
        finally:
            cluster.control("heal", "node01")
        log = job.result()
    assert results(folder) == results(calm) and results(calm)[0]["backend"] == ("gloo" if mode == "--watch" else "ringd")
    causes = re.findall(r'msg="restart \d of 10: (.*?)"', log)
    wanted = ["rank 1 (node02) was killed", "rank 0 (node01) has been stopped", "node03 takes the place of node01"]
    assert len(causes) == 3 and all(words in cause for words, cause in zip(wanted, causes, strict=True)), log
    # Each life has gone on from the last checkpoint.
    steps = list(map(int, (folder / "steps1").read_text().split()))
    assert steps.count(0) == 1 and [steps.count(step) for step in (2, 4, 6)] == [2, 2, 2], steps


def test_the_batch_script_of_the_manual(cluster):
    task = "touch life$RINGD_RESTART_COUNT-$(hostname); [ $RINGD_RESTART_COUNT = 1 ] || exec sleep 600"
    script = ROOT / "examples/spares/train.sbatch"
    with Job(cluster, "RINGD_DEAD_AFTER=2s", "", "sh", "-c", task, script=script) as job:
        job.wait_for("the start", (job.folder / "life0-node02").exists)
        cluster.control("cut", "node02")
        try:
            job.wait_for("the spare", (job.folder / "life1-node03").exists)
        finally:
            cluster.control("heal", "node02")
        assert job.end() == "COMPLETED", job.output()
    with Job(cluster, "", "", sys.executable, "-c", "raise SystemExit(3)", script=script) as job:
        assert job.end() == "FAILED" and "exited with code 3; no restart is left" in job.output(), job.output()
