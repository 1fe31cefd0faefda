"""Stock jobs that save often, struck at random moments. SOAK_STRIKES and SOAK_SEED choose them; pytest -s shows the figures."""

import collections
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from difference.commands import STOCK

STRIKES, SEED = int(os.environ.get("SOAK_STRIKES", "100")), int(os.environ.get("SOAK_SEED", "1"))
DEAD_AFTER = 4
# A rank first says where it is.
RANK = 'echo "$RINGD_RESTART_COUNT $RANK $$ $(hostname)" >>ranks.log; exec python "$0"'


class Job:
    """salloc runs on the head, so any of the three nodes may be lost."""

    def __init__(self, cluster, pool, script, mode):
        self.cluster, self.folder = cluster, cluster.folder()
        flags = f"{mode} --spares 1 --max-restarts 100 --dead-after {DEAD_AFTER}s --checkpoints saved"
        line = f"salloc -Q -N3 --ntasks-per-node=1 --no-kill ringd run {flags} -- sh -c '{RANK}' {STOCK / script} >job.log 2>&1; echo $?"
        self.code = pool.submit(cluster.on, "head", "sh", "-c", line, cwd=self.folder, timeout=3600)

    def read(self, name):
        return path.read_text(errors="replace") if (path := self.folder / name).exists() else ""

    def lines(self, name, generation):
        return [words[1:] for line in self.read(name).splitlines() if (words := line.split()) and int(words[0]) == generation]

    def generation(self):
        return max((int(line.split()[0]) for line in self.read("ranks.log").splitlines()), default=-1)

    def until(self, condition):
        """Returns false if the job ends first."""
        deadline = time.monotonic() + 300
        while not self.code.done() and not condition():
            assert time.monotonic() < deadline, self.read("job.log")[-6000:]
            time.sleep(0.01)
        return not self.code.done()

    def strike(self, chance):
        """Returns the kind, or nothing if the job has ended. Most come during training, and some during the start."""
        is_early = chance.random() < 0.15
        awaited = "ranks.log" if is_early else "steps1.log"
        if not self.until(lambda: len(self.lines("ranks.log", self.generation())) == 2 and self.lines(awaited, self.generation())):
            return None
        time.sleep(chance.uniform(0, 5 if is_early else 1.5))
        generation, kind = self.generation(), chance.choice(["kill", "freeze", "cut", "reboot"])
        _, pid, host = chance.choice(self.lines("ranks.log", generation))
        if self.code.done() or self.read("rank0.out") or self.read("rank1.out"):
            return None
        returns = self.read("job.log").count("is back, as a spare")
        if kind in ("kill", "freeze"):
            # All hosts share their pids.
            self.cluster.on("head", "sh", "-c", f"kill -{'KILL' if kind == 'kill' else 'STOP'} {pid} || true")
        else:
            self.cluster.control(kind, host)
        self.until(lambda: self.generation() > generation)
        if kind == "cut":
            self.cluster.control("heal", host)
            self.until(lambda: f"spares: {host}" in self.cluster.on(host, "sh", "-c", "sleep 0.5; ringd status || true"))
        if kind == "reboot":
            self.until(lambda: self.read("job.log").count("is back, as a spare") > returns)
        return kind + (" at the start" if is_early else "")

    def weights(self):
        assert self.code.result() == "0\n", self.read("job.log")[-8000:]
        return {line for rank in (0, 1) for line in self.read(f"rank{rank}.out").splitlines()}


@pytest.mark.soak
@pytest.mark.timeout(0)
@pytest.mark.parametrize("script", ["saving_hf.py", "saving_lightning.py"])
def test_every_job_ends_with_the_weights_of_an_undisturbed_one(cluster, script):
    chance, kinds, events = random.Random(f"{SEED} {script}"), collections.Counter(), collections.Counter()
    with ThreadPoolExecutor() as pool:
        try:
            undisturbed = Job(cluster, pool, script, "").weights()
            assert len(undisturbed) == 1
            while kinds.total() < STRIKES // 2:
                mode = ["--replace-backend", "--watch"][events["jobs"] % 2]
                job = Job(cluster, pool, script, mode)
                while kinds.total() < STRIKES // 2 and (kind := job.strike(chance)):
                    kinds[kind] += 1
                assert job.weights() == undisturbed, job.read("job.log")[-8000:]
                events.update(
                    ["jobs", *re.findall(r"(?<=msg=\")restart|failed to resume|is back, since|finish its save", job.read("job.log"))]
                )
                print(script, mode, job.folder, dict(kinds), dict(events), flush=True)
        finally:
            cluster.on("head", "scancel", "--partition=main")
