"""Stock scripts that resume from their own checkpoints, under srun and --spares."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from difference.commands import STOCK, baseline
from ranks import ROOT
from test_elastic_slurm import Job

MODES = {"fsdp2": "--watch", "lightning": "--replace-backend", "hf": "--replace-backend"}
# Each strike, and the words in which the log must give it as the cause of a restart.
CAUSES = {"kill": "rank 1 (node02) was killed", "freeze": "rank 0 (node01) has been stopped", "cut": "node03 takes the place of node01"}
ALL = "kill freeze cut"


def await_file(path, job):
    while not (path.exists() and path.read_text()):
        assert not job.done(), job.result()
        time.sleep(0.05)
    return path.read_text()


def strike(cluster, kind, generation, folder, job):
    (first, first_host), (second, second_host) = (await_file(folder / f"generation{generation}-rank{rank}", job).split() for rank in (0, 1))
    assert (first_host, second_host) == ("node01", "node02")
    # All hosts share their pids.
    if kind == "kill":
        cluster.on("head", "kill", "-KILL", second)
    elif kind == "freeze":
        cluster.on("head", "kill", "-STOP", first)
    else:
        cluster.control("cut", "node01")
    (folder / f"struck{generation}").touch()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("framework", "strikes"),
    [
        ("fsdp2", ALL),
        ("lightning", "cut"),
        ("hf", "kill"),
        pytest.param("lightning", ALL, marks=pytest.mark.long),
        pytest.param("hf", ALL, marks=pytest.mark.long),
    ],
)
def test_a_job_ends_with_the_weights_of_an_undisturbed_one(cluster, framework, strikes):
    strikes, folder, script = strikes.split(), cluster.folder(), f"resuming_{framework}.py"
    set_all = "" if framework == "lightning" else "{set_all}"  # only Lightning reads Slurm's variables by itself
    undisturbed = baseline(cluster, f"srun -N2 --ntasks-per-node=1 {set_all} python {{stock}}/{script} >&2")
    assert undisturbed.codes == [0], undisturbed.log

    srun = f"STRIKES={len(strikes)} srun -N3 --ntasks-per-node=1 --no-kill -K0"
    line = f"{srun} ringd run --spares 1 --dead-after 4s {MODES[framework]} -- python {STOCK / script} 2>&1"
    with ThreadPoolExecutor() as pool:
        job = pool.submit(cluster.on, "head", "sh", "-c", line, cwd=folder)
        try:
            for generation, kind in enumerate(strikes):
                strike(cluster, kind, generation, folder, job)
            backend = await_file(folder / "backend0", job)
        finally:
            cluster.control("heal", "node01")
        log = job.result()
    for output in "rank0.out", "rank1.out":
        assert (folder / output).read_text().splitlines() == undisturbed.outputs[output]
    assert backend == ("gloo" if MODES[framework] == "--watch" else "ringd")
    causes = re.findall(r'msg="restart \d of 10: (.*?)"', log)
    assert len(causes) == len(strikes) and all(CAUSES[kind] in cause for kind, cause in zip(strikes, causes, strict=True)), log
    # Each generation has gone on from the last checkpoint.
    steps = list(map(int, (folder / "steps1").read_text().split()))
    assert steps.count(0) == 1 and all(steps.count(2 + 2 * generation) == 2 for generation in range(len(strikes))), steps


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
        assert job.end() == "FAILED" and "all ranks have exited with code 3" in job.output(), job.output()
